"""`paged_attention` as a fused TPU kernel, which reads blocks where they lie in the pool.

A step takes one tile of queries, one key-value head and a few of the tile's blocks.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import pallas as pl

from geopo.attention.common_tpu import LANES, ScratchSoftmax, Steps, launch, widened
from geopo.attention.softmax import from_tiles, masked_scores, to_tiles
from geopo.ladder import rung

SUBLANES = 16  # of a vector register that holds bfloat16
MOST_BLOCKS, MOST_SCORES = 8, 512 * 512  # in one step
MOST_ENTRIES = 2**14  # of the table in one call, which then takes under half of scalar memory


def attend(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    table: Any,
    window: int | None,
    block: int,
) -> jax.Array:
    (tiles, width), (kv_heads, _, size) = table.block.shape, keys.shape
    tile, group = len(q) // tiles, q.shape[1] // kv_heads
    # The heads that share their keys lie side by side, in rows padded to whole registers.
    padding = (0, -tile * group % SUBLANES)
    queries = jnp.pad(to_tiles(q, tile, kv_heads), ((0, 0), (0, 0), padding, (0, 0)))
    rows = queries.shape[2]
    positions = jnp.pad(jnp.repeat(positions, group).reshape(tiles, -1), ((0, 0), padding))
    positions = jnp.broadcast_to(positions[..., None], (tiles, rows, LANES))
    used = table.stop > 0
    table = table._replace(
        block=jnp.where(used, table.block, table.block[:, :1]),  # never one that is not live
        first=table.first * group,
        last=table.last * group,
    )

    at_once = math.gcd(width, MOST_BLOCKS, max(MOST_SCORES // (rung(rows, 1) * block), 1))
    calls = tiles // math.gcd(tiles, max(MOST_ENTRIES // rung(width, 1), 1))
    live = used[:, ::at_once] | (jnp.arange(width // at_once) == 0)
    live, table, queries, positions = jax.tree.map(
        lambda x: x.reshape(calls, -1, *x.shape[1:]), (live, table, queries, positions)
    )

    def of_tile(head: Any, step: Any, tables: Any) -> tuple[Any, ...]:
        return tables[0].row[step], head, 0, 0

    def of_pool(n: int, head: Any, step: Any, tables: Any) -> tuple[Any, ...]:
        steps, table = tables
        return head, table.block[steps.row[step] * width + steps.column[step] * at_once + n], 0

    by_tile = pl.BlockSpec((None, None, rows, size), of_tile)
    by_row = pl.BlockSpec((None, rows, LANES), lambda *point: (of_tile(*point)[0], 0, 0))
    in_pool = [pl.BlockSpec((None, block, size), partial(of_pool, n)) for n in range(at_once)]

    def call(part: Any) -> jax.Array:
        (steps, count), table, queries, positions = part
        blocks = [(pool, spec) for pool in (keys, values) for spec in in_pool]
        return launch(
            partial(_kernel, window, width),
            (kv_heads, count),
            (steps, jax.tree.map(jnp.ravel, table)),
            [(queries, by_tile), (positions, by_row), *blocks],
            [(queries, by_tile)],
            [ScratchSoftmax.space(rows, size)],
        )[0]

    # Listed outside the loop, so that XLA can do it once for all layers.
    steps = jax.vmap(partial(Steps.of, most=live[0].size))(live)
    mixed = jax.lax.map(call, (steps, table, queries, positions))
    return from_tiles(mixed.reshape(tiles, kv_heads, rows, size)[:, :, : tile * group], tile)


def _kernel(window: int | None, width: int, tables: Any, *refs: Any) -> None:
    (steps, table), (q, positions, *blocks, out, softmax) = tables, refs
    at_once = len(blocks) // 2
    tile, part, opens, closes = steps.current()
    pl.when(opens)(softmax.start)

    queries, shape = q[...], (q.shape[0], blocks[0].shape[0])
    row, slot = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    position, scores = widened(positions[...], slot), []
    for n, keys in enumerate(blocks[:at_once]):
        start, stop, first, last = (x[tile * width + part * at_once + n] for x in table[1:])
        key = start + slot
        visible = (first <= row) & (row < last) & (key < stop) & (key <= position)
        if window:
            visible &= position - key < window
        scores.append(masked_scores(queries, keys[...], visible))
    softmax.add(jnp.concatenate(scores, 1), jnp.concatenate([v[...] for v in blocks[at_once:]]))

    @pl.when(closes)
    def _() -> None:
        out[...] = softmax.output().astype(out.dtype)
