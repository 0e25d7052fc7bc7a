"""A sweep's results, from its summaries: each row's mean over seeds, and what stands out."""

import hashlib
import json
import math
import re
import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from geopo.errors import unknown
from geopo.reporting.comparison import decisive, finals, short_key, show_number, show_value
from geopo.reporting.intervals import Interval, difference_interval, mean_interval
from geopo.reporting.runs import DEFAULTS, Run, flat_config, summarised_run
from geopo.reporting.sweep_files import ONE_REWARD, Json, read_plan, read_summary, summary_names
from geopo.workdir import Workdir

SHARE = re.compile(r"eval/[^/]+/((pass|avg|maj)@.+|strict|win_rate|truncated)")
MOST_NAMES_IN_A_NOTE = 12


@dataclass(frozen=True)
class Row:
    """One method at one value of each swept setting."""

    method: str
    values: dict[str, Any]
    names: list[str]  # of all its runs, one for each seed
    runs: list[Run]  # the finished ones

    @property
    def label(self) -> str:
        return ", ".join([self.method, *spelt_values(self.values)])


@dataclass(frozen=True, repr=False)
class Results:
    """Prints as the table."""

    metric: str
    rows: list[Row]
    failed: dict[str, str]  # the cause, by run

    def scores(self, row: Row) -> list[float]:
        return finals(row.runs, self.metric)

    @property
    def best(self) -> Run | None:
        """The best seed of the row with the highest mean."""
        if not (rows := [row for row in self.rows if self.scores(row)]):
            return None
        runs = max(rows, key=lambda row: statistics.fmean(self.scores(row))).runs
        return max(runs, key=lambda run: finals([run], self.metric))

    def title(self) -> str:
        unit = " in %" * bool(SHARE.fullmatch(self.metric))
        when = "at the end" if self.metric.startswith("eval/") else "over the last tenth of a run"
        return f"{self.metric}{unit} {when}, with 95% intervals over seeds"

    def columns(self) -> dict[str, list[str]]:
        cells = [self._cells(row) for row in self.rows]
        titles = "Method", "Seeds", "Before", "Mean", "Difference", "Verdict", "Tokens", "Seconds"
        columns = {title: [row.get(title, "") for row in cells] for title in titles}
        return {title: column for title, column in columns.items() if any(column)}

    def notes(self) -> list[str]:
        notes = []
        if any(len(self.scores(row)) == 1 for row in self.rows):
            notes.append("One seed gives no interval. Add more: --config.sweep.seeds=0,1,2")
        by_cause = defaultdict(list)
        for name, cause in self.failed.items():
            by_cause[cause].append(name)
        notes += [f"Failed: {_some(names)}: {cause}" for cause, names in by_cause.items()]
        ended = {*self.failed, *(run.name for row in self.rows for run in row.runs)}
        if waiting := [name for row in self.rows for name in row.names if name not in ended]:
            notes.append(f"Not finished: {_some(waiting)}")
        if best := self.best:
            notes.append(f"Best run of the highest mean: {best.name}")
            if best.folder.checkpoint_steps()[-1:] == [best.last_step]:
                folder = shlex.quote(str(best.folder.path))
                notes.append(f"Export it: geopo export --workdir={folder} --output=hf/")
            else:
                notes.append("Its last checkpoint is not in this folder, so it cannot be exported.")
        return notes

    def __repr__(self) -> str:
        columns = [[title, *cells] for title, cells in self.columns().items()]
        padded = ([cell.ljust(max(map(len, cells))) for cell in cells] for cells in columns)
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        return "\n".join([self.title(), "", *lines, "", *self.notes()]).rstrip()

    def _cells(self, row: Row) -> dict[str, str]:
        scores = self.scores(row)
        count = f"{len(scores)}" + f" of {len(row.names)}" * (len(scores) < len(row.names))
        cells = {"Method": row.label, "Seeds": count}
        if not scores:
            return cells
        is_share = bool(SHARE.fullmatch(self.metric))
        show = _percent if is_share else show_number
        limit = 1 if is_share else math.inf
        cells["Mean"] = _show(mean_interval(scores), show, 0 if is_share else -limit, limit)
        curves = (run.points(self.metric) for run in row.runs)
        if first := [values[0] for steps, values in curves if 0 in steps]:
            cells["Before"] = show(statistics.fmean(first))
        baseline = self._baseline(row)
        if baseline is not row and self.scores(baseline):
            difference = difference_interval(scores, self.scores(baseline))
            cells["Difference"] = "+" * (difference.mean > 0) + _show(
                difference, show, -limit, limit
            )
            cells["Verdict"] = f"{_verdict(difference)} {baseline.label}"
        if tokens := finals(row.runs, "num_tokens"):
            seconds = [run.points("step_time")[1].sum() for run in row.runs]
            cells["Tokens"] = show_number(statistics.fmean(tokens))
            cells["Seconds"] = show_number(statistics.fmean(seconds))
        return cells

    def _baseline(self, row: Row) -> Row:
        """The first method at the same values. Its own rows are held against its first."""
        first = self.rows[0]
        alike = (
            other
            for other in self.rows
            if other.method == first.method != row.method
            and all(row.values.get(key, value) == value for key, value in other.values.items())
        )
        return next(alike, first)


