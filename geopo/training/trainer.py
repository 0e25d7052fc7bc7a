"""Holds a run's parts and its state, and takes one step."""

import time
from collections import Counter
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geopo import hosts, runtime, sharding
from geopo.errors import GeopoError
from geopo.evaluation.leakage import warn_of_overlap
from geopo.models.decoder import Params
from geopo.models.lora import adapter_shapes, new_adapters
from geopo.models.pretrained import Pretrained
from geopo.objectives import Objective
from geopo.rewards import Rewards
from geopo.rollout.collector import Collector
from geopo.rollout.policy import Policy
from geopo.rollout.referee import open_referee
from geopo.rollout.sampled import Sampled
from geopo.settings import Settings
from geopo.tasks import load_eval, load_train
from geopo.training.bases import SavedBase
from geopo.training.checkpoints import Checkpoints, Position
from geopo.training.forking import first_base, forked_weights
from geopo.training.metrics import rollout_metrics
from geopo.training.optimizer import Optimizer, TrainState
from geopo.training.profiling import forward_flops, matmul_rate
from geopo.training.update import Prepared, Updater
from geopo.training.validation import Validation
from geopo.workdir import Workdir

# A run stops after this many steps in a row from which it could learn nothing.
PATIENCE = 3
# Below this share of merged states, a graph is hardly more than a tree.
FEW_MERGES = 0.01


