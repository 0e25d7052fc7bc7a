"""Spells a config's `sweep` section out as checked runs. Needs no JAX."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from geopo.config import OWN, SWEPT, with_overrides
from geopo.errors import GeopoError, unknown
from geopo.experiment import require_config, resolve
from geopo.objectives import OBJECTIVES, Objective
from geopo.reporting.runs import MOST_RUNS, flat_config
from geopo.reporting.sweep_files import CURVES, ONE_REWARD
from geopo.reporting.sweep_table import spelt_values
from geopo.schema import as_saved, build, flatten
from geopo.settings import Settings, SweepSettings
from geopo.user_code import names_user_code
from geopo.workdir import as_json

Overrides = Mapping[str, Any]

SHAPES = {"tree": "tree", "graphpo": "graph"}  # Methods that are a rollout under GRPO's loss.
LONGEST_PART, LONGEST_NAME = 48, 180


class Planned(NamedTuple):
    name: str
    method: str
    values: dict[str, Any]  # of the swept settings that apply to it
    settings: Settings
    config: dict[str, Any]  # the same by dotted key, as it will be read back from its folder


class Grid:
    """Each run is the config under `flags`, then its method's overrides, its values and seed."""

    def __init__(self, config: ConfigDict, flags: Overrides):
        require_config(config)
        self._config = config
        # An objective's parameter goes to the methods that have it, whichever the config names.
        self._parameters = {key: value for key, value in flags.items() if _is_parameter(key)}
        self._flags = {key: value for key, value in flags.items() if not _is_parameter(key)}
        base = with_overrides(config, self._flags)
        settings, _ = resolve(base)
        sweep = _sweep_section(base)
        self._objective = base.objective.get("name", "grpo")
        self._methods = sweep.methods or (self._objective,)
        self._own = _by_method(sweep.overrides, self._methods + _sweep_section(config).methods)
        self._swept = {key: _listed(key, value) for key, value in flatten(sweep.settings).items()}
        self._seeds = sweep.seeds or (settings.seed,)
        self._unused = {*self._swept, *self._parameters}
        self._is_named = bool(sweep.methods)

        for key, listed in {"methods": self._methods, "seeds": self._seeds}.items():
            if len(set(listed)) < len(listed):
                raise GeopoError(f"sweep.{key} lists one twice.")
        count = len(self._methods) * len(self._seeds) * math.prod(map(len, self._swept.values()))
        if count > MOST_RUNS:
            raise GeopoError(f"This sweep has {count:,} runs. The limit is {MOST_RUNS:,}.")
        by_name = {run.name: run for method in self._methods for run in self._runs_of(method)}
        # Seed by seed, so that a sweep that is cut short has compared every method.
        self.runs = sorted(by_name.values(), key=lambda run: self._seeds.index(run.settings.seed))
        self.metric = sweep.metric
        self._check()

    def _runs_of(self, method: str) -> Iterator[Planned]:
        own = self._overrides_of(method)
        given = self._flags | own
        _, objective = self._resolve(method, given)
        for choice in itertools.product(*self._swept.values()):
            chosen = dict(zip(self._swept, choice, strict=True))
            kind = {key: chosen[key] for key in {"rollout.kind"} & chosen.keys() - own.keys()}
            shape = self._resolve(method, given | kind)[0].rollout.kind
            parameters, values = (
                {k: v for k, v in part.items() if k not in own and _applies(k, objective, shape)}
                for part in (self._parameters, chosen)
            )
            self._unused -= {*parameters, *values}
            for seed in self._seeds:
                settings, _ = self._resolve(method, given | parameters | values | {"seed": seed})
                yield _planned(method, values, settings)

    def _overrides_of(self, method: str) -> dict[str, Any]:
        own = self._own.get(method, {})
        if not self._is_named:
            return own
        if method in SHAPES:
            name = self._objective if self._objective == "graphpo" else "grpo"
            return {"objective.name": name, "rollout.kind": SHAPES[method]} | own
        if method in OBJECTIVES or names_user_code(method):
            own = {"objective.name": method} | own
        elif not own:
            raise unknown("method", method, {*OBJECTIVES, *SHAPES, *self._own})
        is_shaped = "rollout.kind" in {*self._flags, *self._swept} or "graphpo" in own.values()
        if SHAPES.keys() & set(self._methods) and not is_shaped:
            return {"rollout.kind": "chain"} | own  # or a graph's config would make it GraphPO too
        return own

    def _resolve(self, method: str, overrides: Overrides) -> tuple[Settings, Objective]:
        try:
            return resolve(with_overrides(self._config, overrides))
        except GeopoError as error:
            raise GeopoError(f"In the sweep's {method}: {error}") from error

    def _check(self) -> None:
        if self._unused:
            raise GeopoError(f"{min(self._unused)} applies to none of the sweep's methods.")
        seen: dict[str, str] = {}
        for run in self.runs:
            if (other := seen.setdefault(as_json(run.config), run.name)) != run.name:
                raise GeopoError(f"The sweep's {other} and {run.name} are the same experiment.")
        if self.metric.startswith("eval/"):
            if not all(run.settings.data.eval and run.settings.eval.every for run in self.runs):
                raise GeopoError(f"sweep.metric={self.metric} needs data.eval and eval.every.")
        elif self.metric not in ("", *CURVES) and not ONE_REWARD.fullmatch(self.metric):
            raise unknown("sweep.metric", self.metric, [*CURVES, "eval/SET/pass@1"])


