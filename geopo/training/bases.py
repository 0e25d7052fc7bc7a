"""The frozen base of a LoRA run: where it is, and whether it is still the same.

Checkpoints hold only adapters, so the run keeps a checksum of each array of its base.
"""

import json
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geopo.errors import GeopoError
from geopo.models.decoder import Decoder, Params
from geopo.models.lora import Base
from geopo.models.pretrained import Pretrained
from geopo.schema import build
from geopo.settings import LoraSettings
from geopo.training.checkpoints import Checkpoints
from geopo.workdir import MODEL, Workdir, anchored_config

NOTE = "lora_base.json"
COPY = "lora_base"  # a model folder, in a fork whose base is not `model.name`
CHECKED_AT_ONCE = 2**24


def saved_lora(run: Workdir) -> LoraSettings:
    return build(run.read_record()["config"].get("lora", {}), LoraSettings, "lora.")


def saved_model(run: Workdir) -> Pretrained:
    """The config and tokenizer that a run trained with. Its name leads to no weights."""
    with tempfile.TemporaryDirectory() as scratch:  # transformers reads only local folders
        for name, content in run.read_folder(MODEL).items():
            (Path(scratch) / name).write_bytes(content)
        return Pretrained.open(scratch)


def write_note(run: Workdir, checksums: list[int], copied: bool) -> None:
    run.write(NOTE, json.dumps({"copied": copied, "checksums": checksums}) + "\n")
    run.sync(NOTE)


@dataclass(frozen=True)
class SavedBase:
    run: Workdir
    model: Pretrained
    seed: int
    settings: LoraSettings
    copied: bool
    checksums: list[int]

    @classmethod
    def of(cls, run: Workdir, model: Pretrained, name: str | None = None) -> SavedBase:
        """`model` gives the shapes. `name` says where the run's `model.name` is now."""
        config = anchored_config(run.read_record())
        content = run.read(NOTE)
        try:
            note = json.loads(content)
            copied, checksums = note["copied"], note["checksums"]
        except (ValueError, KeyError, TypeError) as error:
            raise GeopoError(f"{run.path / NOTE} is missing or damaged.") from error
        name = str(run.path / COPY) if copied else name or config["model"]["name"]
        model = replace(model, name=name)
        return cls(run, model, config["seed"], saved_lora(run), copied, checksums)

    def load(self, decoder: Decoder) -> Base:
        weights = self.model.load(decoder, decoder.dtype, self.seed)
        self._check(device_checksums(weights))
        return Base(weights, self.settings)

    def on_disk(self) -> Params:
        """Unchecked until `check_on_disk`, which reads all of it."""
        return self.model.on_disk(self.seed)

    def adapted_on_disk(self, step: int) -> Params:
        adapters = jax.tree.map(np.asarray, Checkpoints(self.run).weights_on_disk(step))
        return Base(self.on_disk(), self.settings).adapted(adapters)

    def check_on_disk(self) -> None:
        def checksum(array: Any) -> int:
            rows = max(CHECKED_AT_ONCE // math.prod(array.shape[1:]), 1)
            parts = (array[first : first + rows] for first in range(0, array.shape[0], rows))
            return sum(int(_checksum(part)) for part in parts) % 2**32

        self._check([checksum(array) for array in jax.tree.leaves(self.on_disk())])

    def _check(self, checksums: list[int]) -> None:
        if checksums != self.checksums:
            raise GeopoError(
                f"The weights of '{self.model.name}' are not those on which {self.run.path} "
                "trained its adapters. Put the earlier ones back."
            )


def device_checksums(weights: Params) -> list[int]:
    return [int(total) for total in jax.device_get(_checksums(jax.tree.leaves(weights)))]


@jax.jit
def _checksums(arrays: list[jax.Array]) -> list[jax.Array]:
    return [_checksum(array) for array in arrays]


def _checksum(array: Any) -> Any:
    """The same in NumPy and JAX, on any mesh, and in either compute type."""
    bits = array.astype(jnp.bfloat16).view(np.uint16)
    # Only some devices flush subnormal numbers, which have no exponent, to zero.
    return (bits * (bits & 0x7F80 > 0)).sum(dtype=np.uint32)
