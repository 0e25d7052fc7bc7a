import jax
import numpy as np
import optax
import pytest
from engine_support import add_units, check_gradient, check_objective, sample_forest, small_setup

from geopo.forest import Forest, Unit
from geopo.models import logits
from geopo.models.scoring import Scorer
from geopo.models.weights import layer_views
from geopo.objectives import OBJECTIVES
from geopo.packing import pack
from geopo.rollout.sampler import Sampling
from geopo.training.gradient import UnitInputs, fused_add_gradient
from geopo.training.optimizer import Optimizer
from geopo.training.update import Updater


@pytest.mark.parametrize("row_tokens", [16, 64, 512])
def test_the_packed_gradient_is_the_naive_one_for_any_micro_batch(row_tokens):
    check_gradient(train__row_tokens=row_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_has_the_naive_gradient_in_rows_smaller_than_a_group(name):
    check_objective(name)


def test_kl_entropy_and_full_rematerialisation_keep_the_gradient():
    terms = {"objective__kl": 0.3, "objective__entropy_bonus": 0.1}
    check_gradient(objective__name="gopo", train__remat="full", **terms)


@pytest.mark.parametrize("row_tokens", [64, 512])
def test_a_packed_tree_trains_each_edge_once(row_tokens):
    check_gradient(branching=(2, 2, 2), train__row_tokens=row_tokens)


def test_a_users_loss_is_packed_like_any_other(tmp_path):
    (tmp_path / "loss.py").write_text(
        "import jax.numpy as jnp\n"
        "def mine(logp, old_logp, ref_logp, advantages, pull=0.1):\n"
        "    ratio = jnp.exp(logp - old_logp)\n"
        "    return pull * (logp - ref_logp) ** 2 - advantages[:, None] * ratio\n"
    )
    check_gradient(objective__name=f"{tmp_path}/loss.py:mine", train__row_tokens=64)


@pytest.mark.parametrize("seed", range(20))
def test_packing_shows_every_token_its_path_and_nothing_else(seed):
    rng, forest = np.random.default_rng(seed), Forest()
    for _ in range(40):
        parent = None if rng.random() < 0.1 or not forest.nodes else rng.integers(len(forest.nodes))
        node = forest.add(parent, rng.integers(1, 999, rng.integers(1, 9)).tolist())
        if parent is not None and rng.random() < 0.8:
            forest.units.append(Unit((node,), 0, 0))
    seen = []
    rows, row_tokens = rng.integers(1, 5), int(rng.choice([16, 64, 256]))
    for packed in pack(forest, range(len(forest.units)), rows, [row_tokens], width=8):
        for row, slot in np.argwhere(packed.lengths > 0):
            seen.append(packed.units[row, slot])
            node = forest.nodes[forest.units[seen[-1]].nodes[0]]
            path = [token for i in node.path for token in forest.nodes[i].tokens]
            assert packed.lengths[row, slot] == len(node.tokens)
            for offset in range(len(node.tokens)):
                query = packed.sources[row, packed.starts[row, slot] + offset]
                visible = np.flatnonzero(query < packed.ends[row, : query + 1])
                target = packed.targets[row, packed.starts[row, slot] + offset]
                assert [*packed.tokens[row, visible], target] == path[: node.start + offset + 1]
                assert packed.positions[row, visible].tolist() == list(range(len(visible)))
    assert sorted(seen) == list(range(len(forest.units)))


@pytest.mark.parametrize(("prompt", "lengths"), [(10, [128] * 4), (110, [512])])
def test_rows_grow_only_where_they_would_mostly_repeat_a_prompt(prompt, lengths):
    forest = Forest()
    root = forest.add(None, [1] * prompt)
    reply = 28 if prompt < 100 else 16
    forest.units = [Unit((forest.add(root, [2] * reply),), 0, 0) for _ in range(16)]
    batches = pack(forest, range(16), 1, (128, 512), width=32)
    assert [packed.tokens.size for packed in batches] == lengths


def test_a_cpu_updates_its_weights_in_place_after_sampling():
    settings, _, policy, params = small_setup()
    optimizer = Optimizer(settings.optimizer, policy.decoder.mesh, horizon=1)
    state = optimizer.apply(optimizer.start(params), jax.tree.map(np.ones_like, params), 0.1)
    address = state.params["layers"]["up"]["kernel"].unsafe_buffer_pointer()
    sample_forest(policy, state.params, (2,))
    state = optimizer.apply(state, optax.tree.ones_like(state.params), 0.1)
    assert state.params["layers"]["up"]["kernel"].unsafe_buffer_pointer() == address


def test_a_cpu_samples_alike_from_a_model_too_large_to_copy(monkeypatch):
    _, _, policy, params = small_setup()
    copied = sample_forest(policy, params, (4,))[0]
    monkeypatch.setattr("geopo.rollout.layout.LARGEST_CPU_COPY", 0)
    view = policy.sampler.decode_weights(params)["layers"][1]["up"]["kernel"]
    address = params["layers"]["up"]["kernel"].unsafe_buffer_pointer()
    assert view.unsafe_buffer_pointer() == address + view.nbytes
    for one, other in zip(copied.nodes, sample_forest(policy, params, (4,))[0].nodes, strict=True):
        assert one.tokens == other.tokens
        np.testing.assert_allclose(one.logp, other.logp, atol=1e-5)


def test_views_of_the_weights_neither_outlive_an_update_nor_are_overwritten_by_one():
    settings, objective, policy, params = small_setup()
    forest = add_units(sample_forest(policy, params, (4,), 2)[0])
    updater = Updater(policy.decoder, objective, settings, None)
    optimizer = Optimizer(settings.optimizer, policy.decoder.mesh, horizon=1)
    prepared = updater.prepare(params, forest, 1)

    def after(state):
        state = updater.update(optimizer, state, prepared, 1)[0]
        return state, [x.unsafe_buffer_pointer() for x in jax.tree.leaves(state.params)]

    state, addresses = after(optimizer.start(params))
    state, later = after(state)
    assert later == addresses
    views = layer_views(state.params["layers"], policy.decoder.mesh)
    before = jax.tree.map(np.array, views)
    state, _ = after(state)
    assert np.any(state.params["layers"]["up"]["kernel"][0] != before[0]["up"]["kernel"])
    jax.tree.map(np.testing.assert_array_equal, views, before)


def updated(sampling=None, sampler_error=0.0, **overrides):
    settings, objective, policy, params = small_setup(**overrides)
    forest = add_units(sample_forest(policy, params, (4,), 2, sampling)[0])
    for number, unit in enumerate(forest.units):
        unit.reward = number % 3
    for node in forest.nodes:
        node.logp = [value + sampler_error for value in node.logp]
    updater = Updater(policy.decoder, objective, settings, None)
    optimizer = Optimizer(settings.optimizer, policy.decoder.mesh, horizon=1)
    before, prepared = jax.tree.map(np.array, params), updater.prepare(params, forest, 1)
    state, metrics = updater.update(optimizer, optimizer.start(params), prepared, 1)
    return before, state, metrics


def test_ratios_start_at_one_under_top_k_and_top_p():
    options = {"train__updates": 1, "rollout__temperature": 0.5}
    metrics = updated(sampling=Sampling(0.5, 5, 0.8), **options)[2]
    assert metrics["abs_log_ratio"] < 1e-5
    assert metrics["sampler_gap"] < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ratios_differ_from_one_in_the_second_mini_batch_and_only_through_the_update(dtype):
    assert updated(model__dtype=dtype)[2]["abs_log_ratio"] > 1e-2
    error = 0.5 if dtype == "bfloat16" else 0  # which must not reach the ratios
    still = updated(sampler_error=error, model__dtype=dtype, optimizer__learning_rate=0)[2]
    assert still["abs_log_ratio"] < 1e-5
    assert still["sampler_gap"] == pytest.approx(error, rel=0.1, abs=1e-5)


def test_tiny_updates_add_up_in_bfloat16():
    options = {"optimizer__learning_rate": 1e-6, "train__updates": 1, "train__epochs": 10}
    before, state, _ = updated(model__dtype="bfloat16", **options)
    moved = np.abs(state.params["layers"]["up"]["kernel"] - before["layers"]["up"]["kernel"])
    assert np.median(moved) == pytest.approx(1e-5, rel=0.05)


def test_a_non_finite_gradient_never_reaches_the_weights_or_the_moments(tmp_path):
    (tmp_path / "loss.py").write_text("def kink(logp): return (logp - logp) ** 0.5")
    before, state, metrics = updated(objective__name=f"{tmp_path}/loss.py:kink")
    assert metrics["updates/non_finite"] == 2
    jax.tree.map(np.testing.assert_array_equal, state.params, before)
    assert not any(np.any(moment) for moment in jax.tree.leaves(state.moments))


def test_schedules_warm_up_and_fall_over_their_horizon():
    options = {"learning_rate": 1.0, "warmup_steps": 3, "schedule": "cosine", "final_fraction": 0.1}
    settings, _, policy, _ = small_setup(**{f"optimizer__{key}": v for key, v in options.items()})
    optimizer = Optimizer(settings.optimizer, policy.decoder.mesh, horizon=13)
    rates = [optimizer.learning_rate(step, 0) for step in (1, 2, 4, 9, 14, 99)]
    assert rates == pytest.approx([0.25, 0.5, 1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize("size", [0.0, 0.1, 30.0])
def test_clipping_is_optax_s(size):
    settings, _, policy, _ = small_setup()
    params, gradient = (
        {"kernel": np.ones(4, np.float32)},
        {"kernel": size * np.arange(4, dtype="f")},
    )
    optimizer = Optimizer(settings.optimizer, policy.decoder.mesh, horizon=1)
    state = optimizer.apply(optimizer.start(params), gradient, 0.0)
    clipped, _ = optax.clip_by_global_norm(1.0).update(gradient, ())
    moment = optax.tree.get(state.moments, "mu")["kernel"]
    np.testing.assert_allclose(moment, 0.1 * clipped["kernel"], rtol=1e-6)


@pytest.mark.parametrize("tied", [True, False])
def test_the_gradient_is_the_same_with_the_vocabulary_in_tiles(tied, monkeypatch):
    monkeypatch.setattr(logits, "CPU_TILE", 40)
    sizes = {"vocab_size": 7 * 41, "tie_word_embeddings": tied}
    check_gradient(model__overrides=sizes, objective__entropy_bonus=0.1)


def test_memory_grows_with_neither_tokens_times_vocabulary_nor_tokens_squared():
    _, objective, policy, _ = small_setup(objective__entropy_bonus=0.1)
    shape = type(policy.model.architecture)(
        **vars(policy.model.architecture) | {"vocabulary": 152_000}
    )
    scorer = Scorer(type(policy.decoder)(shape, policy.decoder.mesh), entropy=True, remat=True)

    def temporary_bytes(length):
        forest = Forest()
        forest.units = [Unit((forest.add(forest.add(None, [1]), [1] * length),), 0, 0)]
        (packed,) = pack(forest, [0], 1, [length], length)
        ones = np.ones(packed.units.shape, np.float32)
        logp, weights = np.zeros((*ones.shape, length), np.float32), scorer.decoder.weight_shapes()
        inputs = UnitInputs(ones, {"advantages": ones, "present": ones > 0}, logp, logp, None)
        lowered = fused_add_gradient.lower(
            scorer, objective, weights, weights, packed, inputs, True
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    per_token = (temporary_bytes(32_768) - temporary_bytes(2048)) / (32_768 - 2048)
    assert per_token < 16_384  # logits would take 608,000, and a dense mask 32,768
