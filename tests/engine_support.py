"""Small models, random forests, and a naive gradient to hold the engine against."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import geopo
from geopo.experiment import resolve
from geopo.forest import Forest, Unit
from geopo.models.decoder import Decoder
from geopo.models.pretrained import Pretrained
from geopo.models.tiny import byte_tokenizer
from geopo.rollout.policy import Policy
from geopo.rollout.sampler import Sampling
from geopo.sharding import replica_mesh
from geopo.training.update import Updater

WIDTH = 16  # of a unit
PATH = 96


def small_setup(devices=None, **overrides):
    """Settings, objective, policy and weights. `a__b=1` overrides the key `a.b`."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    defaults = {"model.dtype": "float32", "rollout.max_new_tokens": WIDTH}
    settings, objective = resolve(geopo.load_config("tiny", defaults | overrides))
    model = Pretrained.open(settings.model.name, settings.model.overrides)
    policy = Policy(model, settings, devices)
    return settings, objective, policy, model.load(policy.decoder, jnp.float32)


def save_random_model(folder, family, head="CausalLM", **config):
    """A transformers model in which no weight keeps its trivial starting value."""
    import torch
    import transformers

    sizes = {
        "vocab_size": 260,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": 256,
    }
    torch.manual_seed(0)
    kind = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes | config)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def sample_forest(policy, params, branching, prompts=3, sampling=None, tokens=13, seed=0):
    """Grows prompts that share a header. Returns the forest and how many tokens were prefilled."""
    rng, forest = np.random.default_rng(seed), Forest()
    header = rng.integers(0, 256, 19).tolist()
    texts = [header + rng.integers(0, 256, rng.integers(1, 20)).tolist() for _ in range(prompts)]
    layer = forest.add_prompts(texts, range(prompts))
    with policy.sampler.session(params, forest, sampling or Sampling()) as session:
        for count in branching:
            layer = [
                forest.branch(parent, int(rng.integers(1, tokens + 1)))
                for parent in layer
                for _ in range(count)
            ]
            session.sample(layer, keep=True)
        return forest, session.prefilled


def add_units(forest, seed=0):
    """Makes every sampled node a unit, with random credit of which some is missing or all equal."""
    rng = np.random.default_rng(seed)
    for index, node in enumerate(forest.nodes):
        if node.budget:
            prompt = max(i for i in node.path if not forest.nodes[i].budget)
            credit = rng.choice([0, 1, rng.random(), np.nan], p=[0.3, 0.3, 0.3, 0.1])
            credit = 1.0 if prompt == 3 else credit
            forest.units.append(Unit((index,), node.path[-2], prompt, credit, credit - 0.5))
    return forest


def perturbed(params, seed, scale=0.01):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + scale * rng.standard_normal(x.shape, np.float32), params)


def dense_states(architecture, params, tokens):
    """One plain causal row for each sequence, on one device, with no packing, tiles or cache."""
    decoder = Decoder(architecture, replica_mesh(jax.devices()[:1], 1))
    x, rotation = params["embedding"][tokens], architecture.rope.at(jnp.arange(tokens.shape[1]))

    def attend(q, k, v):
        window = architecture.window and (architecture.window - 1, 0)
        options = {"is_causal": True, "local_window_size": window}
        return jax.nn.dot_product_attention(q, k, v, **options), None

    for i in range(architecture.layers):
        x, _ = decoder.layer(
            jax.tree.map(lambda w, i=i: w[i], params["layers"]), x, rotation, attend
        )
    hidden = decoder.final_norm(params["norm"], x)
    return hidden, hidden @ decoder.head(params)


def paths_of(forest, nodes):
    """Each node's whole path as a row, where its own tokens lie in it, and their mask."""
    tokens = np.zeros((len(nodes), PATH), np.int32)
    for row, index in zip(tokens, nodes, strict=True):
        path = [token for i in forest.nodes[index].path for token in forest.nodes[i].tokens]
        row[: len(path)] = path
    places = np.array([forest.nodes[i].start for i in nodes])[:, None] + np.arange(WIDTH)
    return tokens, places, places < np.array([forest.nodes[i].end for i in nodes])[:, None]