class Trainer:
    def __init__(
        self,
        settings: Settings,
        objective: Objective,
        horizon: int,
        stack: ExitStack,
        workdir: Workdir | None = None,
    ):
        """Checks all that is quick to check. The policy's weights wait for `load`."""
        stack.callback(runtime.return_freed_memory)
        self.settings, self.objective = settings, objective
        objective.check()
        self.rewards = rewards = open_referee(settings)
        stack.callback(rewards.close)
        columns = rewards.required_columns
        is_graded = objective.uses_rewards or settings.environment.name
        problems = load_train(settings.data, required=columns if is_graded else ("completion",))
        held_out = load_eval(settings.data, required=columns) if settings.eval.every else {}
        if isinstance(rewards, Rewards):
            for graded in (problems if objective.uses_rewards else (), *held_out.values()):
                rewards.check(graded)
        warn_of_overlap(problems, held_out)

        model = Pretrained.open(settings.model.name, settings.model.overrides)
        self.policy = policy = Policy(model, settings)
        self.collector = Collector(settings, objective, policy, problems, rewards)
        self.validation = None
        if held_out and workdir:
            self.validation = Validation(settings, policy, held_out, rewards, workdir)
        self.optimizer = Optimizer(settings.optimizer, policy.decoder.mesh, horizon)
        self.prepared: Prepared | None = None  # the latest step's, if it had anything to train on
        self._flop_rate = policy.decoder.mesh.size * matmul_rate(policy.decoder.dtype)
        self._fruitless = 0
        self._merges: Counter = Counter()

    def load(self, checkpoints: Checkpoints, position: Position) -> None:
        """Takes up the weights of a saved position, or at step 0 the model's or `init_from`'s."""
        settings, model, decoder = self.settings, self.policy.model, self.policy.decoder
        self.position = position
        base, lora, run = None, settings.lora, checkpoints.workdir
        if lora.rank and position.step:
            base = SavedBase.of(run, model, model.name).load(decoder)
        elif lora.rank:
            base = first_base(settings, model, decoder, run)
        if base:
            shapes = adapter_shapes(decoder, lora) | self._value_head()
        else:
            shapes = model.weight_shapes(decoder, jnp.float32) | self._value_head()
        if position.step:
            self.state = TrainState(
                checkpoints.restore(position.step, "params", shapes),
                checkpoints.restore(position.step, "moments", self.optimizer.moment_shapes(shapes)),
            )
        else:
            self.state = self.optimizer.start(self._first_params(shapes))
        if isinstance(self.rewards, Rewards):
            self.rewards.load_models()
        reference = None
        if self.objective.needs_reference or settings.train.log_kl:
            reference = base.weights if base else model.load(decoder, decoder.dtype, settings.seed)
        self.updater = Updater(decoder, self.objective, settings, reference, base)

    @property
    def params(self) -> Params:
        """The whole policy, of which under LoRA the state holds only the adapters."""
        return self.updater.whole(self.state.params)

    def step(self) -> tuple[Sampled, dict[str, Any]]:
        step, started = self.position.step + 1, time.perf_counter()
        sampled, problems = self.collector.collect(self.params, step, self.position.problems)
        row = {"step": step, **rollout_metrics(sampled)}
        if sharding.is_one_cpu(self.policy.decoder.mesh):
            runtime.return_freed_memory()  # The update's arrays are too large for sampling's holes.
        collected = time.perf_counter()
        self.prepared, decoder, tokens = None, self.policy.decoder, sampled.counts["tokens/sampled"]
        flops = forward_flops(decoder.architecture, sampled.forest.nodes if tokens else (), tokens)
        if sampled.forest.units:
            self.prepared = prepared = self.updater.prepare(self.state.params, sampled.forest, step)
            row["time/scoring"] = time.perf_counter() - collected
            self.state, metrics = self.updater.update(self.optimizer, self.state, prepared, step)
            # A user's loss may name its metrics as it likes, but cannot overwrite the rollout's.
            row |= {f"objective/{k}" if k in row else k: v for k, v in metrics.items()}
            flops += self.updater.flops
        else:
            row |= {"loss": np.nan, "grad_norm": np.nan}
        finished = time.perf_counter()
        self.position = Position(step, problems, self.position.tokens + tokens)
        self._watch(sampled, row)
        return sampled, row | {
            "num_tokens": self.position.tokens,
            "time/rollout": collected - started,
            "time/update": finished - collected,
            "step_time": finished - started,
            "time/tokens_per_second": tokens / (finished - started),
            "time/mfu": flops / (finished - started) / self._flop_rate,
        }

    def evaluate(self) -> dict[str, float]:
        assert self.validation
        return self.validation(self.params, self.position.step)

    def _first_params(self, shapes: Params) -> Params:
        settings, model, decoder = self.settings, self.policy.model, self.policy.decoder
        params = self._value_head()
        if settings.lora.rank:
            params |= new_adapters(decoder, settings.lora, settings.seed)
        elif not settings.init_from:
            params |= model.load(decoder, jnp.float32, settings.seed)
        return params | (forked_weights(settings, model, shapes) if settings.init_from else {})

    def _value_head(self) -> Params:
        if not self.objective.needs_values:
            return {}
        head = {"value": np.zeros(self.policy.model.architecture.width, np.float32)}
        return jax.device_put(head, sharding.weight_shardings(head, self.policy.decoder.mesh))

    def _watch(self, sampled: Sampled, row: dict[str, Any]) -> None:
        """Speaks up about a step that went wrong, and stops a run that keeps doing so."""
        trouble, fruitless = None, np.isnan(row["loss"])
        episodes = [response.episode for response in sampled.responses if response.episode]
        if failures := [episode.failure for episode in episodes if episode.failure]:
            cause = Counter(failures).most_common(1)[0][0]
            trouble = f"{len(failures)} of {len(episodes)} episodes failed: {cause}"
            # A lone survivor has nothing to be compared with.
            groups = sampled.rewards_by_prompt().values()
            fruitless |= len(failures) > len(episodes) / 2 and all(len(g) < 2 for g in groups)
        elif not sampled.forest.units:
            cause = "every episode was cut off" if episodes else "no prompt fits"
            if sampled.responses and isinstance(self.rewards, Rewards):
                cause = hosts.gather(self.rewards.why_missing)[-1]  # the last host is never idle
            trouble = f"every reward is missing: {cause}"
        elif row["updates/non_finite"]:
            trouble = "a loss or gradient was not finite, so its update was skipped"
        self._fruitless = self._fruitless + 1 if fruitless else 0
        never_learnt = self._fruitless == row["step"] and (
            not sampled.forest.units or row["step"] == self.settings.steps
        )
        if self._fruitless >= PATIENCE or never_learnt:
            raise GeopoError(f"Stopped at step {row['step']}, since {trouble}.")
        if trouble:
            hosts.say(f"Step {row['step']}: {trouble}.")

        if self.settings.rollout.kind == "graph":
            self._merges.update(sampled.counts)
            merged, states = self._merges["graph/inner_merged"], self._merges["graph/inner_states"]
            if row["step"] in (PATIENCE, self.settings.steps) and merged <= FEW_MERGES * states:
                hosts.say(
                    f"Almost nothing merges ({merged} of {states} inner states), so this run is "
                    "only a tree. Lower graph.threshold, or shorten graph.segment_tokens."
                )
