"""`tree_attention` as three fused TPU kernels: the output, d_q, and d_k with d_v.

A step takes one live pair of tiles, for one head. Inside, heads come first: arrays are
[heads, tokens, size], and what has one number for each token is [heads or 1, 1, tokens].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jax.ad_checkpoint import checkpoint_name
from jax.pallas import tpu

from geopo.attention.common_tpu import LANES, ScratchSoftmax, Steps, launch
from geopo.attention.kernels import live_tiles
from geopo.attention.softmax import masked_scores, matmul

TILE = 512
MOST_TILES = 256  # whose pairs take a quarter of the 1 MiB of scalar memory


def serves(tokens: int) -> bool:
    return tokens % LANES == 0 and tokens <= MOST_TILES * _tile(tokens)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array,
    ends: jax.Array,
    window: int | None,
) -> jax.Array:
    """q, k and v are [tokens, heads, size]."""
    by_head = (x.swapaxes(0, 1) for x in (q, k, v))
    return _attend(*by_head, positions[None, None], ends[None, None], window).swapaxes(0, 1)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Any, k: Any, v: Any, positions: Any, ends: Any, window: int | None) -> jax.Array:
    return _forward(q, k, v, positions, ends, window)[0]


def _forward(q: Any, k: Any, v: Any, positions: Any, ends: Any, window: int | None) -> Any:
    (heads, tokens, size), inputs = q.shape, (q, k, v, positions, ends)
    outputs = q, jax.ShapeDtypeStruct((heads, 1, tokens), jnp.float32)
    scratch = [ScratchSoftmax.space(_tile(tokens), size)]
    results = _walk(_output_kernel, window, inputs, (), outputs, scratch)
    out, log_total = checkpoint_name(results, "attention")
    return out, (inputs, out, log_total)


def _backward(window: int | None, saved: Any, d_out: jax.Array) -> Any:
    inputs, out, log_total = saved
    q, k, v, *_ = inputs
    given = d_out, log_total, (out.astype(jnp.float32) * d_out).sum(-1)[:, None]
    total = tpu.VMEM((_tile(q.shape[1]), q.shape[2]), jnp.float32)
    (d_q,) = _walk(_query_gradient_kernel, window, inputs, given, (q,), [total])
    d_k, d_v = _walk(_key_gradient_kernel, window, inputs, given, (k, v), [total] * 2, by_key=True)
    return d_q, d_k, d_v, None, None


_attend.defvjp(_forward, _backward)


def _tile(tokens: int) -> int:
    return math.gcd(tokens, TILE)


def _walk(
    kernel: Callable,
    window: int | None,
    inputs: Any,
    given: Any,
    outputs: Any,
    scratch: Any,
    by_key: bool = False,
) -> Any:
    """Runs over the live pairs, a tile of queries at a time, or `by_key` a tile of keys.

    By key, a third axis of the grid has the heads that share those keys.
    """
    q, k, v, positions, ends = inputs
    group, tile = len(q) // len(k), _tile(q.shape[1])
    live = live_tiles(positions, ends, tile, window)
    steps, count = Steps.of(live.T if by_key else live, most=math.comb(len(live) + 1, 2))

    def query_place(head: Any, step: Any, *rest: Any) -> tuple[Any, Any]:
        if by_key:
            return head * group + rest[0], rest[-1].column[step]
        return head, rest[-1].row[step]

    def key_place(head: Any, step: Any, *rest: Any) -> tuple[Any, Any]:
        if by_key:
            return head, rest[-1].row[step]
        return jax.lax.div(head, group), rest[-1].column[step]

    def blocks(place: Callable, *arrays: Any) -> list[tuple[Any, pl.BlockSpec]]:
        return [(array, _block(array, tile, place)) for array in arrays]

    def unpacked(steps: Steps, *refs: Any) -> None:
        q, query_positions, k, v, key_positions, ends, *rest = refs
        row, column, opens, closes = steps.current()
        i, j = (column, row) if by_key else (row, column)
        if by_key:
            opens &= pl.program_id(2) == 0
            closes &= pl.program_id(2) == group - 1
        visible = _visible(i, j, query_positions, key_positions, ends, window, by_key)
        kernel(q[...], k[...], v[...], visible, pl.when(opens), pl.when(closes), *rest)

    return launch(
        unpacked,
        (len(k), count, group) if by_key else (len(q), count),
        steps,
        blocks(query_place, q, positions)
        + blocks(key_place, k, v, positions, ends)
        + blocks(query_place, *given),
        blocks(key_place if by_key else query_place, *outputs),
        scratch,
    )


def _block(array: Any, tile: int, place: Callable) -> pl.BlockSpec:
    """One tile of one head. `place` gives those two for a point of the grid."""
    heads, rows, size = array.shape

    def index(*point: Any) -> tuple[Any, Any, Any]:
        head, number = place(*point)
        head = head if heads > 1 else 0
        return (head, number, 0) if rows > 1 else (head, 0, number)

    return pl.BlockSpec((None, tile, size) if rows > 1 else (None, 1, tile), index)


def _as_row(ref: Any) -> jax.Array:
    return ref[...]


def _as_column(ref: Any) -> jax.Array:
    return ref[0][:, None]


def _visible(
    i: Any,
    j: Any,
    query_positions: Any,
    key_positions: Any,
    ends: Any,
    window: int | None,
    by_key: bool,
) -> jax.Array:
    """The mask of query tile i and key tile j. By key, keys run down the rows."""
    tile = ends.shape[1]
    of_query, of_key = (_as_row, _as_column) if by_key else (_as_column, _as_row)
    along = partial(jax.lax.broadcasted_iota, jnp.int32, (tile, tile))
    query, key = i * tile + along(int(by_key)), j * tile + along(1 - by_key)
    visible = (key <= query) & (query < of_key(ends))
    if window:
        visible &= of_query(query_positions) - of_key(key_positions) < window
    return visible


def _output_kernel(q: Any, k: Any, v: Any, visible: Any, first: Any, last: Any, *refs: Any) -> None:
    out, log_total, softmax = refs
    first(softmax.start)
    softmax.add(masked_scores(q, k, visible), v)

    @last
    def _() -> None:
        out[...], log_total[...] = softmax.output().astype(out.dtype), softmax.log_total()


def _query_gradient_kernel(
    q: Any, k: Any, v: Any, visible: Any, first: Any, last: Any, *refs: Any
) -> None:
    d_out, log_total, expected, d_q, total = refs
    first(partial(_clear, total))
    weights = jnp.exp(masked_scores(q, k, visible) - _as_column(log_total))
    d_scores = weights * (matmul("qd,kd->qk", d_out[...], v) - _as_column(expected))
    total[...] += matmul("qk,kd->qd", d_scores, k)

    @last
    def _() -> None:
        d_q[...] = (total[...] * q.shape[1] ** -0.5).astype(d_q.dtype)


def _key_gradient_kernel(
    q: Any, k: Any, v: Any, visible: Any, first: Any, last: Any, *refs: Any
) -> None:
    d_out, log_total, expected, d_k, d_v, key_total, value_total = refs
    first(partial(_clear, key_total, value_total))
    weights = jnp.exp(masked_scores(k, q, visible) - _as_row(log_total))
    d_scores = weights * (matmul("kd,qd->kq", v, d_out[...]) - _as_row(expected))
    key_total[...] += matmul("kq,qd->kd", d_scores, q)
    value_total[...] += matmul("kq,qd->kd", weights, d_out[...])

    @last
    def _() -> None:
        d_k[...] = (key_total[...] * q.shape[1] ** -0.5).astype(d_k.dtype)
        d_v[...] = value_total[...].astype(d_v.dtype)


def _clear(*refs: Any) -> None:
    for ref in refs:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)
