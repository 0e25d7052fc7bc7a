"""Rotary position embeddings: default, linear, Llama 3 and YaRN."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geopo.errors import GeopoError

Rotation = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float = 1.0

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], head_size: int) -> Rope:
        """From a Hugging Face config's `rope_parameters`."""
        if parameters.get("partial_rotary_factor", 1.0) != 1.0:
            raise GeopoError("The RoPE setting partial_rotary_factor is not supported.")
        theta = parameters["rope_theta"]
        plain = theta ** -(np.arange(0, head_size, 2) / head_size)
        kind, gain = parameters["rope_type"], 1.0
        if kind == "default":
            return cls(tuple(plain))
        # Each scaling slows some share of every frequency by `factor`.
        if kind == "linear":
            slowed = np.ones_like(plain)
        elif kind == "llama3":
            turns = parameters["original_max_position_embeddings"] * plain / (2 * math.pi)
            bounds = parameters["low_freq_factor"], parameters["high_freq_factor"]
            slowed = np.interp(turns, bounds, (1, 0))
        else:
            slowed, gain = _yarn_ramp(parameters, head_size), _yarn_gain(parameters)
        return cls(tuple(plain * (1 - slowed + slowed / parameters["factor"])), gain)

    def at(self, positions: jax.Array) -> Rotation:
        angles = positions[..., None, None] * jnp.asarray(self.frequencies, jnp.float32)
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Turns [..., heads, head_size] by its positions' angles."""
    cos, sin = rotation
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _yarn_ramp(parameters: Mapping[str, Any], head_size: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        wavelengths = parameters["original_max_position_embeddings"] / (times * 2 * math.pi)
        return head_size / 2 * math.log(wavelengths, parameters["rope_theta"])

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_gain(parameters: Mapping[str, Any]) -> float:
    def gain(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(parameters["factor"], 1))

    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return gain(parameters["mscale"]) / gain(parameters["mscale_all_dim"])
    return gain(1)
