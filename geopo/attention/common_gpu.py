"""What the GPU kernels share. They are in Pallas for Mosaic GPU, and serve Ampere and later."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import pallas as pl
from jax.pallas import mosaic_gpu as plgpu

from geopo.attention.softmax import HIDDEN, RunningSoftmax

TILE = 64  # the rows of one matrix instruction
# How a tile lies in registers, and how a vector with a value for each of its rows or columns does.
MATRIX = plgpu.Layout.WGMMA
VECTOR = MATRIX.reduce(1), MATRIX.reduce(0)
SWIZZLE = 128  # bytes, by which shared memory staggers rows to spread them over its banks


def launch(kernel: Callable, grid: tuple[int, ...], outputs: Any, *inputs: Any) -> Any:
    """Calls `kernel(place in the grid, *inputs, *outputs)`, with whole arrays, at every place."""
    names = tuple(f"grid_{axis}" for axis in range(len(grid)))

    def body(*refs: Any) -> None:
        kernel(tuple(map(jax.lax.axis_index, names)), *refs)

    options = plgpu.CompilerParams(
        approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
    )
    return plgpu.kernel(
        body,
        out_type=outputs,
        grid=grid,
        grid_names=names,
        compiler_params=options,
        kernel_name=getattr(kernel, "func", kernel).__name__,
    )(*inputs)


def walk(
    body: Callable, arrays: Sequence[Any], which: Callable, steps: Any, carry: Any, ahead: int
) -> Any:
    """Loops `body(n, *tiles, carry)` over tile `which(n)` of each [tokens, size] array.

    The tiles are in shared memory, to which up to `ahead` steps' tiles are on their way.
    """
    spec = plgpu.BlockSpec(
        (TILE, arrays[0].shape[1]),
        lambda n: (which(n), 0),
        transforms=_swizzled(arrays[0].dtype),
        oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
    )
    return plgpu.emit_pipeline(
        lambda index, *rest: body(*index, *rest),
        grid=(steps,),
        in_specs=[spec] * len(arrays),
        max_concurrent_steps=ahead,
        init_carry=carry,
    )(*arrays)


def holding(arrays: Sequence[Any], tile: jax.Array) -> Callable:
    """Runs the decorated function on one tile of each array, in shared memory."""
    return lambda body: walk(lambda _, *tiles: body(*tiles), arrays, lambda _: tile, 1, None, 1)


def product(a: Any, b: Any, total: jax.Array | None = None) -> jax.Array:
    """`total + a @ b` in float32. `b` is in shared memory, and `a` there or in registers."""
    shape = a.shape[0], b.shape[1]
    if not is_hopper():
        left, right = plgpu.Layout.MMA_LHS(b.dtype), plgpu.Layout.MMA_RHS(b.dtype)
        a = _laid_out(a, b.dtype, left) if isinstance(a, jax.Array) else plgpu.load(a, layout=left)
        return plgpu.mma(zeros(shape) if total is None else total, a, plgpu.load(b, layout=right))
    a = a.astype(b.dtype) if isinstance(a, jax.Array) else a

    def add(accumulator: Any) -> jax.Array:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    if total is None:
        return pl.run_scoped(add, plgpu.ACC(shape, jnp.float32))
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a, b))(plgpu.ACC.init(total))


def is_hopper() -> bool:
    """Only it has the faster, asynchronous matrix instruction."""
    return getattr(jax.local_devices()[0], "compute_capability", "9.0") == "9.0"


def dots(a: Any, b: Any) -> jax.Array:
    """Of every row of `a` with every row of `b`."""
    return product(a, b.transpose((1, 0)))


def scores_where(visible: jax.Array, a: Any, b: Any) -> jax.Array:
    return jnp.where(visible, dots(a, b) * a.shape[1] ** -0.5, HIDDEN)


def zeros(shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX if shape[1:] else VECTOR[0])


def empty_softmax(size: int) -> RunningSoftmax:
    return RunningSoftmax(zeros((TILE,)) + HIDDEN, zeros((TILE,)), zeros((TILE, size)))


def span(tile: jax.Array) -> Any:
    return pl.ds(tile * TILE, TILE)


def indices(axis: int) -> jax.Array:
    """Each cell's row (axis 0) or column (1) in a square tile."""
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=MATRIX)


def spread(vector: Any, tile: jax.Array, axis: int) -> jax.Array:
    """A tile of a vector in device memory as a square tile, in which it runs along `axis`."""
    values = plgpu.load(vector.at[span(tile)], layout=VECTOR[axis], optimized=False)
    return jax.lax.broadcast_in_dim(values, (TILE, TILE), [axis])


def store(array: Any, tile: jax.Array, values: jax.Array) -> None:
    if array.dtype != jnp.float32:  # or each write would fill only half of a memory sector
        by_rows = plgpu.Layout.SMEM_GMEM_COPY(values.shape, array.dtype, SWIZZLE)
        values = _laid_out(values, array.dtype, by_rows)
    array[span(tile)] = values


def _laid_out(values: jax.Array, dtype: Any, layout: Any) -> jax.Array:
    def through(buffer: Any) -> jax.Array:
        buffer[...] = values.astype(dtype)
        return plgpu.load(buffer, layout=layout)

    return pl.run_scoped(through, plgpu.SMEM(values.shape, dtype, transforms=_swizzled(dtype)))


def _swizzled(dtype: Any) -> tuple[Any, Any]:
    tiling = plgpu.TilingTransform((8, SWIZZLE // dtype.itemsize))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(SWIZZLE)  # type: ignore[abstract]
