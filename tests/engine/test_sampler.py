import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine_support import (
    naive_scores,
    paths_of,
    sample_forest,
    save_random_model,
    small_setup,
)
from scipy import stats

from geopo.errors import GeopoError
from geopo.forest import Forest
from geopo.rollout import sampler
from geopo.rollout.decoding import Decoding
from geopo.rollout.sampler import Sampling, Session
from geopo.rollout.tokens import draw


def tokens_of(forest):
    return [node.tokens for node in forest.nodes]


def draws(logits, count, temperature=1.0, top_k=0, top_p=1.0):
    uniforms = np.random.default_rng(0).random((count, 2), np.float32)
    logits = jnp.broadcast_to(jnp.array(logits, jnp.float32), (count, len(logits)))
    return jax.jit(draw, static_argnums=(3, 4))(logits, uniforms, temperature, top_k, top_p)


def test_the_log_probability_is_taken_at_the_temperature():
    drawn = draws([2, 0], 10, temperature=0.5)
    assert drawn.token[0] == 0
    assert drawn.logp[0] == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (7, 1.0), (0, 0.6), (40, 0.8), (999, 1.0)])
def test_draws_follow_the_distribution_that_transformers_would_sample(top_k, top_p):
    import torch
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = np.random.default_rng(1).standard_normal(300)
    scores = torch.tensor(logits[None] / 0.8)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 300)(None, scores))
    wanted = scores.softmax(-1)[0].numpy()
    counts = np.bincount(draws(logits, 30_000, 0.8, top_k, top_p).token, minlength=300)
    assert not counts[wanted == 0].any()
    assert stats.chisquare(counts[wanted > 0], 30_000 * wanted[wanted > 0]).pvalue > 1e-3


@pytest.mark.parametrize("window", [None, 9])
def test_a_deep_forest_has_the_log_probabilities_of_plain_rows(window, tmp_path):
    save_random_model(tmp_path, "mistral", sliding_window=window)
    _, _, policy, params = small_setup(model__name=str(tmp_path), model__overrides={})
    forest, prefilled = sample_forest(policy, params, (3, 2, 2), sampling=Sampling(0.7, 20, 0.9))
    sampled = [i for i, node in enumerate(forest.nodes) if node.budget]
    tokens, places, mask = paths_of(forest, sampled)
    wanted = naive_scores(policy.model.architecture, params, tokens, places, 0.7)
    for name in ("logp", "entropy"):
        ours = [value for i in sampled for value in getattr(forest.nodes[i], name)]
        np.testing.assert_allclose(ours, np.asarray(wanted[name])[mask], atol=5e-5)
    assert prefilled == sum(node.input_count for node in forest.nodes if not node.budget)


@pytest.mark.parametrize("rows", [0, 5])
def test_a_cache_a_quarter_of_the_forests_size_gives_the_same_samples(rows):
    _, _, roomy, params = small_setup()
    whole, prefilled = sample_forest(roomy, params, (3, 3, 3), tokens=40)
    size = sum(len(node.tokens) for node in whole.nodes)
    _, _, tight, _ = small_setup(sampler__cache_tokens=size // 4, sampler__max_rows=rows)
    squeezed, prefilled_again = sample_forest(tight, params, (3, 3, 3), tokens=40)
    assert tight.sampler.pool_blocks * tight.sampler.block <= size // 4
    assert prefilled_again > prefilled
    assert tokens_of(squeezed) == tokens_of(whole)


def test_the_accelerators_single_program_gives_the_same_samples(monkeypatch):
    _, _, policy, params = small_setup()
    by_layer, _ = sample_forest(policy, params, (2, 2))
    monkeypatch.setattr(Decoding, "fused", True)
    assert tokens_of(sample_forest(policy, params, (2, 2))[0]) == tokens_of(by_layer)


def test_long_rows_leave_their_tiles_and_give_the_same_samples(monkeypatch):
    _, _, policy, params = small_setup()
    tiled, _ = sample_forest(policy, params, (2,), tokens=40)
    shapes, shape = set(), Session._decode_shape
    monkeypatch.setattr(sampler, "LONG_TAIL", 16)
    monkeypatch.setattr(Session, "_decode_shape", lambda *a: shapes.add(shape(*a)) or shape(*a))
    apart, _ = sample_forest(policy, params, (2,), tokens=40)
    assert {tile for _, tile in shapes} == {1, 4} and min(shapes)[0] < 8
    assert tokens_of(apart) == tokens_of(tiled)
    for ours, wanted in zip(apart.nodes, tiled.nodes, strict=True):
        np.testing.assert_allclose(ours.logp, wanted.logp, atol=1e-5)


def test_a_path_that_the_cache_cannot_hold_is_refused():
    _, _, policy, params = small_setup(sampler__cache_tokens=32)
    with pytest.raises(GeopoError, match=r"sampler\.cache_tokens"):
        sample_forest(policy, params, (2,))


def test_any_stop_token_ends_a_response_and_is_its_last_token(tmp_path):
    save_random_model(tmp_path, "llama")
    stops = list(range(0, 256, 16))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    _, _, policy, params = small_setup(model__name=str(tmp_path), model__overrides={})
    forest, _ = sample_forest(policy, params, (16,), tokens=40)
    stopped = [node for node in forest.nodes if node.stopped]
    assert len({node.tokens[-1] for node in stopped}) > 5
    for node in (node for node in forest.nodes if node.budget):
        ends = [token in [*stops, 256] for token in node.tokens]
        assert ends == [False] * (len(ends) - 1) + [node.stopped]
        assert len(node.logp) == len(node.tokens)


def test_reaching_the_context_is_truncation_and_no_prompt_is_cut():
    _, _, policy, params = small_setup(model__overrides={"max_position_embeddings": 32})
    policy.sampler.stop_tokens = ()
    with policy.sampler.session(params, Forest(), Sampling()) as session:
        short, full = policy.complete(session, [[1] * 29, [1] * 32], 16)
    assert (len(short.tokens), short.truncated, full.tokens, full.truncated) == (3, True, [], True)


def test_a_sample_depends_on_its_stream_and_not_on_its_batch():
    _, _, policy, params = small_setup()

    def sample(prompts, streams):
        with policy.sampler.session(params, Forest(), Sampling()) as session:
            return [tuple(c.tokens) for c in policy.complete(session, prompts, 12, streams, 2)]

    prompt = list(range(30))
    twice = sample([prompt, prompt, [5, 6]], [1, 2, 3])
    assert len(set(twice)) == 6
    assert sample([prompt], [2]) == twice[2:4]


def test_finished_rows_are_dropped(monkeypatch):
    _, _, policy, params = small_setup()
    widths, decode = [], Decoding.decode

    def recording(self, weights, pools, rows, *rest):
        widths.append(rows.token.shape[1])
        return decode(self, weights, pools, rows, *rest)

    monkeypatch.setattr(Decoding, "decode", recording)
    policy.sampler.sizes = policy.sampler.sizes._replace(chunk=8)
    sample_forest(policy, params, (16,), prompts=2, tokens=40)
    assert widths == sorted(widths, reverse=True)
    assert widths[0] == 32 and widths[-1] <= 16
