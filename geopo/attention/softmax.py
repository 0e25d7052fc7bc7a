"""Softmax attention taken a tile of keys at a time, so that no full score matrix exists."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# Finite, so that a tile in which a query sees nothing makes no NaN. Its first real key wipes it.
HIDDEN = -1e30


def matmul(equation: str, a: jax.Array, b: jax.Array, output: Any = jnp.float32) -> jax.Array:
    """Multiplies in the type of `b`."""
    # Accelerators would otherwise round float32 operands to 8 or 11 bits.
    # A CPU never does, and when told so takes ten times as long over a single row.
    precision = "highest" if b.dtype == jnp.float32 and jax.default_backend() != "cpu" else None
    return jnp.einsum(
        equation, a.astype(b.dtype), b, precision=precision, preferred_element_type=output
    )


def masked_scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    scores = matmul("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5
    return jnp.where(visible, scores, HIDDEN)


def by_row(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    """A value for each row, across the row. A GPU kernel cannot broadcast an axis of size 1."""
    return jax.lax.broadcast_in_dim(vector, matrix.shape, range(vector.ndim))


def _mix(weights: jax.Array, v: jax.Array, total: jax.Array) -> jax.Array:
    return total + matmul("...qk,...kd->...qd", weights, v)


class RunningSoftmax(NamedTuple):
    peak: jax.Array
    total: jax.Array
    mixture: jax.Array

    @classmethod
    def start(cls, q: jax.Array) -> RunningSoftmax:
        zeros = jnp.zeros(q.shape[:-1], jnp.float32)
        return cls(zeros + HIDDEN, zeros, jnp.zeros(q.shape, jnp.float32))

    def add(self, scores: jax.Array, v: jax.Array, mix: Callable = _mix) -> RunningSoftmax:
        peak = jnp.maximum(self.peak, scores.max(-1))
        weights, decay = jnp.exp(scores - by_row(peak, scores)), jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(-1)
        mixture = mix(weights, v, by_row(decay, self.mixture) * self.mixture)
        return RunningSoftmax(peak, total, mixture)

    def output(self) -> jax.Array:
        return self.mixture / by_row(jnp.maximum(self.total, 1), self.mixture)

    def log_total(self) -> jax.Array:
        return self.peak + jnp.log(self.total)


def to_tiles(x: jax.Array, tile: int, kv_heads: int) -> jax.Array:
    """[tokens, heads, size] to [tiles, kv_heads, tile × heads of one kv head, size]."""
    tiles, size = x.shape[0] // tile, x.shape[-1]
    x = x.reshape(tiles, tile, kv_heads, -1, size).swapaxes(1, 2)
    return x.reshape(tiles, kv_heads, -1, size)


def from_tiles(x: jax.Array, tile: int) -> jax.Array:
    tiles, kv_heads, _, size = x.shape
    x = x.reshape(tiles, kv_heads, tile, -1, size).swapaxes(1, 2)
    return x.reshape(tiles * tile, -1, size)
