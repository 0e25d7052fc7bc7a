"""Random trees and block tables, and dense attention to hold the kernels against."""

import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from engine_support import check_gradient

from geopo.attention import paged, tree
from geopo.attention.paged import Table


def dense_attention(q, k, v, visible):
    with jax.default_matmul_precision("highest"):
        wide = (x.astype(jnp.float32) for x in (q, k, v))
        return jax.nn.dot_product_attention(*wide, mask=visible[None])


def assert_close(ours, wanted):
    tolerance = 1e-5 if ours.dtype == jnp.float32 else 1e-2
    ours, wanted = np.asarray(ours, float), np.asarray(wanted, float)
    assert np.linalg.norm(ours - wanted) < tolerance * np.linalg.norm(wanted)
    assert np.abs(ours - wanted).max() < 2 * tolerance * np.abs(wanted).max()


def normal(rng, dtype, *shape):
    return jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype))


def random_trees(rng, tokens):
    """Positions, subtree ends and who descends from whom, for trees packed depth-first."""
    descends, path = np.zeros((tokens, tokens), bool), []
    for token in range(tokens):
        if rng.random() < 0.02:
            path = path[: max(rng.integers(-20, len(path) + 1), 0)]
        path.append(token)
        descends[token, path] = True
    return descends.sum(1) - 1, np.arange(tokens) + descends.sum(0), descends


def random_table(rng, tiles, tile, block, entries=8):
    """In each tile, a shared prompt and then tails of their own. The last tile is padding."""
    columns = np.zeros((len(Table._fields), tiles, entries * tile), np.int32)
    positions = np.zeros((tiles, tile), np.int32)
    free = iter(rng.permutation(tiles * tile * entries))
    for i in range(tiles - 1):
        prompt = rng.integers(1, 3 * block)
        positions[i] = prompt + rng.integers(0, 2 * block, tile)
        spans = [(0, prompt, 0, tile)]
        spans += [(prompt, end + block // 2, q, q + 1) for q, end in enumerate(positions[i])]
        listed = [(next(free), s, *rest) for at, *rest in spans for s in range(at, rest[0], block)]
        columns[:, i, : len(listed)] = np.transpose(listed)
    return Table(*columns), positions.ravel()


def check_tree(attend, tokens, shape, window, dtype):
    heads, kv_heads, size = shape
    rng = np.random.default_rng(heads)
    positions, ends, visible = random_trees(rng, tokens)
    if window:
        visible &= positions[:, None] - positions < window
    q, k, v, d_out = (
        normal(rng, dtype, tokens, n, size) for n in (heads, kv_heads, kv_heads, heads)
    )

    @partial(jax.jit, static_argnums=0)
    def results(attention, q, k, v, d_out, given):
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, *given), q, k, v)
        return out, *pull_back(d_out.astype(out.dtype))

    ours = results(partial(attend, window=window), q, k, v, d_out, (positions, ends))
    for pair in zip(ours, results(dense_attention, q, k, v, d_out, (visible,)), strict=True):
        assert_close(*pair)


def check_paged(attend, tile, block, shape, window, dtype):
    (heads, kv_heads, size), rng, tiles = shape, np.random.default_rng(tile), 3
    table, positions = random_table(rng, tiles, tile, block)
    slots = table.block.size * block
    visible = np.zeros((tiles * tile, slots), bool)
    for query, position in enumerate(positions):
        for index, start, stop, first, last in zip(*(c[query // tile] for c in table), strict=True):
            key = start + np.arange(block)
            seen = (key < stop) & (key <= position) & (position - key < (window or np.inf))
            visible[query, index * block : (index + 1) * block] |= seen & (
                first <= query % tile < last
            )
    q = normal(rng, dtype, tiles * tile, heads, size)
    keys, values = (normal(rng, dtype, kv_heads, slots, size) for _ in range(2))

    run = jax.jit(partial(attend, window=window, block=block))
    ours = np.asarray(run(q, keys, values, positions, table))
    wanted = jax.jit(dense_attention)(q, keys.swapaxes(0, 1), values.swapaxes(0, 1), visible)
    assert_close(ours[:-tile], wanted[:-tile])
    assert np.isfinite(ours.astype(float)).all()


def check_whole_path(monkeypatch, platform):
    """A rollout and its gradient in float32, with the kernels and without XLA's attention."""

    def trusted(kind, *arguments):
        return importlib.import_module(f"geopo.attention.{kind}_{platform}")

    jax.clear_caches()
    for module in (paged, tree):
        monkeypatch.setattr(module, "trusted", trusted)
        monkeypatch.setattr(module, "_attend", None)
    check_gradient((2, 2), model__overrides={"num_attention_heads": 4, "head_dim": 64})
    jax.clear_caches()
