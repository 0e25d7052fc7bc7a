"""Attention over a pool of key-value blocks, for prefill and decoding alike.

Queries come in depth-first order and are taken a tile at a time. A tile lists the blocks of all
its queries' paths once, so siblings meet their shared blocks in one matmul, at any depth.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh

from geopo import sharding
from geopo.attention.kernels import trusted
from geopo.attention.softmax import RunningSoftmax, from_tiles, masked_scores, to_tiles

BLOCK = {"cpu": 16, "gpu": 64, "tpu": 128}
BLOCKS_AT_ONCE = 8

Pool = tuple[jax.Array, jax.Array]  # keys and values, each [replicas, kv_heads, slots, size]


class Table(NamedTuple):
    """What each tile of queries attends to. Arrays are [replicas, tiles, entries]."""

    block: jax.Array
    start: jax.Array  # the position of the block's first slot
    stop: jax.Array  # the position after its last valid one; 0 in an unused entry
    first: jax.Array  # queries first <= q < last of the tile descend from the block
    last: jax.Array


def paged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pool: Pool,
    positions: jax.Array,
    slots: jax.Array,
    table: Table,
    window: int | None,
    mesh: Mesh,
) -> tuple[jax.Array, Pool]:
    """Writes k and v, [replicas, tokens, heads, size], to their slots, and attends to the pool."""
    block = BLOCK[sharding.platform(mesh)]

    def one_replica(*arrays: Any) -> tuple[jax.Array, Pool]:
        q, k, v, (keys, values), positions, slots, table = jax.tree.map(lambda x: x[0], arrays)
        keys, values = _write(keys, slots, k), _write(values, slots, v)
        kernel = trusted("paged", q, k, window)
        attend = kernel.attend if kernel else _attend
        mixed = attend(q, keys, values, positions, table, window, block)
        return mixed[None], (keys[None], values[None])

    specs = (sharding.HEADS,) * 3 + (sharding.CACHE,) + (sharding.BY_ROW,) * 3
    outputs = sharding.HEADS, sharding.CACHE
    return jax.shard_map(
        one_replica, mesh=mesh, in_specs=specs, out_specs=outputs, check_vma=False
    )(q, k, v, pool, positions, slots, table)


def _write(pool: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    # Indexing the leading axis alone lets XLA update in place, without transposing the pool.
    heads, length, size = pool.shape
    rows = slots[:, None] + length * jnp.arange(heads)
    return pool.reshape(-1, size).at[rows].set(new, mode="promise_in_bounds").reshape(pool.shape)


def _take(keys: jax.Array, values: jax.Array, rows: jax.Array) -> Pool:
    """These rows of [blocks, slots of a block, size]."""

    @jax.jit
    def gather(pool: Pool, rows: jax.Array) -> Pool:
        return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), pool)

    def kept_apart(pool: Pool, rows: jax.Array) -> Pool:
        flat = jax.tree.map(lambda x: x.reshape(len(x), -1), pool)  # a copy, in a TPU's layout
        # Fused with the reshape after it, the gather would copy one number at a time.
        taken = set_xla_metadata(gather(flat, rows), inlineable="false")
        return jax.tree.map(lambda x: x.reshape(-1, *keys.shape[1:]), taken)

    return jax.lax.platform_dependent((keys, values), rows.ravel(), cpu=kept_apart, default=gather)


def _attend(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    table: Table,
    window: int | None,
    block: int,
) -> jax.Array:
    (heads, length, size), tiles = keys.shape, len(table.block)
    tile, group = len(q) // tiles, q.shape[1] // heads
    queries = to_tiles(q, tile, heads)
    # The axes below are [tiles, kv_heads, queries, blocks, slots of a block].
    position = jnp.repeat(positions, group).reshape(tiles, 1, -1, 1, 1)
    place = jnp.repeat(jnp.arange(tile), group)[:, None, None]

    def add(n: jax.Array, softmax: RunningSoftmax) -> RunningSoftmax:
        def entries(column: jax.Array) -> jax.Array:
            taken = jax.lax.dynamic_slice_in_dim(column, n * BLOCKS_AT_ONCE, BLOCKS_AT_ONCE, 1)
            return taken[:, None, None, :, None]

        part = Table(*map(entries, table))
        index = part.block[:, :, 0, :, 0] + length // block * jnp.arange(heads)[:, None]
        blocks = _take(keys.reshape(-1, block, size), values.reshape(-1, block, size), index)
        k, v = (x.reshape(tiles, heads, -1, size) for x in blocks)
        key = part.start + jnp.arange(block)
        visible = (
            (part.first <= place) & (place < part.last) & (key < part.stop) & (key <= position)
        )
        if window:
            visible &= position - key < window
        return softmax.add(masked_scores(queries, k, visible.reshape(*visible.shape[:3], -1)), v)

    rounds = -(-(table.stop > 0).sum(1).max() // BLOCKS_AT_ONCE)
    softmax = jax.lax.fori_loop(0, rounds, add, RunningSoftmax.start(queries))
    return from_tiles(softmax.output().astype(q.dtype), tile)