def _sweep_section(config: ConfigDict) -> SweepSettings:
    return build(config.to_dict().get("sweep", {}), SweepSettings, "sweep.")


def _is_parameter(key: str) -> bool:
    return key.startswith("objective.") and key != "objective.name"


def _applies(key: str, objective: Objective, shape: str) -> bool:
    if _is_parameter(key):
        return key.removeprefix("objective.") in objective.parameter_names()
    return shape != "chain" or not key.startswith("graph.")


def _by_method(overrides: Overrides, methods: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """A label may have dots of its own, so the longest one that fits is meant."""
    own: dict[str, dict[str, Any]] = {}
    for path, value in flatten(overrides).items():
        if not (fitting := [method for method in methods if path.startswith(f"{method}.")]):
            raise GeopoError(f"{OWN}.{path} must name one of sweep.methods, and then a key.")
        method = max(fitting, key=len)
        key = path.removeprefix(f"{method}.")
        _refuse_own_axis(f"{OWN}.{path}", key)
        own.setdefault(method, {})[key] = value
    return own


def _listed(key: str, values: Any) -> list[Any]:
    _refuse_own_axis(f"{SWEPT}.{key}", key)
    if key == "objective.name":
        raise GeopoError(f"List objectives in sweep.methods, not in {SWEPT}.{key}.")
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range) or not values:
        raise GeopoError(f"{SWEPT}.{key} must be a list of values, not {values!r}.")
    return list(values)


def _refuse_own_axis(path: str, key: str) -> None:
    if key == "seed":
        raise GeopoError(f"List seeds in sweep.seeds, not in {path}.")
    if key.startswith("sweep."):
        raise GeopoError(f"{path} is no key of a run.")


def _planned(method: str, values: Overrides, settings: Settings) -> Planned:
    config = flat_config({"config": as_saved(settings), "horizon": settings.steps})
    # As they were understood, so that 1 and 1.0 name one folder.
    values = {key: config.get(key, json.loads(as_json(value))) for key, value in values.items()}
    parts = (_safe(part, LONGEST_PART) for part in (method, *spelt_values(values)))
    name = f"{_safe(','.join(parts), LONGEST_NAME)},seed={settings.seed}"
    return Planned(name, method, values, settings, config)


def _safe(text: str, longest: int) -> str:
    """Fit for a folder's name anywhere. Where that loses anything, a digest keeps it distinct."""
    safe = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII).strip("_.-")
    if safe == text and len(text) <= longest:
        return text
    digest = hashlib.blake2b(ascii(text).encode(), digest_size=4).hexdigest()
    return f"{safe[: longest - len(digest) - 1]}_{digest}"
