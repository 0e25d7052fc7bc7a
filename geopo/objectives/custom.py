"""Makes an objective of a user's own function, named as `file.py:function`."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any, ClassVar

from etils import epy

from geopo.errors import GeopoError, unknown
from geopo.objectives.advantages import Groups
from geopo.objectives.base import Constants, Losses, Metrics, Objective, Rollout
from geopo.objectives.parameters import as_number, choice, flag, parameter, refusal
from geopo.objectives.ratios import Fraction, Tokens
from geopo.user_code import describe, existing_file, file_of, load_object, parameters_of

with epy.lazy_imports():
    import jax
    import jax.numpy as jnp

INPUTS = ("logp", "old_logp", "ref_logp", "entropy", "mask", "advantages", "rewards", "step")
PLAIN_TYPES = (bool, int, float, str, tuple, list, type(None))


@dataclass(frozen=True, kw_only=True)
class UserObjective(Objective):
    """Calls `function` with the `inputs` and `options` that its signature names."""

    function: ClassVar[Callable[..., Any]]
    inputs: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]]
    file: ClassVar[str]

    advantage: str = choice("standardised", ("standardised", "centred"))
    average: str = choice("units", ("units", "tokens"))

    @property
    def needs_reference(self) -> bool:
        return super().needs_reference or "ref_logp" in self.inputs

    @property
    def needs_entropy(self) -> bool:
        return super().needs_entropy or "entropy" in self.inputs

    def check(self) -> None:
        def loss(logp: jax.Array) -> Any:
            arrays = dict.fromkeys(("old_logp", "mask", "ref_logp", "entropy"), jnp.ones_like(logp))
            return self(logp, rewards=jnp.ones(logp.shape[:2]), **arrays)

        jax.eval_shape(loss, jax.ShapeDtypeStruct((1, 3, 5), jnp.float32))

    def rollout_constants(
        self, rollout: Rollout, groups: Groups, advantages: jax.Array
    ) -> tuple[Constants, Metrics]:
        constants = {"step": jnp.full(len(advantages), rollout.step)}
        if "rewards" in self.inputs:
            assert rollout.rewards is not None
            constants["rewards"] = rollout.rewards
        return constants, {}

    def surrogate(self, tokens: Tokens, constants: Constants) -> Losses:
        # A row of padding holds no step, so it is read from a real unit.
        step = constants["step"][tokens.mask.any(-1).argmax()]
        available = {**tokens._asdict(), **constants, "step": step}
        arguments = {key: available[key] for key in self.inputs}
        arguments.update({key: getattr(self, key) for key in self.options})
        try:
            result = type(self).function(**arguments)
        except Exception as error:
            raise GeopoError(f"{self.name} raised {describe(error, self.file)}") from error
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping):
            raise GeopoError(f"{self.name} must return its metrics as a dict.")
        fractions = {str(key): self._metric(key, value, tokens) for key, value in metrics.items()}
        return self._per_token_or_unit("its losses", losses, tokens), fractions

    def surrogate_is_zero(self, constants: Constants, on_policy: bool) -> bool:
        return False

    def _metric(self, key: str, value: Any, tokens: Tokens) -> Fraction:
        if isinstance(value, int | float) or getattr(value, "shape", None) == ():
            value = jnp.full(len(tokens.mask), value)
        return tokens.fraction(self._per_token_or_unit(f"the metric '{key}'", value, tokens))

    def _per_token_or_unit(self, what: str, value: Any, tokens: Tokens) -> jax.Array:
        shape = getattr(value, "shape", None)
        if shape not in (tokens.mask.shape, tokens.mask.shape[:1]):
            found = type(value).__name__ if shape is None else f"shape {shape}"
            raise GeopoError(
                f"{self.name} must return {what} as [units, tokens] or [units], "
                f"here {tokens.mask.shape} or {tokens.mask.shape[:1]}, but it gave {found}."
            )
        return jnp.asarray(value, tokens.logp.dtype)


def user_objective_class(reference: str) -> type[Objective]:
    """The class for `file.py:function`. It is the same class until the file changes."""
    path = existing_file(file_of(reference))
    return _build_class(reference, path, path.read_bytes())


@functools.cache
def _build_class(reference: str, path: Path, source: bytes) -> type[Objective]:
    function = load_object(reference)
    taken = {*dir(UserObjective), *inspect.get_annotations(UserObjective)}
    inputs, options = [], {}
    for key, argument in parameters_of(function).items():
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            continue
        if key in INPUTS:
            inputs.append(key)
        elif argument.default is argument.empty:
            raise unknown(f"argument of {reference}:", key, INPUTS)
        elif key in taken:
            raise GeopoError(f"{reference} has an argument '{key}', a name geopo uses. Rename it.")
        elif isinstance(argument.default, PLAIN_TYPES):
            options[key] = _parameter_like(argument.default)
    return make_dataclass(
        "UserObjective",
        [(key, Any, field) for key, field in options.items()],
        bases=(UserObjective,),
        namespace={
            "name": reference,
            "function": function,
            "inputs": tuple(inputs),
            "options": tuple(options),
            "file": str(path),
            "takes_advantages": "rewards" not in inputs,
        },
        frozen=True,
        kw_only=True,
    )


def _parameter_like(default: Any) -> Any:
    """A parameter that takes values of its default's kind; any plain value, for None."""
    if isinstance(default, bool):
        return flag(default)

    def convert(name: str, value: Any) -> Any:
        if isinstance(default, int | float) and math.isfinite(default):
            # A default of 0 must not refuse 0.1, and a count must stay an int.
            return as_number(name, value, whole=type(default) is type(value) is int)
        if isinstance(default, str) and not isinstance(value, str):
            raise refusal(name, "text", value)
        if isinstance(default, list | tuple) and not isinstance(value, list | tuple):
            raise refusal(name, "a list", value)
        return _hashable(name, value)

    return parameter(_hashable("", default), convert)


def _hashable(name: str, value: Any) -> Any:
    if isinstance(value, dict | set):
        raise refusal(name, "a number, text or a list", value)
    return tuple(_hashable(name, x) for x in value) if isinstance(value, list | tuple) else value