def read_results(sweep: Workdir) -> Results:
    """A summary counts only if it is of the experiment that the plan has under its name."""
    plan = read_plan(sweep) or {"rows": _rows_of_summaries(sweep), "metric": "", "failed": {}}
    rows = []
    for planned in plan["rows"]:
        found = filter(None, (summarised_run(sweep, name) for name in planned["runs"]))
        runs = [run for run in found if fingerprint(run.config) == planned["fingerprint"]]
        rows.append(Row(planned["method"], planned["values"], planned["runs"], runs))
    finished = {run.name: run for row in rows for run in row.runs}
    failed = {name: cause for name, cause in plan["failed"].items() if name not in finished}
    return Results(plan["metric"] or _usual_metric(list(finished.values())), rows, failed)


def check_metric(metric: str, run: Run) -> None:
    """A set's name and its scores are known only once a run has been evaluated."""
    if metric.startswith(("eval/", "rewards/")) and metric not in run.metrics:
        raise unknown("sweep.metric", metric, run.metrics)


def plan_rows(runs: Mapping[str, tuple[str, Json, Json]]) -> list[Json]:
    """Gathers seeds. Each run is given by its name, as its method, values and flat config."""
    rows: dict[str, Json] = {}
    for name, (method, values, config) in runs.items():
        row = {"method": method, "values": values, "fingerprint": fingerprint(config)}
        rows.setdefault(json.dumps(row), row | {"runs": []})["runs"].append(name)
    return list(rows.values())


def fingerprint(config: Mapping[str, Any]) -> str:
    """The same for all seeds, and in a release that has more keys."""
    own = {k: v for k, v in decisive(config).items() if k != "seed" and v != DEFAULTS.get(k)}
    return hashlib.blake2b(json.dumps(own, sort_keys=True).encode(), digest_size=6).hexdigest()


def spelt_values(values: Mapping[str, Any]) -> list[str]:
    return [f"{short_key(key)}={show_value(value)}" for key, value in sorted(values.items())]


def _rows_of_summaries(sweep: Workdir) -> list[Json]:
    summaries = {name: read_summary(sweep, name) for name in summary_names(sweep)}
    return plan_rows(
        {name: (s["method"], s["values"], flat_config(s)) for name, s in summaries.items() if s}
    )


def _usual_metric(runs: Sequence[Run]) -> str:
    """The first set's accuracy, or its reward where that is the user's own or a model's."""
    if not runs:
        return "reward"
    run = runs[0]
    is_own = any(":" in name or name == "judge" for name in run.config["reward.name"])
    for score in ("reward", "pass@1") if is_own else ("pass@1", "reward"):
        for key in run.metrics:
            if re.fullmatch(f"eval/[^/]+/{score}", key):
                return key
    # `reward` has DAPO's length penalty in it, so a lone reward's own mean is the fairer.
    parts = [key for key in run.metrics if ONE_REWARD.fullmatch(key)]
    return parts[0] if len(parts) == 1 and not run.config["reward.weights"] else "reward"


def _verdict(difference: Interval) -> str:
    if difference.low > 0 or difference.high < 0:
        return "above" if difference.mean > 0 else "below"
    return "cannot be told from"


def _show(interval: Interval, show: Callable[[float], str], least: float, most: float) -> str:
    mean, low, high = interval
    if math.isinf(high):
        return show(mean)
    return f"{show(mean)} [{show(max(low, least))}, {show(min(high, most))}]"


def _percent(value: float) -> str:
    return f"{100 * value:.1f}"


def _some(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES_IN_A_NOTE
    return "; ".join(names[:MOST_NAMES_IN_A_NOTE]) + f" and {more:,} more" * (more > 0)
