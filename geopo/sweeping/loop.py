"""Runs what a sweep's folder still lacks, and writes its table and report."""

import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from geopo import interrupts, lock
from geopo.errors import GeopoError
from geopo.reporting.comparison import LENGTH_KEYS, decisive
from geopo.reporting.page import may_replace, report
from geopo.reporting.runs import Run, folder_run, summarised_run
from geopo.reporting.sweep_files import PLAN, read_plan, summary_file, write_plan, write_summary
from geopo.reporting.sweep_table import Results, check_metric, plan_rows, read_results
from geopo.storage import Location
from geopo.sweeping.grid import Grid, Planned
from geopo.sweeping.inputs import check_inputs
from geopo.sweeping.worker import Worker
from geopo.workdir import RECORD, Workdir

TABLE, REPORT = "results.txt", "report.html"
WAITING_SECONDS = 120  # For another shard that is writing the table.


def sweep(
    config: ConfigDict,
    workdir: Location,
    *,
    shard: str = "1/1",
    overrides: Mapping[str, Any] | None = None,
) -> Results:
    """Runs the config's methods × seeds × settings in a folder, or goes on with them there.

    `shard="2/3"` takes every third run. `overrides` act as the command's `--config.` flags do.
    A run that fails is named in the result's `failed`. Signals act as they do in `train`.
    """
    grid, folder = Grid(config, overrides or {}), Workdir(workdir)
    mine = _share(grid.runs, shard)
    _check_folder(folder)
    finished = {run.name for run in grid.runs if _is_finished(folder, run, grid.metric)}
    waiting = [run for run in mine if run.name not in finished]
    for run in waiting:  # a finished run's files may be on another machine
        check_inputs(run.settings)
    failed: dict[str, str] = {}

    def save_plan() -> None:
        others = {run.name for run in grid.runs} - {run.name for run in mine}
        earlier = (read_plan(folder) or {}).get("failed", {})
        rows = plan_rows({run.name: (run.method, run.values, run.config) for run in grid.runs})
        write_plan(folder, rows, grid.metric, {n: earlier[n] for n in others & {*earlier}} | failed)

    with _alone_in(folder):
        save_plan()
    with interrupts.listening(), closing(Worker()) as worker:
        for number, run in enumerate(waiting, len(mine) - len(waiting) + 1):
            _say(f"Run {number} of {len(mine)}: {run.name}")
            failure = _train(worker, folder, run, grid.metric)
            if signal := interrupts.requested():
                _say("The same command goes on with the sweep.")
                raise interrupts.Stopped(signal)
            if failure:
                _say(f"{run.name} failed: {failure}")
                failed[run.name] = failure
                with _alone_in(folder):
                    save_plan()

    with _alone_in(folder):
        results = read_results(folder)
        folder.write(TABLE, f"{results}\n".encode(errors="replace"))
        if any(row.runs for row in results.rows):
            _say(f"Wrote {folder.path / TABLE} and {report(folder.path, folder.path / REPORT)}")
    return replace(results, failed={n: c for n, c in results.failed.items() if n in failed})


def _train(worker: Worker, folder: Workdir, run: Planned, metric: str) -> str:
    """Why the run failed, or else ""."""
    if _is_finished(folder, run, metric):  # by another machine, meanwhile
        return ""
    if not (failure := worker.train(run.settings, str(folder.path / run.name))):
        write_summary(folder, run.name, run.method, run.values)
        _is_finished(folder, run, metric)  # refuses a misspelt metric before the next run
    return failure


def _share(runs: list[Planned], shard: str) -> list[Planned]:
    """Shards may count from 0 or from 1, since schedulers do both."""
    match = re.fullmatch("([0-9]{1,9})/([1-9][0-9]{0,8})", str(shard))
    if not match or int(match[1]) > int(match[2]):
        raise GeopoError(f"A shard is I/N, such as 2/3 for the second of three, not '{shard}'.")
    index, count = map(int, match.groups())
    return runs[(index - 1) % count :: count]


def _check_folder(folder: Workdir) -> None:
    folder.refuse_file()
    names = folder.names()
    if RECORD in names:
        raise GeopoError(f"{folder.path} holds a single run. Choose another folder for the sweep.")
    in_the_way = [TABLE] * (TABLE in names and PLAN not in names)
    in_the_way += [REPORT] * (not may_replace(folder.path / REPORT))
    if in_the_way:
        raise GeopoError(f"The sweep would write over {folder.path / in_the_way[0]}. Move it.")


def _is_finished(folder: Workdir, run: Planned, metric: str) -> bool:
    """Refuses a summary or a folder that has the run's name but is of another experiment."""
    own = Workdir(folder.path / run.name)
    if RECORD in own.names() and (begun := folder_run(run.name, own)).last_step:
        _require_same(folder, run, begun)
    if not (summary := summarised_run(folder, run.name)):
        return False
    _require_same(folder, run, summary)
    check_metric(metric, summary)
    return decisive(summary.config) == decisive(run.config)


def _require_same(folder: Workdir, run: Planned, saved: Run) -> None:
    """A run that has not got as far as its new end may go on to it."""
    there, here = decisive(saved.config), decisive(run.config)
    free = () if saved.has_reached(here) else LENGTH_KEYS
    if changes := [
        f"{key} ({there.get(key)!r} there, {here.get(key)!r} here)"
        for key in sorted(there.keys() | here.keys())
        if there.get(key) != here.get(key) and key not in free
    ]:
        raise GeopoError(
            f"{folder.path} holds another experiment as {run.name}, which differs in "
            f"{', '.join(changes)}. Choose another folder, or delete that run and "
            f"{summary_file(run.name)}."
        )


@contextmanager
def _alone_in(folder: Workdir) -> Iterator[None]:
    """Shards take turns at the files that they all write."""
    with ExitStack() as stack:
        deadline = time.monotonic() + WAITING_SECONDS
        while True:
            try:
                stack.enter_context(lock.claim(folder))
                break
            except lock.InUse:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.2)
        yield


def _say(message: str) -> None:
    print(f"geopo: {message}", file=sys.stderr, flush=True)
