"""Loads ml-collections configs, and applies `--config.a.b=value` overrides."""

import ast
import contextlib
import copy
import dataclasses
import json
import os
import pkgutil
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from geopo.errors import GeopoError, unknown
from geopo.objectives import Objective
from geopo.schema import KEYS, flatten
from geopo.settings import Settings, SweepSettings
from geopo.user_code import describe, load_file, names_user_code

# The entries of these two are themselves named by dotted keys.
SWEPT, OWN = "sweep.settings", "sweep.overrides"


def default_config() -> ConfigDict:
    """Every key at its default. `objective` holds only `name` and the parameters that you set."""
    return as_config(dataclasses.asdict(Settings()) | {"sweep": vars(SweepSettings())})


def as_config(values: Mapping[str, Any], convert_dict: bool = True) -> ConfigDict:
    # Dicts under `sweep` stay dicts: a ConfigDict with dotted keys cannot be assigned or copied.
    sections = {
        name: as_config(value, convert_dict=name != "sweep")
        for name, value in values.items()
        if convert_dict and isinstance(value, Mapping)
    }
    # Types are checked when a run starts, so that `0` may become `0.04` and one path several.
    return ConfigDict(
        {**values, **sections}, type_safe=False, convert_dict=convert_dict, allow_dotted_keys=True
    )


def shipped_configs() -> list[str]:
    folders = pkgutil.resolve_name("geopo.configs").__path__
    return [module.name for module in pkgutil.iter_modules(folders)]


def load_config(
    name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """A shipped config by name, or a Python file's `get_config()`, with dotted overrides."""
    return with_overrides(written_config(os.fspath(name)), overrides or {})


def written_config(name: str) -> ConfigDict:
    """As its file made it, so that values derived by `get_ref` can still follow overrides."""
    if names_user_code(name):
        return _run_file(name)
    if name not in shipped_configs():
        raise unknown("config", name, shipped_configs())
    return pkgutil.resolve_name(f"geopo.configs.{name}:get_config")()


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    values = _with_references_updated(config, overrides).to_dict()
    objective = values.setdefault("objective", {"name": "grpo"})
    if not isinstance(objective, dict):
        raise GeopoError("objective is a section of keys. Set config.objective.name.")
    if overrides.get("objective.name", objective.get("name")) != objective.get("name"):
        # The file's parameters were another method's. Only those common to all carry over.
        values["objective"] = {
            k: v for k, v in objective.items() if k in Objective.parameter_names()
        }
    for path, value in overrides.items():
        key = next((key for key in KEYS if f"{path}.".startswith(f"{key}.")), None)
        if key is None or (key != path and not isinstance(KEYS[key].default, dict)):
            raise unknown("config key", path, KEYS)
        if key in (SWEPT, OWN) and key != path:  # the file may have spelt it nested or dotted
            entries = flatten(values.get("sweep", {}).get(key.removeprefix("sweep."), {}))
            path, value = key, entries | flatten({path.removeprefix(f"{key}."): value})
        *parents, last = path.split(".")
        section = values
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[last] = value
    if "rollout.kind" in overrides and values["objective"].get("name") == "graphpo":
        values["objective"]["name"] = "grpo"  # the flag beats the kind that this name implies
    return as_config(values)


def _with_references_updated(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets plain keys in the config itself, so that values derived by `get_ref` follow them."""
    config = copy.deepcopy(config)
    for path, value in overrides.items():
        parent, _, last = path.rpartition(".")
        section = config.get(parent) if parent else config
        if path in KEYS and isinstance(section, ConfigDict) and last in section:
            with contextlib.suppress(TypeError):  # types are checked later, and more leniently
                section[last] = value
    return config


def parse_value(path: str, text: str) -> Any:
    """What the text after `--config.path=` means for that key."""
    if path.startswith(f"{OWN}."):
        return parse_value(path.removeprefix(f"{OWN}.").partition(".")[2], text)
    if path.startswith(f"{SWEPT}."):
        if isinstance(values := _literal(text), list | tuple):
            return values
        return [parse_value(path.removeprefix(f"{SWEPT}."), part) for part in _listed(text)]
    kind = KEYS[path].kind if path in KEYS else None
    if kind is str or path == "objective.name":
        return text
    if kind == tuple[str, ...] and not text.lstrip("([ ").startswith(("'", '"')):
        return _listed(text)
    return _literal(text)


def _listed(text: str) -> tuple[str, ...]:
    listed = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    return tuple(part.strip() for part in listed.split(",") if part.strip())


def _literal(text: str) -> Any:
    for parse in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def _run_file(name: str) -> ConfigDict:
    stem, _, argument = name.rpartition(".py")
    module = load_file(f"{stem}.py")
    if not hasattr(module, "get_config"):
        raise GeopoError(f"{stem}.py has no get_config().")
    try:
        config = module.get_config(argument[1:]) if argument else module.get_config()
    except GeopoError:
        raise
    except Exception as error:
        raise GeopoError(f"get_config raised {describe(error, module.__file__)}") from error
    if not isinstance(config, ConfigDict):
        raise GeopoError(f"get_config in {stem}.py must return a ConfigDict.")
    return config
