"""What a sweep keeps beside its runs: its plan, and a small summary of each finished run."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from geopo.errors import GeopoError
from geopo.workdir import Workdir, as_json

FORMAT_VERSION = 1
PLAN, SUMMARIES = "geopo_sweep.json", "summaries"
CURVES = (
    *("reward", "entropy", "grad_norm", "loss", "kl", "kl/unit", "clip_ratio"),
    *("completions/mean_length", "completions/clipped_ratio", "step_time", "num_tokens"),
)
SUMMARY = re.compile(r"([^.].*,seed=[0-9]+)\.json")
ONE_REWARD = re.compile("rewards/.+/mean")

Json = dict[str, Any]


def read_plan(sweep: Workdir) -> Json | None:
    """The table's `rows`, its `metric`, and why each `failed` run did."""
    return _read(sweep, PLAN, {"rows": list, "metric": str, "failed": dict})


def write_plan(sweep: Workdir, rows: list[Json], metric: str, failed: Mapping[str, str]) -> None:
    _write(sweep, PLAN, {"metric": metric, "failed": failed, "rows": rows})


def summary_file(name: str) -> str:
    return f"{SUMMARIES}/{name}.json"


def summary_names(sweep: Workdir) -> list[str]:
    """Other files may lie in a folder that happens to have this name."""
    matches = map(SUMMARY.fullmatch, sweep.names(SUMMARIES))
    return [match[1] for match in matches if match]


def read_summary(sweep: Workdir, name: str) -> Json | None:
    kinds = {"method": str, "values": dict, "evaluations": list, "curves": dict, "config": dict}
    return _read(sweep, summary_file(name), kinds)


def write_summary(sweep: Workdir, name: str, method: str, values: Mapping[str, Any]) -> None:
    run = Workdir(sweep.path / name)
    record, rows = run.read_record(), run.read_metrics()
    steps = [row for row in rows if row["step"]]
    logged = dict.fromkeys(key for row in steps for key in row)
    curves = ["step", *(key for key in logged if key in CURVES or ONE_REWARD.fullmatch(key))]
    evaluations = [
        {"step": row["step"], **scores}
        for row in rows
        if (scores := {key: value for key, value in row.items() if key.startswith("eval/")})
    ]
    summary = {
        "method": method,
        "values": values,
        "seed": record["config"]["seed"],
        "tokens": steps[-1]["num_tokens"] if steps else 0,
        "seconds": round(sum(row["step_time"] for row in steps), 1),
        "evaluations": evaluations,
        "curves": {key: [_rounded(row.get(key)) for row in steps] for key in curves},
        **{key: record[key] for key in ("config", "horizon", "versions")},
    }
    _write(sweep, summary_file(name), summary)


def summary_rows(summary: Json) -> list[Json]:
    """As much of `metrics.jsonl` as the summary kept."""
    rows: dict[int, Json] = defaultdict(dict)
    curves = summary["curves"]
    steps = [dict(zip(curves, row, strict=True)) for row in zip(*curves.values(), strict=True)]
    for row in (*steps, *summary["evaluations"]):
        rows[row["step"]] |= row
    return [rows[step] for step in sorted(rows)]


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _write(sweep: Workdir, name: str, content: Json) -> None:
    """A line for each key, since these files are committed and read."""
    entries = {"format_version": FORMAT_VERSION, **content}.items()
    lines = ",\n".join(f'  "{key}": {as_json(value)}' for key, value in entries)
    sweep.write(name, f"{{\n{lines}\n}}\n")
    sweep.sync(name)


def _read(sweep: Workdir, name: str, kinds: Mapping[str, type]) -> Json | None:
    if not (text := sweep.read(name)):
        return None
    unreadable = GeopoError(f"{sweep.path / name} is damaged, or is not a geopo sweep's.")
    try:
        content = json.loads(text)
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise unreadable from error
    if is_newer:
        raise GeopoError(f"{sweep.path / name} was written by a newer geopo.")
    if not all(isinstance(content.get(key), kind) for key, kind in kinds.items()):
        raise unreadable
    return content
