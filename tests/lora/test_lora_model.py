"""Adapters in the decoder, the sampler and the update."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine_support import (
    add_units,
    naive_gradient,
    naive_scores,
    paths_of,
    perturbed,
    sample_forest,
    save_random_model,
    small_setup,
)
from lora_support import TOKENS, our_logits

from geopo.models.decoder import Dense
from geopo.models.export import write_adapter
from geopo.models.lora import Base, new_adapters
from geopo.models.weights import hub_name
from geopo.rollout.layout import converter
from geopo.training import update
from geopo.training.bases import device_checksums
from geopo.training.gradient import fused_add_gradient

slow = partial(pytest.param, marks=pytest.mark.slow)


def base_and_adapters(model, decoder, lora):
    adapters = perturbed(new_adapters(decoder, lora, 0), 1, 0.05)
    return Base(model.load(decoder, decoder.dtype), lora), adapters


def by_hand(base, adapters):
    """The plain model whose matrices are W + (alpha / rank) A B."""
    params = jax.device_get(base.weights) | {k: v for k, v in adapters.items() if k != "layers"}
    for name, pair in adapters["layers"].items():
        change = base.settings.alpha / base.settings.rank * pair["lora_a"] @ pair["lora_b"]
        params["layers"][name]["kernel"] = params["layers"][name]["kernel"] + change
    return params


@pytest.mark.parametrize("family, targets", [("qwen2", None), slow("qwen3", ("down", "k"))])
def test_logits_and_gradients_are_peft_s(family, targets, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    theirs = save_random_model(tmp_path / "base", family)
    chosen = {"lora__targets": targets} if targets else {}
    settings, _, policy, _ = small_setup(
        model__name=str(tmp_path / "base"), lora__rank=3, lora__alpha=7.5, **chosen
    )
    base, adapters = base_and_adapters(policy.model, policy.decoder, settings.lora)
    write_adapter(tmp_path, adapters, "float32", settings.lora, "base")
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path, is_trainable=True)
    logits = theirs(torch.tensor(TOKENS)).logits
    logits.log_softmax(-1)[..., :9].sum().backward()

    def loss(adapters):
        logits = our_logits(policy.decoder, base.adapted(adapters))
        return jax.nn.log_softmax(logits)[..., :9].sum(), logits

    gradient, ours = jax.jit(jax.grad(loss, has_aux=True))(adapters)
    np.testing.assert_allclose(ours, logits.detach(), atol=1e-4)
    wanted = {
        name.replace(".default", ""): weight.grad.numpy()
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    for path, stack in jax.tree.leaves_with_path(gradient):
        for layer, values in enumerate(np.asarray(stack)):
            other = wanted.pop(hub_name(path, layer)[0]).T
            np.testing.assert_allclose(values, other, atol=1e-4 * np.abs(other).max())
    assert not wanted


def test_new_adapters_change_nothing_and_are_drawn_as_peft_s():
    settings, _, policy, _ = small_setup(lora__rank=32)
    pairs = jax.device_get(new_adapters(policy.decoder, settings.lora, 0)["layers"])
    for pair in pairs.values():
        assert pair["lora_a"].dtype == np.float32 and not pair["lora_b"].any()
        drawn = pair["lora_a"] * pair["lora_a"].shape[1] ** 0.5
        assert 0.99 < np.abs(drawn).max() <= 1 and drawn.std() == pytest.approx(3**-0.5, rel=0.03)
    other = new_adapters(policy.decoder, settings.lora, 1)["layers"]
    assert (pairs["q"]["lora_a"] != pairs["k"]["lora_a"]).all()
    assert (pairs["q"]["lora_a"] != other["q"]["lora_a"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dar", "online_dpo", "ppo"])
def test_samples_and_gradients_are_the_merged_model_s(name):
    """Samples with one set of adapters, moves them, and compares with the merged model."""
    sizes = {"train__updates": 1, "train__row_tokens": 128, "rollout__group_size": 4}
    settings, objective, policy, _ = small_setup(
        objective__name=name, lora__rank=4, lora__alpha=6, **sizes
    )
    shape = policy.model.architecture
    base, old = base_and_adapters(policy.model, policy.decoder, settings.lora)
    if objective.needs_values:
        old["value"] = jnp.linspace(-0.1, 0.1, shape.width)
    forest = add_units(sample_forest(policy, base.adapted(old), (4,))[0])
    nodes = [unit.nodes[0] for unit in forest.units]
    tokens, places, mask = paths_of(forest, nodes)
    logp = naive_scores(shape, by_hand(base, jax.device_get(old)), tokens, places)["logp"]
    sampled = np.concatenate([forest.nodes[i].logp for i in nodes])
    np.testing.assert_allclose(sampled, logp[mask], atol=1e-4)

    now = perturbed(old, 2, 0.002)
    updater = update.Updater(policy.decoder, objective, settings, base.weights, base)
    prepared = updater.prepare(old, forest, step=1)
    gradient, loss, _ = updater.gradient(now, prepared, prepared.minibatches[0], first=False)
    params, pull_back = jax.vjp(partial(by_hand, base), jax.device_get(now))
    before = by_hand(base, jax.device_get(old))
    wanted_loss, whole = naive_gradient(
        settings, objective, shape, forest, before, base.weights, params
    )
    np.testing.assert_allclose(loss, wanted_loss, rtol=2e-4, atol=2e-6)
    for ours, theirs in zip(*map(jax.tree.leaves, (gradient, pull_back(whole))), strict=True):
        assert np.abs(theirs).max() > 0
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


def test_the_checksums_follow_the_weights_and_not_their_type():
    _, _, policy, weights = small_setup()
    rounded = policy.model.load(policy.decoder, jnp.bfloat16)
    assert device_checksums(rounded) == device_checksums(weights)
    edited = weights | {"embedding": weights["embedding"].at[7, 3].add(0.1)}
    assert device_checksums(edited) != device_checksums(weights)


def test_a_change_below_bfloat16_s_resolution_is_not_lost():
    """Each output moves by a quarter of its last place or less, so on average by just that."""
    rng = np.random.default_rng(0)
    x, kernel = (jnp.asarray(rng.random(size), jnp.bfloat16) for size in ((512, 64), (64, 64)))
    adapter = {"lora_a": kernel, "lora_b": np.eye(64, dtype=np.float32) * 2**-10}
    plain, adapted = (
        np.asarray(Dense(64, False).apply({"params": {"kernel": kernel} | more}, x), float)
        for more in ({}, adapter)
    )
    assert adapted.mean() / plain.mean() - 1 == pytest.approx(2**-10, rel=0.1)


@pytest.mark.slow
def test_the_update_computes_no_gradient_of_the_base(monkeypatch):
    """No product in the compiled program has the size of a frozen matrix, the head included."""
    sizes = {"vocab_size": 1031, "intermediate_size": 149, "tie_word_embeddings": False}
    settings, objective, policy, weights = small_setup(model__overrides=sizes, lora__rank=3)
    forest = add_units(sample_forest(policy, weights, (4,))[0])
    programs = []

    def compile_only(*arguments):
        programs.append(fused_add_gradient.lower(*arguments).compile().as_text())
        return arguments[3], (0.0, {})

    monkeypatch.setattr(update, "add_gradient", compile_only)
    found = []
    for base in (None, Base(weights, settings.lora)):
        params = new_adapters(policy.decoder, settings.lora, 0) if base else weights
        updater = update.Updater(policy.decoder, objective, settings, None, base)
        prepared = updater.prepare(params, forest, step=1)
        updater.gradient(params, prepared, prepared.minibatches[0], first=True)
        products = re.findall(r"= f32\[(\d+),(\d+)\]\S* dot\(", programs[-1])
        found.append({max(map(int, size)) for size in products if "64" in size} & {149, 1031})
    assert found == [{149, 1031}, set()]


@pytest.mark.parametrize("targets", [("q", "k", "v", "gate", "up"), ("q", "v", "up"), ("o",)])
def test_joined_matrices_give_the_layer_that_separate_ones_do(targets):
    overrides = {"model_type": "qwen3", "attention_bias": True, "head_dim": 16}
    settings, _, policy, params = small_setup(
        model__overrides=overrides, lora__rank=4, lora__targets=targets
    )
    decoder = policy.decoder
    adapters = new_adapters(decoder, settings.lora, 0)
    params = perturbed(Base(params, settings.lora).adapted(adapters), 0, 0.1)
    joined = converter(params, decoder.mesh, decoder)(decoder, params)["layers"][1]
    assert {"qkv", "gate_up"} <= joined.keys() and not {"q", "up"} & joined.keys()

    x = params["embedding"][TOKENS]
    places = decoder.places(np.arange(TOKENS.size)[None], np.full(TOKENS.shape, TOKENS.size))
    run = jax.jit(decoder.packed_layer)
    wanted = run(jax.tree.map(lambda stack: stack[1], params["layers"]), x, places)
    np.testing.assert_allclose(run(joined, x, places), wanted, rtol=1e-4, atol=1e-4)
