"""`tree_attention` as three fused GPU kernels: the output, d_q, and d_k with d_v.

A program takes one tile of one head, and walks the list of tiles that it meets. Nothing is added
atomically, so gradients are the same on every run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jax.ad_checkpoint import checkpoint_name

from geopo.attention import common_gpu as gpu
from geopo.attention.common_gpu import TILE
from geopo.attention.kernels import live_tiles
from geopo.attention.softmax import RunningSoftmax


def serves(tokens: int) -> bool:
    return tokens % TILE == 0


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array,
    ends: jax.Array,
    window: int | None,
) -> jax.Array:
    """q, k and v are [tokens, heads, size], in whole tiles."""
    return _forward(q, k, v, positions, ends, window)[0]


def _forward(q: Any, k: Any, v: Any, positions: Any, ends: Any, window: int | None) -> Any:
    inputs, live = (q, k, v, positions, ends), live_tiles(positions, ends, TILE, window)
    outputs = _like(q), jax.ShapeDtypeStruct((q.shape[1], len(q)), jnp.float32)
    results = _launch(tree_output_kernel, window, live, inputs, outputs)
    out, log_total = checkpoint_name(results, "attention")
    return out, (inputs, out, log_total)


def _backward(window: int | None, saved: Any, d_out: jax.Array) -> Any:
    inputs, out, log_total = saved
    q, k, _, positions, ends = inputs
    live = live_tiles(positions, ends, TILE, window)
    expected = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1).T
    inputs = *inputs, d_out, log_total, expected
    [d_q] = _launch(tree_query_gradient_kernel, window, live, inputs, [_like(q)])
    # One part for each query head, or the programs of a long-shared prompt would finish last.
    parts = _launch(tree_key_gradient_kernel, window, live.T, inputs, [_like(q)] * 2)
    d_k, d_v = (part.reshape(*k.shape[:2], -1, k.shape[2]).sum(2) for part in parts)
    return d_q, d_k, d_v, None, None


attend.defvjp(_forward, _backward)


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@dataclass
class _Program:
    """What a program sees: its tile, the tiles that it meets, and its own head of q, k and v."""

    window: int | None
    tile: jax.Array
    met: Any
    count: jax.Array
    q: Any
    k: Any
    v: Any
    positions: Any
    ends: Any

    def walk(self, body: Callable, arrays: Any, carry: Any) -> Any:
        """Loops `body(the other tile's number, *its part of the arrays, carry)`."""

        def step(n: jax.Array, *rest: Any) -> Any:
            return body(self.met[n], *rest)

        ahead = 2 if gpu.is_hopper() else 1  # some others have only 99 KiB of shared memory
        return gpu.walk(step, arrays, lambda n: self.met[n], self.count, carry, ahead)

    def visible(self, i: jax.Array, j: jax.Array, key_axis: int = 1) -> jax.Array:
        """The mask of query tile i and key tile j."""
        query, key = i * TILE + gpu.indices(1 - key_axis), j * TILE + gpu.indices(key_axis)
        visible = (key <= query) & (query < gpu.spread(self.ends, j, key_axis))
        if self.window:
            later = gpu.spread(self.positions, i, 1 - key_axis)
            visible &= later - gpu.spread(self.positions, j, key_axis) < self.window
        return visible


def _launch(kernel: Callable, window: int | None, live: Any, inputs: Any, outputs: Any) -> Any:
    """A program for each head and each row of `live`, whose true columns it meets.

    Of [tokens, heads, size] and [heads, tokens] arrays, the kernel gets its own head's part.
    """
    (_, heads, size), kv_heads = inputs[0].shape, inputs[1].shape[1]

    @wraps(kernel)
    def program(place: Any, order: Any, met: Any, counts: Any, *refs: Any) -> None:
        tile, head = order[place[0]], place[1]

        def own(ref: Any, array: Any) -> Any:
            if array.ndim < 3:
                return ref if array.ndim == 1 else ref.at[head]
            index = head if array.shape[1] == heads else jax.lax.div(head, heads // kv_heads)
            return ref.at[:, pl.ds(index * size, size)]

        parts = [own(*pair) for pair in zip(refs, [*inputs, *outputs], strict=True)]
        kernel(_Program(window, tile, met.at[tile], counts[tile], *parts[:5]), *parts[5:])

    # Before Hopper, a copy to shared memory cannot skip a middle axis.
    def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if len(shape) < 3 else (shape[0], shape[1] * size)

    counts = live.sum(1)
    results = gpu.launch(
        program,
        (len(live), heads),
        [jax.ShapeDtypeStruct(flat(x.shape), x.dtype) for x in outputs],
        jnp.argsort(-counts),  # the longest walks go first
        jnp.argsort(~live, axis=1),
        counts,
        *(x.reshape(flat(x.shape)) for x in inputs),
    )
    return [result.reshape(x.shape) for result, x in zip(results, outputs, strict=True)]


def tree_output_kernel(own: _Program, out: Any, log_total: Any) -> None:
    @gpu.holding([own.q], own.tile)
    def _(q: Any) -> None:
        def add(j: jax.Array, k: Any, v: Any, softmax: RunningSoftmax) -> RunningSoftmax:
            return softmax.add(gpu.scores_where(own.visible(own.tile, j), q, k), v, gpu.product)

        softmax = own.walk(add, (own.k, own.v), gpu.empty_softmax(q.shape[1]))
        gpu.store(out, own.tile, softmax.output())
        gpu.store(log_total, own.tile, softmax.log_total())


def tree_query_gradient_kernel(
    own: _Program, d_out: Any, log_total: Any, expected: Any, d_q: Any
) -> None:
    @gpu.holding([own.q, d_out], own.tile)
    def _(q: Any, d_mixture: Any) -> None:
        shift, mean = (gpu.spread(x, own.tile, 0) for x in (log_total, expected))

        def add(j: jax.Array, k: Any, v: Any, total: jax.Array) -> jax.Array:
            weights = jnp.exp(gpu.scores_where(own.visible(own.tile, j), q, k) - shift)
            return gpu.product(weights * (gpu.dots(d_mixture, v) - mean), k, total)

        total = own.walk(add, (own.k, own.v), gpu.zeros(q.shape))
        gpu.store(d_q, own.tile, total * q.shape[1] ** -0.5)


def tree_key_gradient_kernel(
    own: _Program, d_out: Any, log_total: Any, expected: Any, d_k: Any, d_v: Any
) -> None:
    @gpu.holding([own.k, own.v], own.tile)
    def _(k: Any, v: Any) -> None:
        def add(i: jax.Array, q: Any, d_mixture: Any, totals: Any) -> Any:
            # Keys run down the rows here, which spares transposing the weights in registers.
            shift, mean = (gpu.spread(x, i, 1) for x in (log_total, expected))
            weights = jnp.exp(gpu.scores_where(own.visible(i, own.tile, key_axis=0), k, q) - shift)
            d_scores = weights * (gpu.dots(v, d_mixture) - mean)
            return gpu.product(d_scores, q, totals[0]), gpu.product(weights, d_mixture, totals[1])

        totals = own.walk(add, (own.q, d_out), (gpu.zeros(k.shape),) * 2)
        gpu.store(d_k, own.tile, totals[0] * k.shape[1] ** -0.5)
        gpu.store(d_v, own.tile, totals[1])
