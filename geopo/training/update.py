"""Turns one scored rollout into optimizer updates."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from geopo import hosts, sharding
from geopo.forest import Forest
from geopo.ladder import rung
from geopo.models.decoder import Decoder, Params
from geopo.models.lora import Base
from geopo.models.scoring import Scorer, needs_remat, row_lengths
from geopo.objectives import Objective, Rollout
from geopo.packing import Packed, pack
from geopo.settings import Settings
from geopo.training.gradient import UnitInputs, add_gradient, score, zero_gradient
from geopo.training.optimizer import Optimizer, TrainState
from geopo.training.profiling import forward_flops

_norm = jax.jit(optax.tree.norm)


@partial(jax.jit, static_argnums=0)
def _prepare(objective: Objective, rollout: Rollout) -> Any:
    return objective.prepare(rollout)


@partial(jax.jit, static_argnums=0)
def _shares(objective: Objective, lengths: Any, constants: Any) -> jax.Array:
    return objective.shares(lengths, constants)


@dataclass
class Prepared:
    """A rollout with everything that stays fixed across its updates. Arrays run over units."""

    forest: Forest
    minibatches: list[np.ndarray]
    lengths: np.ndarray
    groups: np.ndarray
    inputs: UnitInputs
    first_gives_old: bool  # the first mini-batch takes π_old from its own pass
    metrics: dict[str, float]


class Updater:
    """Its methods take the weights that are trained: with a `base`, only the adapters."""

    def __init__(
        self,
        decoder: Decoder,
        objective: Objective,
        settings: Settings,
        reference: Params | None,
        base: Base | None = None,
    ):
        self.objective, self.settings, self.reference = objective, settings, reference
        self.mesh, self.base = decoder.mesh, base
        self.scorer = Scorer(decoder, settings.rollout.temperature, objective.needs_entropy)
        self.flops = 0.0  # that the passes since the latest `prepare` needed
        self._free_bytes = sharding.least_free_bytes(self.mesh)

    def whole(self, params: Params) -> Params:
        """The policy's weights, as the decoder takes them."""
        return self.base.adapted(params) if self.base else params

    def update(
        self, optimizer: Optimizer, state: TrainState, prepared: Prepared, step: int
    ) -> tuple[TrainState, dict[str, float]]:
        """Runs every update of a rollout. `state` is used up."""
        schedule = prepared.minibatches * self.settings.train.epochs
        sums: dict[str, Any] = defaultdict(lambda: np.zeros(2))
        trained, skipped = set(), 0
        for number, units in enumerate(schedule):
            gradient, loss, fractions = self.gradient(state.params, prepared, units, number == 0)
            trained.update(prepared.groups[self._live(prepared, units, number == 0)].tolist())
            norm = float(_norm(gradient))
            rate = optimizer.learning_rate(step, number / len(schedule))
            if math.isfinite(loss + norm):
                state = optimizer.apply(state, gradient, rate)
                fractions.update(loss=(loss, 1), grad_norm=(norm, 1), learning_rate=(rate, 1))
                for name, fraction in fractions.items():
                    sums[name] += fraction
            else:
                skipped += 1
            del gradient
        metrics = {"loss": math.nan, "grad_norm": math.nan}
        metrics |= {name: total / count for name, (total, count) in sums.items() if count}
        metrics |= prepared.metrics
        metrics |= {"groups/trained": len(trained), "updates/non_finite": skipped}
        return jax.block_until_ready(state), metrics

    def prepare(self, params: Params, forest: Forest, step: int) -> Prepared:
        """Fixes π_old, π₀ and the objective's constants, before the weights first change."""
        objective, units, params = self.objective, forest.units, self.whole(params)
        count, self.flops = rung(len(units), 8), 0.0

        def padded(values: Any, fill: float, dtype: Any) -> np.ndarray:
            return np.array([*values, *[fill] * (count - len(units))], dtype)

        lengths = padded(forest.unit_lengths(), 0, np.int32)
        width = rung(int(lengths.max()), self.settings.segment_tokens)
        groups = padded(np.unique([u.group for u in units], return_inverse=True)[1], 0, np.int32)
        sampled = np.zeros((count, width), np.float32)
        for row, unit in zip(sampled, units, strict=False):
            logp = [value for i in unit.nodes for value in forest.nodes[i].logp]
            row[: len(logp)] = logp
        prompts = np.array([unit.prompt for unit in units])
        shares = np.array_split(np.unique(prompts), self.settings.train.updates)
        minibatches = [np.flatnonzero(np.isin(prompts, share)) for share in shares if len(share)]

        # In bfloat16 the sampler's log-probabilities are too far off for a narrow clip.
        rescore = self.scorer.decoder.dtype != jnp.float32 or not objective.uses_rewards
        score_first = objective.needs_values or (
            rescore and (objective.prepare_reads_logp or self.settings.train.epochs > 1)
        )
        old = self._score(params, forest, minibatches, sampled) if score_first else {}
        old_logp, ref_logp = old.get("logp", sampled), None
        if self.reference is not None:
            ref_logp = self._score(self.reference, forest, minibatches, sampled)["logp"]

        by_group = self.settings.credit.name == "group"
        credit = padded([u.reward if by_group else u.advantage for u in units], np.nan, np.float32)
        rollout: Any = {"rewards": None, "rewards" if by_group else "advantages": credit}
        rollout |= {"groups": groups, "mask": np.arange(width) < lengths[:, None], "step": step}
        rollout |= {"old_logp": old_logp, "ref_logp": ref_logp, "old_values": old.get("values")}
        # A GPU's sums may round differently on each host, and a 0 here decides the packing.
        constants, measured = hosts.from_first(_prepare(objective, Rollout(**rollout)))
        metrics = {name: float(value) for name, value in measured.items()}
        if ref_logp is not None and objective.uses_rewards:
            metrics |= _kl_metrics(old_logp, ref_logp, lengths)

        inputs = UnitInputs(None, constants, sampled, old_logp, ref_logp)
        rescore &= not score_first
        prepared = Prepared(forest, minibatches, lengths, groups, inputs, rescore, metrics)
        if rescore and len(minibatches) > 1 and (objective.uses_rewards or objective.kl):
            later = [self._live(prepared, batch, False) for batch in minibatches[1:]]
            prepared.inputs = inputs._replace(
                old_logp=self._score(params, forest, later, sampled)["logp"]
            )
        return prepared

    def gradient(
        self, params: Params, prepared: Prepared, units: np.ndarray, first: bool
    ) -> tuple[Params, float, dict[str, Any]]:
        """One mini-batch's gradient, loss and metrics, summed over its micro-batches."""
        objective, inputs, forest = self.objective, prepared.inputs, prepared.forest
        live = self._live(prepared, units, first)
        if objective.needs_pairing:
            logp = self._score(self.whole(params), forest, [live], inputs.old_logp)["logp"]
            constants = objective.pair(inputs.constants, (logp - inputs.ref_logp).sum(-1))
            inputs = inputs._replace(constants=jax.device_get(constants))
        lengths = np.zeros_like(prepared.lengths)
        lengths[units] = prepared.lengths[units]
        inputs = inputs._replace(shares=np.asarray(_shares(objective, lengths, inputs.constants)))

        gradient, outputs = zero_gradient(params, self.mesh), []
        # The backward pass is worth two forward ones, or one where the base is frozen.
        self._count_flops(forest, live, 2 if self.base else 3)
        for packed in self._pack(forest, live, inputs.old_logp.shape[1]):
            batch = packed, jax.tree.map(lambda array, at=packed.units: array[at], inputs)
            gradient, output = add_gradient(
                replace(self.scorer, remat=self._remat(packed)),
                objective,
                params,
                gradient,
                *sharding.put_rows(batch, self.mesh),
                first and prepared.first_gives_old,
                self.base,
            )
            outputs.append(output)
        loss, fractions = 0.0, {}
        if outputs:
            loss, fractions = jax.tree.map(lambda *xs: float(sum(xs)), *jax.device_get(outputs))
        if not objective.uses_rewards:
            fractions.pop("abs_log_ratio", None)  # nothing was sampled, so there is no ratio
        if not (first and objective.uses_rewards):
            fractions.pop("sampler_gap", None)
        return gradient, loss, fractions

    def _live(self, prepared: Prepared, units: np.ndarray, first: bool) -> np.ndarray:
        """The units that can change the loss or its gradient. Denominators count the others too."""
        silent = np.asarray(self.objective.silent(prepared.inputs.constants, first))
        return units[~silent[units] & (prepared.lengths[units] > 0)]

    def _pack(self, forest: Forest, units: np.ndarray, width: int) -> list[Packed]:
        rows, lengths = sharding.row_count(self.mesh), row_lengths(self.settings.train, self.mesh)
        return pack(forest, units.tolist(), rows, lengths, width)

    def _count_flops(self, forest: Forest, units: np.ndarray, passes: int) -> None:
        nodes = [forest.nodes[i] for i in forest.context(units.tolist())]
        predicted = sum(len(forest.nodes[i].tokens) for u in units for i in forest.units[u].nodes)
        self.flops += passes * forward_flops(self.scorer.decoder.architecture, nodes, predicted)

    def _score(
        self, params: Params, forest: Forest, minibatches: Sequence[np.ndarray], others: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Scores of these units, laid over a copy of `others`."""
        width, scorer = others.shape[1], replace(self.scorer, entropy=False)
        batches = []
        for units in minibatches:
            self._count_flops(forest, units, 1)
            batches += self._pack(forest, units, width)
        scores: dict[str, np.ndarray] = defaultdict(others.copy)
        for packed in batches:
            output = jax.device_get(
                score(scorer, params, sharding.put_rows(packed, self.mesh), width)
            )
            real = packed.lengths.ravel() > 0
            for name, values in output.items():
                scores[name][packed.units.ravel()[real]] = values[real]
        return scores

    def _remat(self, packed: Packed) -> bool:
        tokens = packed.tokens.shape[1]
        return needs_remat(self.settings.train, self.scorer.decoder, tokens, self._free_bytes)


def _kl_metrics(
    old_logp: np.ndarray, ref_logp: np.ndarray, lengths: np.ndarray
) -> dict[str, float]:
    """KL(π_old ‖ π₀), estimated from the rollout's own samples: per token, and per unit."""
    d = np.clip(ref_logp.astype(float) - old_logp, -20, 20)
    total = np.sum(np.expm1(d) - d)
    return {"kl": total / lengths.sum(), "kl/unit": -d.sum() / np.count_nonzero(lengths)}
