"""The training loop: rollout, update, evaluate, log, save."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
from ml_collections import ConfigDict

from geopo import hosts, interrupts, lock, out_of_memory, runtime
from geopo.errors import GeopoError, unknown
from geopo.experiment import idle_settings, resolve
from geopo.interrupts import Stopped
from geopo.models.export import small_files
from geopo.objectives import Objective
from geopo.rollout.sampled import Sampled
from geopo.schema import flatten
from geopo.settings import Settings
from geopo.training.checkpoints import Checkpoints, Position
from geopo.training.forking import fork_point
from geopo.training.logs import PENDING, Logs
from geopo.training.profiling import traced
from geopo.training.progress import ProgressDisplay
from geopo.training.saved_rollouts import save_rollout
from geopo.training.trainer import Trainer
from geopo.workdir import RECORD, Workdir

Row = dict[str, Any]


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    on_metrics: Callable[[Row], object] | None = None,
) -> list[Row]:
    """Runs an experiment in a folder, or resumes it there. Returns the rows of `metrics.jsonl`.

    `on_metrics` gets each new row once it is in that file, on the first host.

    Ctrl-C saves the last finished step and raises `KeyboardInterrupt`. SIGTERM saves it too, and
    raises `SystemExit(143)`.
    """
    settings, objective = resolve(config)
    folder = Workdir(workdir)
    runtime.configure()
    with interrupts.listening(), hosts.watched(), ExitStack() as stack:
        # One gather round the whole run, so that it ends in the same way on every host.
        if stop := hosts.gather(_Run(settings, objective, folder, stack, on_metrics).to_the_end)[0]:
            raise Stopped(stop)
    return folder.read_metrics()


class _Run:
    def __init__(
        self,
        settings: Settings,
        objective: Objective,
        folder: Workdir,
        stack: ExitStack,
        on_metrics: Callable[[Row], object] | None,
    ):
        self.settings, self.objective, self.folder, self.stack = settings, objective, folder, stack
        self.on_metrics = on_metrics
        self.saves = settings.checkpoint.saves
        self.checkpoints = Checkpoints(folder, settings.checkpoint)
        self.logs: Logs | None = None  # on the first host
        self.unlogged: Row | None = None  # the row of a finished step, until it is evaluated

    @out_of_memory.explained()
    def to_the_end(self) -> int | None:
        """The signal that stopped the run, if one did."""
        if not hosts.gather(self._start)[0]:
            return None
        signal = None
        with interrupts.held():
            try:
                self._take_steps()
            except Stopped as stop:
                signal = stop.number
                self._save_before_stopping()
        self.checkpoints.close()
        self.folder.flush()
        if signal:
            step = self.trainer.position.step
            fate = "is saved" if self.saves else "is not saved, since checkpoints are off"
            hosts.say(f"Stopped. Step {step} {fate}." if step else "Stopped before the first step.")
        return signal

    def _start(self) -> bool:
        """There is nothing to lose yet, so a stop need not wait for a host that is loading."""
        try:
            interrupts.check()
            return self._load()
        except Stopped as stop:
            hosts.give_up(stop)
            raise

    def _load(self) -> bool:
        """Opens the folder and loads the weights, unless there is nothing left to do."""
        settings, folder = self.settings, self.folder
        hosts.require_same(flatten(asdict(settings)), "config")
        record, saved, rows = hosts.gather(self._inspect)[0]
        position = self.checkpoints.position(saved[-1]) if saved else Position()
        last = rows[-1] if rows else {}
        logged = Position(last.get("step", 0), tokens=last.get("num_tokens", 0))
        if last.pop(PENDING, False):
            self.unlogged = last if logged.step == position.step else None
            logged = position
        # A run that was stopped before its last checkpoint has to do those steps again.
        reached = position if self.saves else logged
        if reached.step and _is_over(settings, reached) and not self.unlogged:
            advice = "Raise steps to go on." if saved else "It saved no checkpoint to go on from."
            hosts.say(f"{folder.path} has finished its {reached.step} steps. {advice}")
            return False
        for note in idle_settings(settings, self.objective):
            hosts.say(note)
        if settings.optimizer.schedule != "constant" and settings.steps > record["horizon"]:
            hosts.say(
                f"The learning rate's schedule ends at step {record['horizon']}, as it was saved."
            )

        if settings.init_from and not saved:  # the source may be live, and save again meanwhile
            settings = replace(settings, init_from=record["forked_from"])
        self.trainer = Trainer(settings, self.objective, record["horizon"], self.stack, folder)
        self._require_best_set()
        if saved:
            hosts.say(f"Resuming after step {position.step}.")
        elif logged.step:
            hosts.say(f"Starting again, since none of the {logged.step} steps has a checkpoint.")
        hosts.gather(lambda: None)  # Orbax would not wait for a host that is still downloading
        self.trainer.load(self.checkpoints, position)
        if self.trainer.validation and not saved:
            self.unlogged = {"step": 0}
        hosts.gather(lambda: self._begin(record))
        if self.saves:
            hosts.gather(self._require_shared_folder)
        self.stack.push(self._await_save)
        shown = settings.log.progress and hosts.is_first()
        self.progress = ProgressDisplay(
            position.step, settings.steps, shown, settings.train.token_budget
        )
        self.stack.enter_context(self.progress)
        self.saved_at, self.has_seen_best = time.monotonic(), False
        return True

    def _inspect(self) -> Any:
        """The record to write, the steps with a checkpoint, and the last row of the metrics."""
        if not hosts.is_first():
            return None
        interrupts.check()
        folder, settings = self.folder, self.settings
        self.stack.enter_context(lock.claim(folder))
        devices = dict(Counter(device.device_kind for device in jax.devices()))
        record = folder.record_for(settings, {"devices": devices, "hosts": jax.process_count()})
        saved = folder.checkpoint_steps()
        if settings.init_from and not saved:
            source, step = fork_point(settings.init_from)
            record["forked_from"] = f"{source.path}@{step}"
        return record, saved, folder.read_metrics()[-1:]

    def _begin(self, record: Row) -> None:
        if hosts.is_first():
            trainer = self.trainer
            self.folder.begin(record, trainer.position.step, small_files(trainer.policy.model))
            self.logs = Logs(self.settings.log, self.folder, record, self.stack)

    def _require_shared_folder(self) -> None:
        if not (self.folder.path / RECORD).exists():
            raise GeopoError(
                f"{self.folder.path} is not the folder that the first host writes. "
                "Use one that all hosts share, such as gs://BUCKET/run."
            )

    def _take_steps(self) -> None:
        self._end_step()
        while not _is_over(self.settings, self.trainer.position):
            step = self.trainer.position.step + 1
            with traced(self.folder, step) if step in self.settings.log.profile else nullcontext():
                sampled, self.unlogged = self.trainer.step()
            hosts.gather(partial(self._keep_responses, sampled))
            self._end_step()

    def _end_step(self) -> None:
        """Evaluates, logs and saves the step that the weights have reached, as each is due."""
        trainer, saving = self.trainer, self.settings.checkpoint
        if row := self.unlogged:
            if trainer.validation and self._is_due(self.settings.eval.every):
                hosts.gather(interrupts.check)
                evaluated = trainer.evaluate()
                hosts.gather(interrupts.check)  # or a grader that the signal killed would count
                row = row | evaluated
            score, age = hosts.gather(lambda: self._log(row))[0]
            self.unlogged = None
            is_due = self._is_due(saving.every) or self._is_due(saving.milestones)
            is_due |= _is_over(self.settings, trainer.position) or 0 < saving.minutes * 60 <= age
            if self.saves and row["step"] and (is_due or self.checkpoints.is_best(score)):
                self.checkpoints.save(trainer.state, trainer.position, score)
                self.saved_at = time.monotonic()
            self._require_best_metric(row)
        hosts.gather(interrupts.check)

    def _log(self, row: Row) -> tuple[float | None, float]:
        """Returns what all hosts must agree on: the row's score, and the age of the last save."""
        self.checkpoints.check()
        if self.logs:
            self.logs.add_metrics(row)
            if self.on_metrics and PENDING not in row:
                self.on_metrics(dict(row))
        self.progress.show(row)
        return row.get(self.settings.checkpoint.best), time.monotonic() - self.saved_at

    def _save_before_stopping(self) -> None:
        if self.saves and self.trainer.position.step:
            if row := self.unlogged:
                hosts.gather(lambda: self._log(row | {PENDING: True}))
            self.checkpoints.save(self.trainer.state, self.trainer.position)

    def _await_save(self, error_type: type | None, *_: Any) -> None:
        """After an error too, but not after a second Ctrl-C."""
        if error_type is not KeyboardInterrupt:
            self.checkpoints.close()

    def _require_best_set(self) -> None:
        name, validation = self.settings.checkpoint.best, self.trainer.validation
        if name.startswith("eval/"):
            if not validation:
                raise GeopoError(f"checkpoint.best={name} needs data.eval and eval.every.")
            if not name.startswith(tuple(f"eval/{one}/" for one in validation.sets)):
                metric = name.rpartition("/")[2]
                known = [f"eval/{one}/{metric}" for one in validation.sets]
                raise unknown("checkpoint.best", name, known)

    def _require_best_metric(self, row: Row) -> None:
        """Goes by the first row that would hold it: an evaluation's, or else an update's."""
        name = self.settings.checkpoint.best
        self.has_seen_best |= not name or name in row
        if name.startswith("eval/"):
            would_hold = any(key.startswith("eval/") for key in row)
        else:
            would_hold = "learning_rate" in row
        if would_hold and not self.has_seen_best:
            raise unknown("checkpoint.best", name, row)

    def _keep_responses(self, sampled: Sampled) -> None:
        if not (logs := self.logs):
            return
        settings, trainer, step = self.settings, self.trainer, self.trainer.position.step
        if self._is_due(settings.log.samples_every):
            logs.add_samples(step, sampled, trainer.collector.encoder.text)
        periods = settings.eval.every, settings.checkpoint.every, settings.steps
        if step == 1 or any(map(self._is_due, periods)):
            logs.add_graphs(step, sampled)
        if self._is_due(settings.log.rollouts_every):
            save_rollout(self.folder, step, sampled, trainer.prepared, settings, self.objective)

    def _is_due(self, every: int) -> bool:
        position = self.trainer.position
        return every > 0 and (position.step % every == 0 or _is_over(self.settings, position))


def _is_over(settings: Settings, position: Position) -> bool:
    return position.step >= settings.steps or 0 < settings.train.token_budget <= position.tokens
