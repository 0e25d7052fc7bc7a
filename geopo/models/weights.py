"""Moves weights between Hugging Face's names and layout, and ours."""

import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from geopo.errors import GeopoError
from geopo.models.decoder import Params
from geopo.models.files import Tensors

MODULES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "score": "score",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}

ADAPTER_PARTS = {"lora_a": "lora_A", "lora_b": "lora_B"}

Index = slice | tuple[slice, ...]


def hub_name(path: Any, layer: int | None = None) -> tuple[str, bool]:
    """A weight's name in transformers or PEFT, and whether it is stored transposed there."""
    keys = [entry.key for entry in path]
    module = MODULES[keys[0]] if layer is None else f"model.layers.{layer}.{MODULES[keys[1]]}"
    if keys[-1] in ADAPTER_PARTS:
        return f"base_model.model.{module}.{ADAPTER_PARTS[keys[-1]]}.weight", True
    return f"{module}.{'bias' if keys[-1] == 'bias' else 'weight'}", keys[-1] in ("kernel", "head")


@dataclass(frozen=True)
class StoredArray:
    """One of our arrays in a model's files, from which only the slices asked for are read."""

    tensors: Tensors
    path: Any
    shape: tuple[int, ...]

    def __getitem__(self, index: Index) -> np.ndarray:
        index = whole_index(index, self.shape)
        if self.path[0].key != "layers":
            return self._read(None, self.shape, index)
        layers = range(self.shape[0])[index[0]]
        return np.stack([self._read(i, self.shape[1:], index[1:]) for i in layers])

    def _read(self, layer: int | None, shape: tuple[int, ...], index: Any) -> np.ndarray:
        name, transposed = hub_name(self.path, layer)
        if "embed_tokens.weight" in self.tensors:  # saved without a head, as embedding models are
            name = name.removeprefix("model.")
        order = -1 if transposed else 1
        if self.tensors.shape(name) != shape[::order]:
            raise GeopoError(
                f"The tensor {name} has shape {self.tensors.shape(name)}, "
                f"but the model's config calls for {shape[::order]}."
            )
        values = self.tensors.read(name, index[::order])
        return values.T if transposed else values


def whole_index(index: Index, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """A slice for every axis, each within its bounds."""
    given = index if isinstance(index, tuple) else (index,)
    slices = given + (slice(None),) * (len(shape) - len(given))
    return tuple(slice(*one.indices(size)) for one, size in zip(slices, shape, strict=True))


def stored_weights(tensors: Tensors, shapes: Params) -> Params:
    return jax.tree.map_with_path(lambda path, x: StoredArray(tensors, path, x.shape), shapes)


def random_weights(shapes: Params, seed: int, scale: float) -> Params:
    """With unit norms and zero biases."""
    generator = np.random.default_rng(seed)

    def draw(path: Any, target: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in ("scale", "bias"):
            return np.full(target.shape, path[-1].key == "scale", np.float32)
        return scale * generator.standard_normal(target.shape, np.float32)

    return jax.tree.map_with_path(draw, shapes)


def layer_views(stacks: Any, mesh: Mesh) -> list[Any]:
    """Each layer's part of stacks on a single CPU, in the stacks' own memory.

    While a view lives, XLA copies its stack in place of donating it. So drop them before an update.
    """
    arrays = jax.tree.map(np.asarray, stacks)
    count = len(jax.tree.leaves(arrays)[0])
    layers = [jax.tree.map(operator.itemgetter(i), arrays) for i in range(count)]
    return jax.device_put(layers, NamedSharding(mesh, PartitionSpec()), may_alias=True)


def placed(arrays: Params, shapes: Params) -> Params:
    """Fills a tree of sharded shapes. Each host takes only the slices that it holds."""

    def place(array: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            return array[index].astype(target.dtype, order="C")

        return jax.make_array_from_callback(target.shape, target.sharding, shard)

    return jax.tree.map(place, arrays, shapes)
