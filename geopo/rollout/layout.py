"""Turns the trainer's weights into the copy that one host decodes with."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import block_diag
from jax.sharding import Mesh

from geopo import sharding
from geopo.models.decoder import JOINED, Decoder, Params
from geopo.models.weights import layer_views

# In bytes. A CPU decodes with larger layers where they lie, which is slower but takes no memory.
LARGEST_CPU_COPY = 2 * 2**30


def decode_weights(params: Params, trained_on: Mesh, decoder: Decoder) -> Params:
    """Casts, unstacks and reshards. Every host takes part, and then decodes on its own.

    Adapters stay beside their matrices: merged into bfloat16, small ones would be rounded away.
    """
    tree: Params = {
        name: params[name] for name in ("embedding", "layers", "norm", "head") if name in params
    }
    if sharding.is_one_cpu(trained_on):
        tree = optax.tree.cast(tree, decoder.dtype)
        layers = layer_views(tree["layers"], decoder.mesh)
        if sum(x.nbytes for x in jax.tree.leaves(layers)) <= LARGEST_CPU_COPY:
            layers = [_transposed(layer) for layer in layers]
        return tree | {"layers": layers}
    weights = converter(tree, trained_on, decoder)(decoder, tree)

    def on_this_host(array: jax.Array, layout: Any) -> jax.Array:
        shards = [shard.data for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, layout, shards)

    return jax.tree.map(on_this_host, weights, sharding.weight_shardings(weights, decoder.mesh))


def converter(params: Params, trained_on: Mesh, decoder: Decoder) -> Any:
    """The program that makes the copy on all hosts, from the decoder and these weights."""
    all_hosts = sharding.replica_mesh(trained_on.devices, decoder.mesh.shape["tensor"])
    shapes = jax.jit(_convert, static_argnums=0).eval_shape(decoder, params)
    layout = sharding.weight_shardings(shapes, all_hosts)
    return jax.jit(_convert, static_argnums=0, out_shardings=layout)


def _convert(decoder: Decoder, params: Params) -> Params:
    params = optax.tree.cast(params, decoder.dtype)
    layers = [
        jax.tree.map(lambda stack, i=i: stack[i], params["layers"])
        for i in range(decoder.architecture.layers)
    ]
    if joins(decoder):
        layers = [joined(layer) for layer in layers]
    return params | {"layers": layers}


@jax.jit
def _transposed(layer: Params) -> Params:
    """With the matrices that `transposed_linear` takes."""
    for part in layer.values():
        if "kernel" in part:
            part["transposed"] = part.pop("kernel").T
    return layer


def joins(decoder: Decoder) -> bool:
    """Matrices that are split over devices stay apart, or the shards would cut across them."""
    return decoder.mesh.shape["tensor"] == 1


def joined(layer: Params) -> Params:
    """With few rows, a narrow product takes about as long as a wide one."""
    layer = dict(layer)
    for name, members in JOINED.items():
        parts = [layer.pop(member) for member in members]
        if any("lora_a" in part for part in parts):
            parts = [_no_adapter(part["kernel"]) | part for part in parts]
        layer[name] = {
            key: (block_diag if key == "lora_b" else _beside)(*(part[key] for part in parts))
            for key in parts[0]
        }
    return layer


def _no_adapter(kernel: jax.Array) -> Params:
    return {"lora_a": kernel[:, :0], "lora_b": kernel[:0]}


def _beside(*arrays: jax.Array) -> jax.Array:
    return jnp.concatenate(arrays, axis=-1)
