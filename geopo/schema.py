"""Checks plain config values against the declarations in `settings`."""

import dataclasses
import json
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

from geopo.errors import GeopoError, unknown
from geopo.settings import Rule, Settings, SweepSettings

TYPE_NAMES = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}


class Key(NamedTuple):
    kind: Any
    default: Any
    meaning: str
    rule: Rule | None
    free: bool


def _declared(section: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for field in dataclasses.fields(section):
        default = getattr(section, field.name)
        if dataclasses.is_dataclass(default):
            yield from _declared(default, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, Key(field.type, default, **field.metadata)


KEYS = dict(_declared(Settings())) | dict(_declared(SweepSettings(), "sweep."))


def build(values: Any, section: Any = Settings, prefix: str = "") -> Any:
    """Typed settings from nested dicts. Keys that are left out keep their defaults."""
    if not isinstance(values, Mapping):
        raise GeopoError(f"{prefix[:-1]} is a section of keys, and cannot be {values!r}.")
    kinds = {field.name: field.type for field in dataclasses.fields(section)}
    checked = {}
    for name, value in values.items():
        path = prefix + name
        if path == "sweep":  # it says which runs to make, and is no part of any
            continue
        if name not in kinds:
            raise unknown("config key", path, [*KEYS, *(prefix + known for known in kinds)])
        if dataclasses.is_dataclass(kinds[name]):
            checked[name] = build(value, kinds[name], f"{path}.")
        else:
            checked[name] = _check(path, value, KEYS[path].kind, KEYS[path].rule)
    return section(**checked)


def as_saved(settings: Settings) -> dict[str, Any]:
    """The nested values as they are read back from JSON, with lists for tuples."""
    return json.loads(json.dumps(dataclasses.asdict(settings)))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value})
    return flat


def _check(path: str, value: Any, kind: Any, rule: Rule | None) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is tuple:
        value = _plain(value)
        many = value if isinstance(value, list | tuple) else () if value in ("", None) else (value,)
        return tuple(_check(path, one, arguments[0], rule) for one in many)
    if origin is Literal:
        if value not in arguments:
            raise unknown(path, str(value), arguments)
        return value
    if origin is dict:
        if not isinstance(value, Mapping):
            raise GeopoError(f"{path} must be a dict, not {value!r}.")
        return {name: _plain(entry) for name, entry in value.items()}
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and kind in (int, float):
        fits = math.isfinite(value) and (kind is float or value == int(value))
    else:
        fits = type(value) is kind or (kind is bool and value in (0, 1))
    if not fits:
        raise GeopoError(f"{path} must be {TYPE_NAMES[kind]}, not {value!r}.")
    if rule and not rule[0](kind(value)):
        raise GeopoError(f"{path} must be {rule[1]}, not {value!r}.")
    return kind(value)


def _plain(value: Any) -> Any:
    """Ranges, sets and NumPy's values, in forms that JSON can save."""
    if isinstance(value, range | set):
        return sorted(value) if isinstance(value, set) else list(value)
    return value.tolist() if hasattr(value, "tolist") else value
