"""Low-rank adapters: a matrix W of a frozen base acts as W + (alpha / rank) A B.

Adapters are a tree {"layers": {target: {"lora_a": A, "lora_b": B}}}, stacked like the base's
layers, with A as [layers, inputs, rank] and B as [layers, rank, outputs].
"""

import zlib
from dataclasses import dataclass
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from geopo import sharding
from geopo.models.decoder import Decoder, Params
from geopo.models.weights import Index, placed, whole_index
from geopo.settings import LoraSettings


@flax.struct.dataclass
class Base:
    """Frozen weights, and the settings of the adapters that go on them."""

    weights: Params
    settings: LoraSettings = flax.struct.field(pytree_node=False)

    def adapted(self, adapters: Params) -> Params:
        """What the decoder takes. It shares the base's arrays, and has the scale folded into B."""
        layers, scale = dict(self.weights["layers"]), self.settings.alpha / self.settings.rank
        for name, pair in adapters["layers"].items():
            layers[name] = layers[name] | pair | {"lora_b": scale * pair["lora_b"]}
        return self.weights | adapters | {"layers": layers}


def adapter_shapes(decoder: Decoder, settings: LoraSettings) -> Params:
    layers, pairs = decoder.weight_shapes()["layers"], {}
    for name in settings.targets:
        count, inputs, outputs = layers[name]["kernel"].shape
        pairs[name] = {
            "lora_a": jax.ShapeDtypeStruct((count, inputs, settings.rank), jnp.float32),
            "lora_b": jax.ShapeDtypeStruct((count, settings.rank, outputs), jnp.float32),
        }
    return sharding.sharded_shapes({"layers": pairs}, decoder.mesh)


def new_adapters(decoder: Decoder, settings: LoraSettings, seed: int) -> Params:
    """As in PEFT, A is uniform within ±1/√inputs and B is 0. They are the same on any mesh."""

    def draw(path: Any, target: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key == "lora_b":
            return np.zeros(target.shape, np.float32)
        generator = np.random.default_rng([seed, zlib.crc32(path[1].key.encode())])
        return generator.uniform(-1, 1, target.shape) * target.shape[1] ** -0.5

    shapes = adapter_shapes(decoder, settings)
    return placed(jax.tree.map_with_path(draw, shapes), shapes)


def merged(params: Params) -> Params:
    """Adapted weights as plain ones, whose matrices are worked out a slice at a time."""
    layers = {name: dict(module) for name, module in params["layers"].items()}
    for module in layers.values():
        if "lora_a" in module:
            module["kernel"] = _Merged(module["kernel"], module.pop("lora_a"), module.pop("lora_b"))
    return params | {"layers": layers}


@dataclass(frozen=True)
class _Merged:
    kernel: Any
    a: np.ndarray
    b: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kernel.shape

    def __getitem__(self, index: Index) -> np.ndarray:
        layers, inputs, outputs = whole_index(index, self.shape)
        values = self.a[layers, inputs] @ self.b[layers, :, outputs]
        values += self.kernel[index]
        return values
