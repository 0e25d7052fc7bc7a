"""One decoder for Llama, Mistral, Qwen2 and Qwen3."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from geopo import sharding
from geopo.attention.tree import tree_attention
from geopo.models.architecture import Architecture
from geopo.models.linear import linear, transposed_linear
from geopo.models.rope import Rotation, rotate

Params = dict[str, Any]
# Takes queries, keys and values; returns their mixture and whatever it keeps, such as a cache.
Attend = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]
# Matrices with the same input. A layer may hold them side by side, as one, under these names.
JOINED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


class Places(NamedTuple):
    """Of tokens in packed trees, in which token q sees token k where `k <= q < ends[k]`."""

    positions: jax.Array
    ends: jax.Array
    rotation: Rotation


class Dense(nn.Module):
    width: int
    has_bias: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.has_variable("params", "transposed"):
            product = partial(transposed_linear, x, self.get_variable("params", "transposed"))
        else:
            kernel = self.param("kernel", nn.initializers.zeros, (x.shape[-1], self.width))
            product = partial(linear, x, kernel)
        if self.has_variable("params", "lora_a"):
            a: jax.Array = self.get_variable("params", "lora_a")
            b: jax.Array = self.get_variable("params", "lora_b")
            # Added before rounding, since bfloat16 would lose an adapter's small first changes.
            y = product(jnp.float32) + linear(linear(x, a, x.dtype), b, jnp.float32)
            y = y.astype(x.dtype)
        else:
            y = product(x.dtype)
        if self.has_bias:
            y += self.param("bias", nn.initializers.zeros, (self.width,)).astype(x.dtype)
        return y


class Norm(nn.RMSNorm):
    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        # With rows and tokens as one axis, a CPU sums the scale's gradient twenty times as fast.
        return super().__call__(x.reshape(-1, *x.shape[2:])).reshape(x.shape)


class Layer(nn.Module):
    decoder: "Decoder"  # noqa: UP037  Flax evaluates it at once.

    @nn.compact
    def __call__(self, x: jax.Array, rotation: Rotation, attend: Attend) -> tuple[jax.Array, Any]:
        decoder, shape = self.decoder, self.decoder.architecture

        def dense(name: str, width: int, bias: bool, inputs: jax.Array) -> jax.Array:
            return checkpoint_name(Dense(width, bias, name=name)(inputs), "matmul")

        def siblings(name: str, widths: list[int], bias: bool, inputs: jax.Array) -> Any:
            if self.has_variable("params", name):
                joined = dense(name, sum(widths), bias, inputs)
                return jnp.split(joined, np.cumsum(widths[:-1]), axis=-1)
            return [dense(*one, bias, inputs) for one in zip(JOINED[name], widths, strict=True)]

        def heads(name: str, y: jax.Array) -> jax.Array:
            y = y.reshape(*y.shape[:-1], -1, shape.head_size)
            if name != "v":
                y = rotate(decoder.norm(f"{name}_norm")(y) if shape.qk_norm else y, rotation)
            if name != "q":
                y = jnp.repeat(y, decoder.kv_heads // shape.kv_heads, axis=-2)
            return decoder.constrain(y, sharding.HEADS)

        h = decoder.norm("attention_norm")(x)
        widths = [n * shape.head_size for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
        q, k, v = siblings("qkv", widths, shape.qkv_bias, h)
        mixed, kept = attend(heads("q", q), heads("k", k), heads("v", v))
        mixed = dense("o", shape.width, shape.output_bias, mixed.reshape(*x.shape[:-1], -1))
        # Or a GPU would add inside the product only when scoring, and ratios would not start at 1.
        x += jax.lax.optimization_barrier(mixed)
        x = decoder.constrain(x, sharding.RESIDUAL)

        h = decoder.norm("mlp_norm")(x)
        gate, up = siblings("gate_up", [shape.mlp_width] * 2, shape.mlp_bias, h)
        h = decoder.constrain(nn.silu(gate) * up, sharding.FEATURES)
        x += dense("down", shape.width, shape.mlp_bias, h)
        return decoder.constrain(x, sharding.RESIDUAL), kept


@dataclass(frozen=True)
class Decoder:
    """An architecture on a mesh. It holds no weights, so it can be a static argument of `jit`.

    Activations are [rows, tokens, ...]. Weights are {"embedding", "layers", "norm"}, with the
    layers stacked, and a "head" where it is not tied. A layer's matrix may come with an adapter.
    """

    architecture: Architecture
    mesh: Mesh
    dtype: Any = jnp.float32

    @classmethod
    def on_one_device(cls, architecture: Architecture) -> Decoder:
        return cls(architecture, sharding.replica_mesh(jax.local_devices()[:1], 1))

    @property
    def kv_heads(self) -> int:
        """Key-value heads, repeated until the tensor axis divides them."""
        return math.lcm(self.architecture.kv_heads, self.mesh.shape["tensor"])

    @property
    def heads_on_a_device(self) -> tuple[int, int, int]:
        """Its heads, its key-value heads, and their size."""
        shape, tensor = self.architecture, self.mesh.shape["tensor"]
        return shape.heads // tensor, self.kv_heads // tensor, shape.head_size

    def constrain(self, arrays: Any, spec: PartitionSpec) -> Any:
        return jax.lax.with_sharding_constraint(arrays, NamedSharding(self.mesh, spec))

    def norm(self, name: str | None = None) -> nn.Module:
        return Norm(self.architecture.norm_epsilon, self.dtype, name=name)

    def weight_shapes(self) -> Params:
        shape, rows = self.architecture, sharding.row_count(self.mesh)

        def make_layer() -> Any:
            x, rotation = jnp.zeros((rows, 1, shape.width)), shape.rope.at(jnp.zeros((rows, 1)))
            return Layer(self).init(jax.random.key(0), x, rotation, lambda q, k, v: (q, None))

        def array(*sizes: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(sizes, jnp.float32)

        layer = jax.eval_shape(make_layer)["params"]
        return {
            "embedding": array(shape.vocabulary, shape.width),
            "layers": jax.tree.map(lambda one: array(shape.layers, *one.shape), layer),
            "norm": {"scale": array(shape.width)},
            **({} if shape.tied else {"head": array(shape.width, shape.vocabulary)}),
        }

    def embed(self, embedding: jax.Array, tokens: jax.Array) -> jax.Array:
        # In two steps, or the backward pass would gather rows across the data axis.
        looked_up = self.constrain(embedding[tokens].astype(self.dtype), sharding.LOOKED_UP)
        return self.constrain(looked_up, sharding.RESIDUAL)

    def layer(self, weights: Params, x: jax.Array, rotation: Rotation, attend: Attend) -> Any:
        return Layer(self).apply({"params": weights}, x, rotation, attend)

    def final_norm(self, weights: Params, x: jax.Array) -> Any:
        return self.norm().apply({"params": weights}, x)

    def head(self, params: Params) -> jax.Array:
        """The [width, vocabulary] matrix that makes logits."""
        return (params["head"] if "head" in params else params["embedding"].T).astype(self.dtype)

    def logits(self, head: jax.Array, hidden: jax.Array) -> jax.Array:
        if self.architecture.tied and sharding.is_one_cpu(self.mesh):
            logits = transposed_linear(hidden, head.T, jnp.float32)
        else:
            logits = linear(hidden, head, jnp.float32)
        # A CPU would fuse the product with the softmax after it, and take twice as long.
        return jax.lax.optimization_barrier(logits)

    def places(self, positions: jax.Array, ends: jax.Array) -> Places:
        return Places(positions, ends, self.architecture.rope.at(positions))

    def packed_layer(self, weights: Params, x: jax.Array, places: Places) -> jax.Array:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, None]:
            window = self.architecture.window
            return tree_attention(q, k, v, places.positions, places.ends, window, self.mesh), None

        return self.layer(weights, x, places.rotation, attend)[0]

    def hidden_states(
        self, params: Params, tokens: jax.Array, positions: jax.Array, ends: jax.Array
    ) -> jax.Array:
        places = self.places(positions, ends)

        def layer(x: jax.Array, weights: Params) -> tuple[jax.Array, None]:
            return self.packed_layer(weights, x, places), None

        x, _ = jax.lax.scan(layer, self.embed(params["embedding"], tokens), params["layers"])
        return self.final_norm(params["norm"], x)


def outside_layers(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != "layers"}


def compute_dtype(name: str) -> Any:
    if name != "auto":
        return getattr(jnp, name)
    device = jax.local_devices()[0]
    if device.platform == "gpu":
        return jnp.bfloat16 if float(device.compute_capability) >= 8 else jnp.float32
    return jnp.bfloat16 if device.platform == "tpu" else jnp.float32
