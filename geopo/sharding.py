"""How every array is laid out on the device mesh."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from geopo import hosts

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")

# The last axes of each weight. Stacked layers add an unsharded one in front.
WEIGHTS = {
    "embedding": ("tensor", "fsdp"),
    "head": ("fsdp", "tensor"),
    **dict.fromkeys(("q", "k", "v", "gate", "up"), ("fsdp", "tensor")),
    **dict.fromkeys(("o", "down"), ("tensor", "fsdp")),
    **dict.fromkeys(("scale", "bias", "value", "score"), ("fsdp",)),
    "lora_a": ("fsdp", None),  # a rank is too small to split
    "lora_b": (None, "fsdp"),
}
RESIDUAL = P(ROWS, None, None)  # [rows, tokens, width]
LOOKED_UP = P("data", None, "fsdp")  # the same, as it comes out of the embedding
FEATURES = P(ROWS, None, "tensor")  # [rows, tokens, MLP width]
LOGITS = P(ROWS, "tensor")  # [rows × tokens, vocabulary]
HEADS = P(ROWS, None, "tensor", None)  # [rows, tokens, heads, head size]
CACHE = P(ROWS, "tensor", None, None)  # [replicas, heads, slots, head size]
BY_ROW = P(ROWS)


def replica_mesh(devices: Any, tensor: int) -> Mesh:
    """The decode layout. Without FSDP, no token has to gather any weights."""
    return Mesh(np.reshape(devices, (-1, 1, tensor)), AXES)


def row_count(mesh: Mesh) -> int:
    """How many rows a batch has: one for each tensor-parallel set of devices."""
    return mesh.size // mesh.shape["tensor"]


def platform(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def is_one_cpu(mesh: Mesh) -> bool:
    return platform(mesh) == "cpu" and mesh.size == 1


def weight_shardings(tree: Any, mesh: Mesh) -> Any:
    """The sharding of each array in a tree of weights, gradients or optimizer moments."""

    def sharding(path: Any, array: Any) -> NamedSharding:
        names = [getattr(entry, "key", None) for entry in reversed(path)]
        axes = next((WEIGHTS[name] for name in names if name in WEIGHTS), ())
        padded = (None,) * (array.ndim - len(axes)) + axes
        fitting = (
            axis if axis and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(padded, array.shape, strict=True)
        )
        return NamedSharding(mesh, P(*fitting))

    return jax.tree.map_with_path(sharding, tree)


def sharded_shapes(tree: Any, mesh: Mesh, dtype: Any = None) -> Any:
    return jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(x.shape, dtype or x.dtype, sharding=layout),
        tree,
        weight_shardings(tree, mesh),
    )


def constrain_weights(tree: Any, mesh: Mesh) -> Any:
    return jax.lax.with_sharding_constraint(tree, weight_shardings(tree, mesh))


def put_rows(tree: Any, mesh: Mesh) -> Any:
    """Places host arrays of [rows, ...], of which each host sends only its own rows."""
    sharding = NamedSharding(mesh, BY_ROW)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), tree
    )


def free_bytes(mesh: Mesh) -> int:
    """Memory that a device has left. A CPU reports none, and gets a fixed allowance."""
    stats = mesh.local_devices[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return 5 * 2**30 // len(mesh.local_devices)


def least_free_bytes(mesh: Mesh) -> int:
    """The same on every host, so that it may decide which program they all compile."""
    return min(hosts.gather(lambda: free_bytes(mesh)))
