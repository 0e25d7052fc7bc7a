"""Chooses the mesh for a model, and the order of the devices in it."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from geopo.errors import GeopoError
from geopo.models.architecture import Architecture
from geopo.settings import MeshSettings
from geopo.sharding import AXES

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
    except AssertionError, NotImplementedError, ValueError:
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
