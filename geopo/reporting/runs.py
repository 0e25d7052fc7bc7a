"""Finds runs, as folders or as a sweep's summaries, and reads what they hold so far."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from geopo import storage
from geopo.errors import GeopoError
from geopo.reporting.sweep_files import SUMMARIES, read_summary, summary_names, summary_rows
from geopo.schema import as_saved, flatten
from geopo.settings import Settings
from geopo.workdir import METRICS, RECORD, Workdir

DEEPEST_RUN = 4  # Folders below the one given, so that a wrong path is not searched for long.
MOST_RUNS = 1000
# A key that a later release added counts as having had its default.
DEFAULTS = flatten(as_saved(Settings()))


@dataclass(frozen=True)
class Run:
    name: str
    folder: Workdir
    config: dict[str, Any]  # by dotted key
    metrics: dict[str, np.ndarray]  # a value for each logged step, or NaN

    @property
    def last_step(self) -> int:
        return int(self.metrics["step"].max(initial=0))

    def has_reached(self, config: Mapping[str, Any]) -> bool:
        """Whether a run of that config would have ended by now."""
        is_spent = 0 < config["train.token_budget"] <= (self.final("num_tokens") or 0)
        return is_spent or self.last_step >= config["steps"]

    def points(self, y: str, x: str = "step") -> tuple[np.ndarray, np.ndarray]:
        """Two metrics, at the steps that have both."""
        if x not in self.metrics or y not in self.metrics:
            return np.empty(0), np.empty(0)
        both = np.isfinite(self.metrics[x]) & np.isfinite(self.metrics[y])
        return self.metrics[x][both], self.metrics[y][both]

    def final(self, key: str) -> float | None:
        """An evaluation's or a total's latest value, or else the mean over the last tenth."""
        values = self.points(key)[1]
        is_latest = key.startswith("eval/") or key == "num_tokens"
        count = 1 if is_latest else max(1, len(values) // 10)
        return float(values[-count:].mean()) if len(values) else None


def load_runs(paths: Iterable[storage.Location]) -> list[Run]:
    """Each run at or under these paths, once, named by the part of its path that is its own."""
    found: dict[str, None] = {}
    summarised: set[str] = set()
    for path in paths:
        root = Workdir(path).path
        if not storage.names(root) and not root.is_dir():
            raise GeopoError(f"There is no folder {path}.")
        if not (inside := list(_run_folders(root, DEEPEST_RUN))):
            raise GeopoError(f"{path} holds no geopo run: it has no {RECORD}, nor do its folders.")
        found.update(dict.fromkeys(str(folder) for folder, _ in inside))
        summarised.update(str(folder) for folder, has_summary in inside if has_summary)
    if not 0 < len(found) <= MOST_RUNS:
        raise GeopoError(f"A report compares 1 to {MOST_RUNS:,} runs, not {len(found):,}.")
    shared = os.path.commonprefix(list(found)).rfind("/") + 1  # noqa: RUF071 (cut at a slash)
    return [_furthest(path[shared:], Workdir(path), path in summarised) for path in found]


def folder_run(name: str, folder: Workdir) -> Run:
    record, rows = folder.read_record(), folder.read_metrics()
    if not all(isinstance(row, dict) and type(row.get("step")) is int for row in rows):
        raise GeopoError(f"{folder.path / METRICS} is damaged: a row has no step.")
    return Run(name, folder, flat_config(record), _columns(rows))


def summarised_run(sweep: Workdir, name: str) -> Run | None:
    """A finished run of a sweep, which needs no folder. None if it has no summary."""
    if not (summary := read_summary(sweep, name)):
        return None
    metrics = _columns(summary_rows(summary))
    return Run(name, Workdir(sweep.path / name), flat_config(summary), metrics)


def flat_config(record: Mapping[str, Any]) -> dict[str, Any]:
    config = DEFAULTS | flatten(record["config"])
    if config["optimizer.schedule"] != "constant":
        config["horizon"] = record["horizon"]  # The rate falls over this many steps.
    return config


def _run_folders(path: epath.Path, depth: int) -> Iterator[tuple[epath.Path, bool]]:
    """Where each run is or was, and whether it is known there by a summary."""
    if RECORD in (names := storage.names(path)):
        yield path, False
    elif depth:
        for name in names:
            if not name.startswith(".") and (path / name).is_dir():
                yield from _run_folders(path / name, depth - 1)
        if SUMMARIES in names:
            yield from ((path / name, True) for name in summary_names(Workdir(path)))


def _furthest(name: str, folder: Workdir, has_summary: bool) -> Run:
    """Another machine may have finished a run that was only begun here."""
    summary = has_summary and summarised_run(Workdir(folder.path.parent), folder.path.name)
    if not summary:
        return folder_run(name, folder)
    runs = [folder_run(name, folder)] if RECORD in folder.names() else []
    return max([*runs, dataclasses.replace(summary, name=name)], key=lambda run: run.last_step)


def _columns(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    columns: dict[str, list[float]] = defaultdict(
        lambda: [np.nan] * len(rows), step=[0] * len(rows)
    )
    for index, row in enumerate(rows):
        for key, value in row.items():
            if type(value) in (int, float):
                columns[key][index] = value
    return {key: np.array(values, float) for key, values in columns.items()}
