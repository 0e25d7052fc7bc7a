"""Calls a reward function as TRL does, and checks what it returns."""

import asyncio
import inspect
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from geopo.errors import GeopoError
from geopo.user_code import (
    describe,
    existing_file,
    file_of,
    load_object,
    module_name,
    parameters_of,
)

# What a function is given beside the problems' columns.
GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class RewardFunction:
    def __init__(self, name: str, function: Callable[..., Any], file: Path | None = None):
        self.name, self._function, self._file = name, function, file
        self._module = sys.modules.get(module_name(file)) if file else None
        parameters = parameters_of(function).values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = {p.name for p in named}
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.columns = [p.name for p in named if p.default is p.empty and p.name not in GIVEN]
        if {"completion", "response"} & set(self.columns) and "completions" not in self._named:
            raise GeopoError(
                f"The reward {name} must take a batch: f(prompts, completions, **columns)."
            )
        self.is_async = inspect.iscoroutinefunction(function)
        # Only the main thread may set an alarm, as math-verify's own timeout does.
        self.may_use_signals = file is not None and (
            "math_verify" in sys.modules
            or bool(re.search(rb"(?:import|from) (?:signal|math_verify)\b", file.read_bytes()))
        )

    @classmethod
    def from_file(cls, reference: str) -> RewardFunction:
        return cls(reference, load_object(reference), existing_file(file_of(reference)))

    def __call__(self, arguments: dict[str, Any], loop: asyncio.Runner) -> np.ndarray:
        count = len(arguments["completions"])
        if not count:
            return np.empty(0)
        if self._module:  # Pickle looks there, and another reward may have loaded the file since.
            sys.modules[self._module.__name__] = self._module
        arguments = {column: [None] * count for column in self.columns} | arguments
        if not self._takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._named}
        try:
            values = self._function(**arguments)
            if inspect.iscoroutine(values):
                values = loop.run(values)
        except (Exception, SystemExit) as error:
            if self._file is None:
                raise
            cause = describe(error, str(self._file))
            if "main thread" in cause:
                cause += ". Set reward.overlap=False"
            raise GeopoError(f"The reward {self.name} raised {cause}.") from error
        return self._checked(values, count)

    def _checked(self, values: Any, count: int) -> np.ndarray:
        if hasattr(values, "tolist"):
            values = values.tolist()
        if not isinstance(values, list | tuple):
            raise self._returned(f"{type(values).__name__}, not a list of {count} rewards")
        if len(values) != count:
            raise self._returned(f"{len(values)} rewards for {count} completions")
        rewards = np.empty(count)
        for index, value in enumerate(values):
            try:
                is_number = value is None or not math.isinf(value)
            except TypeError, ValueError, OverflowError:
                is_number = False
            if not is_number:
                raise self._returned(f"{value!r:.40} at index {index}, not a finite number or None")
            rewards[index] = math.nan if value is None else float(value)
        return rewards

    def _returned(self, what: str) -> GeopoError:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        place = f" (line {code.co_firstlineno})" if code else ""
        return GeopoError(f"The reward {self.name}{place} returned {what}.")
