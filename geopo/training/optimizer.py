"""AdamW with clipping and a schedule, on sharded float32 weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from geopo import sharding
from geopo.models.decoder import Params
from geopo.settings import OptimizerSettings


@flax.struct.dataclass
class TrainState:
    params: Params
    moments: Any


@dataclass(frozen=True)
class Optimizer:
    settings: OptimizerSettings
    mesh: Mesh
    horizon: int  # in steps

    def learning_rate(self, step: int, progress: float) -> float:
        """The rate in a step, counted from 1, of whose updates the share `progress` is done."""
        settings, time = self.settings, step - 1 + progress
        peak, warmup = settings.learning_rate, settings.warmup_steps
        if time < warmup:
            # It starts above 0, or the first rollout's only update would be wasted.
            return float(optax.linear_schedule(peak / (warmup + 1), peak, warmup)(time))
        span = max(self.horizon - warmup, 1)
        schedule = {
            "constant": optax.constant_schedule(peak),
            "linear": optax.linear_schedule(peak, peak * settings.final_fraction, span),
            "cosine": optax.cosine_decay_schedule(peak, span, settings.final_fraction),
        }[settings.schedule]
        return float(schedule(time - warmup))

    def start(self, params: Params) -> TrainState:
        layout = sharding.weight_shardings(self.moment_shapes(params), self.mesh)
        init = jax.jit(self._transformation(0.0).init, out_shardings=layout)
        return TrainState(params, init(params))

    def moment_shapes(self, params: Params) -> Any:
        shapes = jax.eval_shape(self._transformation(0.0).init, params)
        return sharding.sharded_shapes(shapes, self.mesh)

    @partial(jax.jit, static_argnums=0, donate_argnums=1)
    def apply(self, state: TrainState, gradient: Params, learning_rate: Any) -> TrainState:
        transformation = self._transformation(learning_rate)
        changes, moments = transformation.update(gradient, state.moments, state.params)
        state = TrainState(optax.apply_updates(state.params, changes), moments)
        return sharding.constrain_weights(state, self.mesh)

    def _transformation(self, learning_rate: Any) -> optax.GradientTransformation:
        settings = self.settings

        def clip(gradient: Any, _: Any) -> Any:
            # optax's own divides each entry, and XLA then holds a second gradient.
            factor = (settings.clip_norm or float("inf")) / optax.tree.norm(gradient)
            return optax.tree.scale(jnp.minimum(factor, 1), gradient)

        adamw = optax.adamw(
            learning_rate,
            settings.b1,
            settings.b2,
            settings.eps,
            weight_decay=settings.weight_decay,
            mask=_matrices,
        )
        return optax.chain(optax.stateless(clip), adamw)


def _matrices(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("scale", "bias"), params)
