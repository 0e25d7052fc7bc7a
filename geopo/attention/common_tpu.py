"""What the two TPU kernels share.

Their grid is heads × steps, with one step for each piece of live work and none for the rest. The
steps are listed in scalar memory, from which Pallas fetches each step's blocks ahead of time.
Blocks that Pallas fetches may be 64 wide, which those of a kernel's own copies may not.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jax.pallas import tpu

from geopo.attention.softmax import HIDDEN, matmul

LANES = 128  # of a vector register


class Steps(NamedTuple):
    """The true cells of a matrix, row by row. The steps of one row add up to one output block."""

    row: Any
    column: Any

    @classmethod
    def of(cls, live: jax.Array, most: int) -> tuple[Steps, jax.Array]:
        """Also gives their number. Every row needs one, or its output would not be written."""
        cells = jnp.argsort(~live.ravel(), stable=True)[:most].astype(jnp.int32)
        return cls(*jnp.divmod(cells, live.shape[1])), live.sum(dtype=jnp.int32)

    def current(self) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """In a kernel: the step's row and column, and whether it opens and closes that row."""
        step, last = pl.program_id(1), pl.num_programs(1) - 1
        row = self.row[step]
        opens = (step == 0) | (self.row[jnp.maximum(step - 1, 0)] != row)
        closes = (step == last) | (self.row[jnp.minimum(step + 1, last)] != row)
        return row, self.column[step], opens, closes


class ScratchSoftmax(NamedTuple):
    """`RunningSoftmax` in vector memory. A row's peak and total are repeated in every lane."""

    peak: Any
    total: Any
    mixture: Any

    @classmethod
    def space(cls, rows: int, size: int) -> ScratchSoftmax:
        return cls(*(tpu.VMEM((rows, width), jnp.float32) for width in (LANES, LANES, size)))

    def start(self) -> None:
        for ref, value in zip(self, (HIDDEN, 0, 0), strict=True):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)

    def add(self, scores: jax.Array, v: jax.Array) -> None:
        earlier = self.peak[...]
        peak = jnp.maximum(earlier, scores.max(1)[:, None])
        weights, decay = jnp.exp(scores - widened(peak, scores)), jnp.exp(earlier - peak)
        self.peak[...], self.total[...] = peak, decay * self.total[...] + weights.sum(1)[:, None]
        self.mixture[...] = widened(decay, v) * self.mixture[...] + matmul("qk,kd->qd", weights, v)

    def output(self) -> jax.Array:
        return self.mixture[...] * widened(1 / jnp.maximum(self.total[...], 1), self.mixture)

    def log_total(self) -> jax.Array:
        """As a row, [1, rows]."""
        return (self.peak[...] + jnp.log(self.total[...])).T[:1]


def widened(repeated: jax.Array, like: Any) -> jax.Array:
    """Makes [rows, LANES], the same in every lane, as wide as another array."""
    width = like.shape[1]
    return jnp.tile(repeated, (1, pl.cdiv(width, LANES)))[:, :width]


def launch(
    kernel: Callable,
    grid: tuple[Any, ...],
    tables: Any,
    inputs: Sequence[tuple[jax.Array, pl.BlockSpec]],
    outputs: Sequence[tuple[Any, pl.BlockSpec]],
    scratch: Sequence[Any],
) -> Any:
    """The kernel gets the tables, a block of each input and output, and the scratch."""
    arrays, in_specs = zip(*inputs, strict=True)
    shapes = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in outputs]
    layout = tpu.PrefetchScalarGridSpec(1, grid, in_specs, [spec for _, spec in outputs], scratch)
    # A chip with two cores shares out the heads.
    order: Any = ("parallel",) + ("arbitrary",) * (len(grid) - 1)
    options = tpu.CompilerParams(dimension_semantics=order)
    return pl.pallas_call(kernel, shapes, grid_spec=layout, compiler_params=options)(
        tables, *arrays
    )
