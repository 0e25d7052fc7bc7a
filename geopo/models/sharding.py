"""The device mesh, and how every array is laid out on it."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from geopo import hosts
from geopo.errors import GeopoError
from geopo.models.architecture import Architecture
from geopo.settings import MeshSettings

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

# The share of a device that the decode copy may take before it is split over more of them.
DECODE_SHARE = 0.25

Shape = tuple[int, int, int]  # the sizes of AXES


def make_mesh(settings: MeshSettings, architecture: Architecture, devices: Any = None) -> Mesh:
    """The tensor axis stays inside a host, and the data axis crosses the slowest links."""
    devices = sorted(devices or jax.devices(), key=lambda d: (_slice(d), d.process_index, d.id))
    shape = mesh_shape(settings, architecture, devices)
    if devices[0].platform == "tpu":
        together = math.lcm(settings.tensor, settings.decode_tensor or 1)
        slices = (list(members) for _, members in itertools.groupby(devices, _slice))
        devices = [d for members in slices for d in _along_torus(members, shape, together)]
    return Mesh(np.reshape(devices, shape), AXES)


def mesh_shape(settings: MeshSettings, architecture: Architecture, devices: Any) -> Shape:
    count, local, tensor = len(devices), _per_host(devices), settings.tensor
    for name, size in (("tensor", tensor), ("decode_tensor", settings.decode_tensor or tensor)):
        if local % size:
            raise GeopoError(f"mesh.{name}={size} does not divide this host's {local} devices.")
        if architecture.heads % size:
            raise GeopoError(
                f"mesh.{name}={size} does not divide the model's {architecture.heads} heads."
            )
    # To JAX each GPU node is a slice. But their network is fast, and nodes are added for memory.
    near = math.gcd(*Counter(map(_slice, devices)).values())
    reach = near if devices[0].platform == "tpu" else count
    fsdp = settings.fsdp or math.gcd(reach // tensor, architecture.width)
    if count % (fsdp * tensor):
        raise GeopoError(
            f"mesh.fsdp={fsdp} × mesh.tensor={tensor} does not divide the {count} devices."
        )
    if architecture.width % fsdp:
        raise GeopoError(
            f"mesh.fsdp={fsdp} does not divide the model's width, {architecture.width}."
        )
    return count // (fsdp * tensor), fsdp, tensor


def with_decode_tensor(
    settings: MeshSettings, architecture: Architecture, dtype: Any, devices: Any = None
) -> MeshSettings:
    """Where `decode_tensor` is 0, raises it from `tensor` until the decode copy leaves room.

    It goes by a device's whole memory, so that all hosts choose alike.
    """
    devices = devices or jax.devices()
    if settings.decode_tensor:
        return settings
    here = next(device for device in devices if device.process_index == jax.process_index())
    memory = (here.memory_stats() or {}).get("bytes_limit", math.inf)
    copy = architecture.parameters * np.dtype(dtype).itemsize
    size = settings.tensor
    for larger in tensor_sizes(architecture, devices):
        if larger > size and copy / size > DECODE_SHARE * memory:
            size = larger
    return replace(settings, decode_tensor=size)


def consulted_mesh(policy: MeshSettings, architecture: Architecture) -> MeshSettings:
    """For a reward model, judge, summariser or embedder, on the devices of one host."""
    return MeshSettings(tensor=math.gcd(policy.decode_tensor or policy.tensor, architecture.heads))


def tensor_sizes(architecture: Architecture, devices: Any) -> list[int]:
    """The sizes that a tensor axis can have, rising."""
    most = math.gcd(_per_host(devices), architecture.heads)
    return [size for size in range(1, most + 1) if most % size == 0]


def _along_torus(devices: list[Any], shape: Shape, together: int) -> list[Any]:
    """One slice in JAX's order for its links, but with each run of `together` on one host."""
    tensor = shape[2]
    fsdp = math.gcd(len(devices) // tensor, shape[1])
    inside = len(devices) // (fsdp * tensor), fsdp, tensor
    try:
        grid = mesh_utils.create_device_mesh(inside, devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError):
        return devices  # they are no whole box of chips
    if all(len({d.process_index for d in run}) == 1 for run in grid.reshape(-1, together)):
        return list(grid.flat)
    by_host = defaultdict(list)
    for device in grid.flat:
        by_host[device.process_index].append(device)
    return [device for members in by_host.values() for device in members]


def _slice(device: Any) -> int:
    return getattr(device, "slice_index", 0)


def _per_host(devices: Any) -> int:
    return math.gcd(*Counter(device.process_index for device in devices).values())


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