@functools.partial(jax.jit, static_argnums=0)
def naive_scores(architecture, params, tokens, places, temperature=1.0):
    with jax.default_matmul_precision("highest"):
        hidden, logits = dense_states(architecture, params, tokens)
        rows = jnp.arange(len(tokens))[:, None]
        logp = jax.nn.log_softmax(logits[rows, places - 1] / temperature)
        return {
            "logp": jnp.take_along_axis(logp, tokens[rows, places][..., None], -1)[..., 0],
            "entropy": -(jnp.exp(logp) * logp).sum(-1),
            "values": hidden[rows, places - 1] @ params.get("value", jnp.zeros(hidden.shape[-1])),
        }


@functools.partial(jax.jit, static_argnums=0)
def _pull_back(architecture, params, tokens, places, temperature, cotangents):
    scores = functools.partial(
        naive_scores, architecture, tokens=tokens, places=places, temperature=temperature
    )
    return jax.vjp(scores, params)[1](cotangents)[0]


def naive_gradient(settings, objective, architecture, forest, old, reference, params):
    """The loss and gradient of the whole rollout, path by path, through the notebook's call."""
    tokens, places, mask = paths_of(forest, [unit.nodes[0] for unit in forest.units])
    temperature, by_group = settings.rollout.temperature, settings.credit.name == "group"
    shape = -1, settings.branching[0]  # the tests give all nodes as many children
    now, old, reference = (
        naive_scores(architecture, jax.device_get(weights), tokens, places, temperature)
        for weights in (params, old, reference)
    )
    credit = np.array([unit.reward if by_group else unit.advantage for unit in forest.units])
    fixed = {"old_logp": old["logp"], "old_values": old["values"], "ref_logp": reference["logp"]}

    def loss(scores):
        arrays = {k: v.reshape(*shape, WIDTH) for k, v in (scores | fixed | {"mask": mask}).items()}
        arrays["rewards" if by_group else "advantages"] = credit.reshape(shape)
        return objective(**arrays)[0]

    value, cotangents = jax.jit(jax.value_and_grad(loss))(now)
    params = jax.device_get(params)
    return value, _pull_back(architecture, params, tokens, places, temperature, cotangents)


def check_gradient(branching=(4,), prompts=3, **overrides):
    """Samples with one set of weights, moves them, and compares the two gradients there."""
    sizes = {"train__updates": 1, "rollout__group_size": branching[0], "rollout__temperature": 0.7}
    if len(branching) > 1:
        sizes |= {
            "rollout__kind": "tree",
            "graph__branching": branching,
            "graph__segment_tokens": WIDTH,
        }
    settings, objective, policy, old = small_setup(**sizes | overrides)
    forest, _ = sample_forest(policy, old, branching, prompts, Sampling(0.7))
    add_units(forest)
    if objective.needs_values:
        old["value"] = jnp.linspace(-0.1, 0.1, policy.model.architecture.width)
    reference, params = perturbed(old, 1), perturbed(old, 2, 0.002)
    updater = Updater(
        policy.decoder, objective, settings, reference if objective.needs_reference else None
    )
    prepared = updater.prepare(old, forest, step=1)
    gradient, loss, _ = updater.gradient(params, prepared, prepared.minibatches[0], first=False)

    shape = policy.model.architecture
    wanted_loss, wanted = naive_gradient(settings, objective, shape, forest, old, reference, params)
    np.testing.assert_allclose(loss, wanted_loss, rtol=2e-4, atol=2e-6)
    for ours, theirs in zip(*map(jax.tree.leaves, (gradient, wanted)), strict=True):
        assert np.abs(theirs).max() > 0, "everything was clipped, so this shows nothing"
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


def check_objective(name, **mesh):
    """In rows smaller than a group. GSPO's own clip would silence every unit here."""
    wider = {"objective__clip": 0.02} if name == "gspo" else {}
    check_gradient(objective__name=name, train__row_tokens=64, **wider, **mesh)
