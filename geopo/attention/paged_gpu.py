"""`paged_attention` as a fused GPU kernel, which reads blocks where they lie in the pool.

A program takes one tile of queries and one key-value head. Where that makes too few programs to
fill the GPU, several share out the tile's blocks, and their results are merged by log-sum-exp.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from geopo.attention import common_gpu as gpu
from geopo.attention.common_gpu import TILE
from geopo.attention.softmax import HIDDEN, RunningSoftmax, from_tiles, to_tiles

PROGRAMS = 256  # about two for each multiprocessor of a large GPU
MOST_SPLITS = 16
AHEAD = 2


def attend(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    table: Any,
    window: int | None,
    block: int,
) -> jax.Array:
    assert block == TILE
    tiles, kv_heads = len(table.block), len(keys)
    tile, group = len(q) // tiles, q.shape[1] // kv_heads
    # The heads that share a key-value head lie side by side, as rows of one matrix.
    rows, padding = tile * group, (0, -tile * group % TILE)
    queries = jnp.pad(to_tiles(q, tile, kv_heads), [(0, 0), (0, 0), padding, (0, 0)])
    positions = jnp.pad(jnp.repeat(positions, group).reshape(tiles, rows), [(0, 0), padding])

    pieces = queries.shape[2] // TILE
    splits = min(max(PROGRAMS // (tiles * kv_heads * pieces), 1), MOST_SPLITS)
    outputs = (
        jax.ShapeDtypeStruct((splits, *queries.shape), jnp.float32 if splits > 1 else q.dtype),
        jax.ShapeDtypeStruct((splits, *queries.shape[:3]), jnp.float32),
    )
    inputs = queries, keys, values, positions, (table.stop > 0).sum(1), *table
    grid = tiles, kv_heads, splits * pieces
    parts, log_totals = gpu.launch(partial(paged_kernel, window, group), grid, outputs, *inputs)
    parts, log_totals = parts[:, :, :, :rows], log_totals[..., :rows]
    if splits > 1:
        parts = (jax.nn.softmax(log_totals, axis=0)[..., None] * parts).sum(0, keepdims=True)
    return from_tiles(parts[0].astype(q.dtype), tile)


def paged_kernel(window: int | None, group: int, place: Any, *refs: Any) -> None:
    q, keys, values, positions, counts, blocks, *columns, out, log_total = refs
    (i, head, share), splits = place, out.shape[0]
    piece, split = jax.lax.div(share, splits), jax.lax.rem(share, splits)
    steps = jax.lax.div(counts[i] - split + splits - 1, splits)

    @gpu.holding([q.at[i, head]], piece)
    def _(queries: Any) -> None:
        position, row = gpu.spread(positions.at[i], piece, 0), piece * TILE + gpu.indices(0)

        def add(n: jax.Array, k: Any, v: Any, softmax: RunningSoftmax) -> RunningSoftmax:
            start, stop, first, last = (column[i, n * splits + split] for column in columns)
            key = start + gpu.indices(1)
            visible = (first * group <= row) & (row < last * group)
            visible &= key <= jnp.minimum(position, stop - 1)
            if window:
                visible &= position - key < window
            return softmax.add(gpu.scores_where(visible, queries, k), v, gpu.product)

        pool, softmax = (keys.at[head], values.at[head]), gpu.empty_softmax(queries.shape[1])
        softmax = gpu.walk(
            add, pool, lambda n: blocks[i, n * splits + split], steps, softmax, AHEAD
        )
        gpu.store(out.at[split, i, head], piece, softmax.output())
        gpu.store(log_total.at[split, i, head], piece, jnp.maximum(softmax.log_total(), HIDDEN))
