"""A run's folder. All of its I/O but the checkpoints' goes through here."""

import json
import math
import os
import platform
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from geopo import storage
from geopo.errors import GeopoError
from geopo.paths import anchored
from geopo.schema import KEYS, as_saved, flatten
from geopo.settings import Settings
from geopo.storage import Location, reporting

FORMAT_VERSION = 1
RECORD, METRICS, CHECKPOINTS = "run.json", "metrics.jsonl", "checkpoints"
MODEL, TENSORBOARD = "model", "tensorboard"
STEP_FOLDERS = SAMPLES, GRAPHS, ROLLOUTS = "samples", "graphs", "rollouts"
STEP_FILE = re.compile(r"([0-9]{6,})(?:_[0-9]+)?\.(?:jsonl?|html)")
RECORDED_PACKAGES = ("geopo", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")
COMMITTED = "commit_success.txt"  # Orbax writes it last, where folders cannot be renamed.
CHECKPOINT = re.compile(r"[0-9]+(\.deleted|\.orbax-checkpoint-tmp.*)?")


class Workdir:
    def __init__(self, path: Location):
        self.path, self.is_local = storage.as_path(path), not storage.is_remote(path)
        self._guards: list[Callable[[], None]] = []
        self._is_batching = False
        self._growing: dict[str, storage.GrowingFile] = {}

    def refuse_file(self) -> None:
        if self.is_local and os.path.isfile(self.path):
            raise GeopoError(f"The work folder {self.path} is a file.")

    def read_record(self) -> dict[str, Any]:
        """The run's `config`, its schedules' `horizon`, and the `versions` that it ran with."""
        content = self.read(RECORD)
        try:
            record = json.loads(content)
            version = record["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise GeopoError(f"{self.path} holds no geopo run: {RECORD} is unreadable.") from error
        if version > FORMAT_VERSION:
            raise GeopoError(f"{self.path} was written by a newer geopo (format {version}).")
        return record

    def record_for(self, settings: Settings, machine: Mapping[str, Any]) -> dict[str, Any]:
        """The record of running these settings here. Refuses a folder that holds anything else."""
        packages = {name: metadata.version(name) for name in RECORDED_PACKAGES}
        versions = {"python": platform.python_version(), **packages, **machine}
        record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "id": uuid.uuid4().hex,
            "config": as_saved(settings),
            "directory": os.getcwd(),
            "horizon": settings.steps,
            "versions": [versions],
        }
        self.refuse_file()
        # Orbax would read these as a pattern or a URL's end, and save what cannot be restored.
        odd = re.search(r"\[[^/]+\]" if self.is_local else r"[\[*?#]", str(self.path))
        if odd and settings.checkpoint.saves:
            raise GeopoError(f"Checkpoints cannot be saved under a path with '{odd[0]}' in it.")
        if not {RECORD, METRICS, CHECKPOINTS} & set(self.names()):
            for name in (MODEL, TENSORBOARD, *STEP_FOLDERS):
                if self.names(name):
                    raise GeopoError(
                        f"{self.path} holds no run, but has a {name}/ that one would write into. "
                        "Choose another folder."
                    )
            return record
        saved, resumable = self.read_record(), self.checkpoint_steps()
        first = min(saved["config"].get("steps", 1), 1)
        if not resumable and not any(row["step"] >= first for row in self.read_metrics()):
            return record  # it never finished a step
        if changed := _changes(saved, record):
            raise GeopoError(
                f"{self.path} holds another experiment, which differs in {', '.join(changed)}. "
                "Choose another folder."
            )
        if not resumable:
            return record
        history = saved["versions"] + [versions] * (saved["versions"][-1] != versions)
        kept = {key: saved[key] for key in ("id", "horizon", "forked_from") if key in saved}
        return record | kept | {"versions": history}

    def begin(self, record: Mapping[str, Any], step: int, model: Mapping[str, bytes]) -> None:
        """Writes the record and the model's small files, and forgets what followed `step`."""
        self.write(RECORD, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
        self.write_rows(METRICS, [r for r in self.read_metrics() if step and r["step"] <= step])
        stale = [f"{MODEL}/{name}" for name in self.names(MODEL) if name not in model]
        for folder in STEP_FOLDERS:
            stale += [name for name, at in self.step_files(folder).items() if at > step]
        with reporting("write", self.path):
            self.sync(RECORD, METRICS)
            for name in stale:
                (self.path / name).unlink()
        for name, content in model.items():
            self.write(f"{MODEL}/{name}", content)

    def names(self, folder: str = "") -> list[str]:
        return storage.names(self.path / folder)

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        growing = self._growing.get(name)
        return growing.content if growing else storage.read(self.path / name)

    def step_files(self, folder: str) -> dict[str, int]:
        """The step of each file that `step_file` named."""
        matches = filter(None, map(STEP_FILE.fullmatch, self.names(folder)))
        return {f"{folder}/{match[0]}": int(match[1]) for match in matches}

    def read_folder(self, folder: str) -> dict[str, bytes]:
        if not (names := self.names(folder)):
            raise GeopoError(f"{self.path} has no {folder}/.")
        return {
            name: self.read(f"{folder}/{name}") for name in names if not name.endswith(".draft")
        }

    def kvstore(self, folder: str = "") -> Any:
        """A folder as TensorStore names it."""
        path = f"{self.path / folder}/"
        if self.is_local:
            return {"driver": "file", "path": path}
        bucket, _, inside = path.removeprefix("gs://").partition("/")
        return {"driver": "gcs", "bucket": bucket, "path": inside}

    def checkpoint_steps(self) -> list[int]:
        """Of whole checkpoints only."""
        return sorted(
            int(name)
            for name in self.names(CHECKPOINTS)
            if name.isdecimal()
            and (self.is_local or COMMITTED in self.names(f"{CHECKPOINTS}/{name}"))
        )

    def checkpoint_scores(self, metric: str) -> dict[int, float | None]:
        """What was logged at each step that has a checkpoint, in order."""
        steps = self.checkpoint_steps()
        rows = self.read_metrics() if metric and steps else []
        logged = {row["step"]: row.get(metric) for row in rows}
        return {step: logged.get(step) for step in steps}

    def remove_checkpoints(self, steps: Iterable[int] = ()) -> None:
        """These, and what a kill left of others. Each stops counting as whole before it shrinks."""
        self.check()
        folder = self.path / CHECKPOINTS
        with reporting("prune", folder):
            for step in steps:
                if self.is_local:
                    (folder / str(step)).replace(folder / f"{step}.deleted")
                else:
                    (folder / str(step) / COMMITTED).unlink()
            whole = set(map(str, self.checkpoint_steps()))
            for name in self.names(CHECKPOINTS):
                if CHECKPOINT.fullmatch(name) and name not in whole:
                    (folder / name).rmtree(missing_ok=True)

    def sync(self, *patterns: str) -> None:
        for pattern in patterns if self.is_local else ():
            for path in Path(self.path).glob(pattern):
                storage.sync(path)

    def read_metrics(self) -> list[dict[str, Any]]:
        return self.read_rows(METRICS)

    def add_metrics(self, row: Mapping[str, Any]) -> None:
        self.append(METRICS, _line(row).encode())

    def append(self, name: str, data: bytes) -> None:
        self.check()
        if self.is_local:
            with reporting("write", self.path / name), open(self.path / name, "ab") as file:
                file.write(data)
            return
        if name not in self._growing:
            self._growing[name] = storage.GrowingFile(self.path / name, self.check)
        self._growing[name].content += data
        if not self._is_batching:
            self.flush()

    def flush(self, only_if_due: bool = False) -> None:
        """Uploads what was appended on an object store."""
        for file in list(self._growing.values()):
            file.upload(only_if_due)

    @contextmanager
    def batching(self) -> Iterator[None]:
        """Uploads appended rows in the background, so that no step waits for them."""
        done = threading.Event()

        def upload() -> None:
            while not done.wait(storage.UPLOAD_SECONDS / 2):
                with suppress(GeopoError):  # the next checkpoint reports a failure that lasts
                    self.flush(only_if_due=True)

        threading.Thread(target=upload, daemon=True).start()
        self._is_batching = True
        try:
            yield
        finally:
            done.set()
            self._is_batching = False
            self.flush()

    @contextmanager
    def guarded(self, guard: Callable[[], None]) -> Iterator[None]:
        """Calls `guard` before each change to the folder, which it stops by raising."""
        self._guards.append(guard)
        try:
            yield
        finally:
            self._guards.remove(guard)

    def check(self) -> None:
        for guard in list(self._guards):
            guard()

    def read_rows(self, name: str) -> list[dict[str, Any]]:
        """A JSON Lines file, less a last line that a kill cut short."""
        lines = self.read(name).split(b"\n")[:-1]
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise GeopoError(f"{self.path / name} is damaged: {error}") from error

    def write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write(name, "".join(map(_line, rows)))

    def write(self, name: str, content: str | bytes) -> None:
        """Replaces a file whole or not at all."""
        self.check()
        self._growing.pop(name, None)
        storage.write(self.path / name, content.encode() if isinstance(content, str) else content)


def step_file(folder: str, step: int, ending: str) -> str:
    return f"{folder}/{step:06d}{ending}"


def anchored_config(record: Mapping[str, Any]) -> dict[str, Any]:
    return anchored(record["config"], record.get("directory", os.getcwd()))


def as_json(value: Any) -> str:
    """JSON has no NaN, so a value that could not be measured is null. Dates and such are text."""
    return json.dumps(_plain(value), default=str)


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(row: Mapping[str, Any]) -> str:
    return as_json(row) + "\n"


def _changes(saved: Mapping[str, Any], record: Mapping[str, Any]) -> list[str]:
    """The keys that a resume may not change, but does. A path may be spelt in another way."""
    before, now = flatten(saved["config"]), flatten(record["config"])
    paths = flatten(anchored_config(saved)), flatten(anchored_config(record))
    return [
        f"{key} ({before.get(key)!r} there, {now.get(key)!r} here)"
        for key in sorted(before.keys() | now.keys())
        if _matters(key, before, now) and _matters(key, *paths)
    ]


def _matters(key: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if key not in KEYS:
        in_free_dict = any(key.startswith(f"{name}.") and KEYS[name].free for name in KEYS)
        return not in_free_dict and before.get(key) != now.get(key)
    # A key that a later release added counts as having had its default.
    default = json.loads(json.dumps(KEYS[key].default))
    return not KEYS[key].free and before.get(key, default) != now.get(key, default)
