"""Machines by name, such as `v5e-64`, `2xv6e-256` or `h100x8`. Needs no JAX."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from geopo.errors import GeopoError, unknown

GIB, MIB = 2**30, 2**20
MOST_DEVICES = 2**16
GPU_SHARE = 0.75  # of a GPU's memory, which is what JAX takes unless told otherwise
GPU_SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


class Chip(NamedTuple):
    platform: str
    memory: int
    sizes: tuple[int, ...]  # of a TPU's slices in chips, or the usual counts of a GPU
    cores: int = 1  # what a name counts for each chip
    bfloat16: bool = True


FLAT = (1, 4, 8, 16, 32, 64, 128, 256)
CUBES = (4, 8, 16, 32, *range(64, 6145, 64))
GPUS = tuple(2**i for i in range(11))

# A TPU's memory is what its compiler may use, and a GPU's what nvidia-smi reports.
CHIPS = {
    "v5e": Chip("tpu", int(15.75 * GIB), FLAT),
    "v6e": Chip("tpu", int(31.25 * GIB), FLAT),
    "v4": Chip("tpu", int(30.75 * GIB), tuple(size for size in CUBES if size <= 4096), cores=2),
    "v5p": Chip("tpu", 95 * GIB, CUBES, cores=2),
    "t4": Chip("gpu", 15360 * MIB, GPUS[:3], bfloat16=False),
    "l4": Chip("gpu", 23034 * MIB, GPUS[:4]),
    "a100": Chip("gpu", 40960 * MIB, GPUS),
    "a100-80gb": Chip("gpu", 81920 * MIB, GPUS),
    "h100": Chip("gpu", 81559 * MIB, GPUS),
    "h200": Chip("gpu", 143771 * MIB, GPUS),
    "b200": Chip("gpu", 183359 * MIB, GPUS),
}
TPU_NAME = re.compile(r"(?:(?P<slices>\d{1,9})x)?(?P<kind>v\w+)-(?P<count>\d{1,9})")
GPU_NAME = re.compile(r"(?P<kind>[a-z]\d+(?:-\d+gb)?)(?:x(?P<count>\d{1,9}))?")


@dataclass(frozen=True)
class Topology:
    kind: str
    chips: int  # in one slice
    slices: int = 1
    gpu_share: float = GPU_SHARE

    @classmethod
    def parse(cls, name: str) -> Topology:
        text = name.strip().lower().replace("v5litepod", "v5e")  # gcloud's name for it
        match = TPU_NAME.fullmatch(text) or GPU_NAME.fullmatch(text)
        if not match:
            raise GeopoError(
                f"The topology '{name}' is not like v5e-64, 2xv6e-256, v5p-128, h100x8 or t4."
            )
        kind, count = match["kind"], int(match["count"] or 1)
        if kind not in CHIPS:
            raise unknown("accelerator", kind, CHIPS)
        chip = CHIPS[kind]
        topology = cls(kind, count // chip.cores, int(match.groupdict().get("slices") or 1))
        if chip.platform == "tpu" and count / chip.cores not in chip.sizes:
            nearest = min(chip.sizes, key=lambda size: abs(size * chip.cores - count))
            raise GeopoError(f"There is no {kind}-{count}. Did you mean {cls(kind, nearest)}?")
        if not 0 < topology.devices <= MOST_DEVICES:
            raise GeopoError(f"The topology '{name}' must have 1 to {MOST_DEVICES:,} devices.")
        if topology.chips % topology.per_host:
            raise GeopoError(f"The topology '{name}' is not whole hosts of {topology.per_host}.")
        return topology

    def __str__(self) -> str:
        if self.chip.platform == "gpu":
            return f"{self.kind}x{self.chips}"
        return f"{self.slices}x" * (self.slices > 1) + f"{self.kind}-{self.chips * self.chip.cores}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.kind]

    @property
    def devices(self) -> int:
        return self.chips * self.slices

    @property
    def per_host(self) -> int:
        """A host of v5e or v6e has eight chips, but in a larger slice it is two VMs of four."""
        whole = self.chip.platform == "gpu" or (self.chip.sizes == FLAT and self.chips == 8)
        return min(self.chips, 8 if whole else 4)

    @property
    def memory(self) -> int:
        """The bytes that JAX may use on one device."""
        return int(self.chip.memory * (self.gpu_share if self.chip.platform == "gpu" else 1))

    def of_kind(self, kind: str) -> list[Topology]:
        """Single slices of a kind of chip, each at least twice as large as the last."""
        sizes = (size for size in CHIPS[kind].sizes if size.bit_count() == 1)
        return [replace(self, kind=kind, chips=size, slices=1) for size in sizes]


def gpu_share() -> float:
    """As JAX reads it from the environment, under its newer name or its usual one."""
    text = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(GPU_SHARE_VARIABLE)
    with contextlib.suppress(ValueError):
        if 0 < (share := float(text or GPU_SHARE)) <= 1:
            return share
    raise GeopoError(f"{GPU_SHARE_VARIABLE} must be a number above 0 and up to 1, not '{text}'.")
