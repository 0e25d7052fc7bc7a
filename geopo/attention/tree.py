"""Attention over trees packed depth-first: query q sees key k where `k <= q < ends[k]`.

Only the tiles in which some query sees some key are computed, forwards and backwards.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from geopo import sharding
from geopo.attention.kernels import live_tiles, trusted
from geopo.attention.softmax import RunningSoftmax, from_tiles, masked_scores, matmul, to_tiles

TILE = {"cpu": 64, "gpu": 512, "tpu": 512}


def tree_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array,
    ends: jax.Array,
    window: int | None,
    mesh: Mesh,
) -> jax.Array:
    """q, k and v are [rows, tokens, heads, size], with one row for each tensor-parallel set."""
    tile = math.gcd(TILE[sharding.platform(mesh)], q.shape[1])

    def one_row(*arrays: jax.Array) -> jax.Array:
        q, k, v, positions, ends = (array[0] for array in arrays)
        if (kernels := trusted("tree", q, k, window)) and kernels.serves(len(q)):
            return kernels.attend(q, k, v, positions, ends, window)[None]
        tiled = (to_tiles(x, tile, k.shape[1]) for x in (q, k, v))
        live = live_tiles(positions, ends, tile, window)
        tree = Tree(positions.reshape(-1, tile), ends.reshape(-1, tile), live)
        return from_tiles(_attend(*tiled, tree, window), tile)[None]

    specs = (sharding.HEADS,) * 3 + (sharding.BY_ROW,) * 2
    return jax.shard_map(
        one_row, mesh=mesh, in_specs=specs, out_specs=sharding.HEADS, check_vma=False
    )(q, k, v, positions, ends)


class Tree(NamedTuple):
    positions: jax.Array  # [tiles, tile]
    ends: jax.Array
    live: jax.Array  # [query tiles, key tiles]

    def seen_by(self, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The key tiles that query tile i sees, first in a list, and their number."""
        return jnp.nonzero(self.live[i], size=len(self.live))[0], self.live[i].sum()

    def visible(self, i: jax.Array, j: jax.Array, window: int | None, rows: int) -> jax.Array:
        """The mask of query tile i, whose tokens take `rows` rows in all, and key tile j."""
        tile = self.ends.shape[1]
        query, key = i * tile + jnp.arange(tile)[:, None], j * tile + jnp.arange(tile)
        visible = (key <= query) & (query < self.ends[j])
        if window:
            visible &= self.positions[i][:, None] - self.positions[j] < window
        return jnp.repeat(visible, rows // tile, axis=0)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, tree: Tree, window: int | None) -> jax.Array:
    return _forward(q, k, v, tree, window)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, tree: Tree, window: int | None) -> Any:
    def query_tile(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries, (live, count) = q[i], tree.seen_by(i)

        def add(n: jax.Array, softmax: RunningSoftmax) -> RunningSoftmax:
            j = live[n]
            visible = tree.visible(i, j, window, q.shape[2])
            return softmax.add(masked_scores(queries, k[j], visible), v[j])

        softmax = jax.lax.fori_loop(0, count, add, RunningSoftmax.start(queries))
        return softmax.output().astype(q.dtype), softmax.log_total()

    out, log_total = checkpoint_name(jax.lax.map(query_tile, jnp.arange(len(q))), "attention")
    return out, (q, k, v, tree, out, log_total)


def _backward(window: int | None, saved: Any, d_out: jax.Array) -> Any:
    q, k, v, tree, out, log_total = saved
    expected = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)

    def query_tile(d_kv: Any, i: jax.Array) -> Any:
        queries, d_mixture, (live, count) = q[i], d_out[i], tree.seen_by(i)

        def add(n: jax.Array, sums: Any) -> Any:
            j, (d_q, d_k, d_v) = live[n], sums
            scores = masked_scores(queries, k[j], tree.visible(i, j, window, q.shape[2]))
            weights = jnp.exp(scores - log_total[i][..., None])
            d_weights = matmul("hqd,hkd->hqk", d_mixture, v[j])
            d_scores = weights * (d_weights - expected[i][..., None]) * q.shape[-1] ** -0.5
            return (
                d_q + matmul("hqk,hkd->hqd", d_scores, k[j]),
                _add_at(d_k, j, matmul("hqk,hqd->hkd", d_scores, queries)),
                _add_at(d_v, j, matmul("hqk,hqd->hkd", weights, d_mixture)),
            )

        d_q, *d_kv = jax.lax.fori_loop(0, count, add, (jnp.zeros(queries.shape), *d_kv))
        return d_kv, d_q.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    (d_k, d_v), d_q = jax.lax.scan(query_tile, [zeros, zeros], jnp.arange(len(q)))
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype), None


def _add_at(sums: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    # A slice update, since `.at[].add` is a scatter, which is slower on every back end.
    return jax.lax.dynamic_update_index_in_dim(sums, sums[index] + value, index, 0)


_attend.defvjp(_forward, _backward)
