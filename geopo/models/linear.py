"""The decoder's matrix products."""

from functools import partial
from typing import Any

import jax

from geopo.attention.softmax import matmul

FEW_TOKENS = 64


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def linear(x: jax.Array, kernel: jax.Array, dtype: Any) -> jax.Array:
    """`x @ kernel`, multiplied in the type of x and returned in `dtype`.

    Autodiff would transpose the widest activation to get the kernel's gradient, which on a CPU
    takes longer than the product, and would round that gradient to the type of x.
    """
    return _product("ti,io->to", x, kernel, x.dtype, dtype).reshape(*x.shape[:-1], -1)


def _forward(x: jax.Array, kernel: jax.Array, dtype: Any) -> Any:
    return linear.fun(x, kernel, dtype), (x, kernel)


def _backward(dtype: Any, saved: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    d_x = _product("to,io->ti", d_y, kernel, x.dtype, x.dtype).reshape(x.shape)
    return d_x, _product("ti,to->io", x, d_y, x.dtype, kernel.dtype)


linear.defvjp(_forward, _backward)


def transposed_linear(x: jax.Array, transposed: jax.Array, dtype: Any) -> jax.Array:
    """`x @ transposed.T`, for decoding on a CPU.

    A CPU repacks a product's right operand at every call, which for few tokens takes as long as
    the product. So then the tokens go on the right, and a barrier keeps them there.
    """
    tokens = x.reshape(-1, x.shape[-1])
    if len(tokens) > FEW_TOKENS:
        return linear(x, transposed.T, dtype)
    y = matmul("oi,ti->ot", transposed, tokens, dtype)
    return jax.lax.optimization_barrier(y).T.reshape(*x.shape[:-1], -1)


def _product(equation: str, a: jax.Array, b: jax.Array, inputs: Any, output: Any) -> jax.Array:
    a, b = (x.reshape(-1, x.shape[-1]).astype(inputs) for x in (a, b))
    return matmul(equation, a, b, output)
