"""Gathers the seeds of each setting, and says how settings differ and how they ended."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from geopo.reporting.runs import Run
from geopo.schema import KEYS

# A section's keys follow from this choice, so a label has them only where they vary under it.
CHOSEN_BY = {"objective": "objective.name", "credit": "rollout.kind", "graph": "rollout.kind"}
BARE_KEYS = ("objective.name", "rollout.kind", "model.name")  # Their values speak for themselves.
LENGTH_KEYS = ("steps", "train.token_budget")
MOST_KEYS_IN_A_LABEL = 4
LONGEST_VALUE_IN_A_LABEL = 40
FINAL_FIGURES = {
    "reward": "Reward",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "completions/mean_length": "Length",
    "kl": "KL",
    "step_time": "Seconds a step",
    "num_tokens": "Tokens",
}


@dataclass(frozen=True)
class Setting:
    """Runs that differ only in their seed, and in keys that change no result."""

    label: str
    runs: list[Run]


def group_seeds(runs: Sequence[Run], given: Mapping[str, str] | None = None) -> list[Setting]:
    """`given` has labels by run folder, which take the place of those that the configs suggest."""
    groups = list(_groups(runs, [_changes_results, lambda key: key != "seed"]))
    configs = [group[0].config for group in groups]
    labels = [
        (given or {}).get(str(group[0].folder.path)) or _label(group[0].config, configs)
        for group in groups
    ]
    counts = Counter(labels)
    return [
        Setting(f"{label} ({group[0].name})" if counts[label] > 1 else label, group)
        for label, group in zip(labels, groups, strict=True)
    ]


def config_cells(settings: Sequence[Setting]) -> dict[str, list[str]]:
    """Each key's value in each setting. Where a setting's runs disagree, all their values."""
    keys = dict.fromkeys(key for s in settings for run in s.runs for key in run.config)
    return {
        key: [
            ", ".join(dict.fromkeys(_show(run.config, key) for run in setting.runs))
            for setting in settings
        ]
        for key in sorted(keys, key=lambda key: ("." in key, key.split(".")[0]))
    }


def final_figures(settings: Sequence[Setting], scores: Sequence[str]) -> dict[str, list[str]]:
    """The summary's columns. Evaluation `scores` go from their first value to their last."""
    columns = {"Steps": [_progress(setting.runs) for setting in settings]}
    for key in scores:
        columns[key.removeprefix("eval/").replace("/", " ")] = [
            _change(_series(setting, key)) for setting in settings
        ]
    for key, title in FINAL_FIGURES.items():
        columns[title] = [_spread(finals(setting.runs, key)) for setting in settings]
    return {title: cells for title, cells in columns.items() if any(cells)}


def finals(runs: Sequence[Run], key: str) -> list[float]:
    return [value for run in runs if (value := run.final(key)) is not None]


def decisive(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that decide how a run ends and is scored, rather than only how fast."""
    also = ("seed", "data.eval", "eval.every", *LENGTH_KEYS)
    return {key: value for key, value in config.items() if _changes_results(key) or key in also}


def short_key(key: str) -> str:
    return key.removeprefix("objective.").removeprefix("optimizer.")


def show_value(value: Any) -> str:
    if isinstance(value, list):
        return str(value[0]) if len(value) == 1 else f"({', '.join(map(str, value))})"
    return '""' if value == "" else str(value)


def show_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _changes_results(key: str) -> bool:
    if key.startswith("eval."):
        return key != "eval.every"
    return key != "seed" and not (key in KEYS and KEYS[key].free)


def _groups(runs: Sequence[Run], tests: Sequence[Callable[[str], bool]]) -> Iterator[list[Run]]:
    """Runs that agree on the first test's keys. Where a seed repeats, the next test splits them."""
    if not tests:
        yield from ([run] for run in runs)
        return
    alike = defaultdict(list)
    for run in runs:
        values = {key: value for key, value in run.config.items() if tests[0](key)}
        alike[json.dumps(values, sort_keys=True)].append(run)
    for group in alike.values():
        if len({run.config["seed"] for run in group}) == len(group):
            yield group
        else:
            yield from _groups(group, tests[1:])


def _label(config: dict[str, Any], configs: Sequence[dict[str, Any]]) -> str:
    def varies(key: str) -> bool:
        choice = CHOSEN_BY.get(key.split(".")[0], "")
        return any(
            c.get(key) != config[key] and c.get(choice) == config.get(choice) for c in configs
        )

    keys = [key for key in config if _changes_results(key) and varies(key)]
    if config["rollout.kind"] == "chain":
        keys = [key for key in keys if key != "rollout.kind"]
    keys = ["objective.name", *sorted(keys, key=lambda key: key not in BARE_KEYS)]
    parts = []
    for key in keys[:MOST_KEYS_IN_A_LABEL]:
        value = _show(config, key)
        if len(value) > LONGEST_VALUE_IN_A_LABEL:
            value = "…" + value[-LONGEST_VALUE_IN_A_LABEL:]
        parts.append(value if key in BARE_KEYS else f"{short_key(key)}={value}")
    return ", ".join(parts + ["…"] * (len(keys) > len(parts)))


def _show(config: dict[str, Any], key: str) -> str:
    return show_value(config.get(key, "–"))


def _series(setting: Setting, key: str) -> list[np.ndarray]:
    return [values for run in setting.runs if len(values := run.points(key)[1])]


def _progress(runs: Sequence[Run]) -> str:
    reached = [run.last_step for run in runs]
    planned = max(run.config["steps"] for run in runs)
    text = "–".join(f"{step:,}" for step in sorted({min(reached), max(reached)}))
    return text if all(run.has_reached(run.config) for run in runs) else f"{text} of {planned:,}"


def _change(series: Sequence[np.ndarray]) -> str:
    last = _spread([values[-1] for values in series], "{:.1%}".format)
    if all(len(values) == 1 for values in series):
        return last
    return f"{np.mean([values[0] for values in series]):.1%} → {last}"


def _spread(values: Sequence[float], show: Callable[[float], str] = show_number) -> str:
    if len(values) < 2:
        return "".join(map(show, values))
    return f"{show(statistics.mean(values))} ± {show(statistics.stdev(values))}"
