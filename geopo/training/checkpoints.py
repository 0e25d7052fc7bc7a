"""Saves and restores a run with Orbax. Every host takes part."""

import logging
import math
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from typing import Any

import jax
from etils import epy

from geopo.errors import GeopoError
from geopo.settings import CheckpointSettings
from geopo.storage import reporting
from geopo.training.optimizer import TrainState
from geopo.training.saved import best_step
from geopo.workdir import CHECKPOINTS, FORMAT_VERSION, METRICS, MODEL, Workdir

with epy.lazy_imports():  # it takes seconds, which the first step need not wait for
    import orbax.checkpoint as ocp
    import tensorstore

# Weights are stored in pieces of at most this size, so that a few layers can be read alone.
CHUNK_BYTES = 2**26


@dataclass(frozen=True)
class Position:
    """All that a run remembers beside its arrays. Randomness and schedules follow from it."""

    step: int = 0
    problems: int = 0  # how many have been taken from the stream
    tokens: int = 0  # how many have been sampled


class Checkpoints:
    """Prunes by itself, since Orbax's manager leaves a half-deleted folder looking whole."""

    def __init__(self, workdir: Workdir, settings: CheckpointSettings = CheckpointSettings()):  # noqa: B008
        self.workdir, self.settings = workdir, settings
        self._saving: Future[None] | None = None
        self._open = ExitStack()

    @cached_property
    def _scores(self) -> dict[int, float | None]:
        """By saved step. Every host keeps its own, so that they agree while a save is under way."""
        return self.workdir.checkpoint_scores(self.settings.best)

    @cached_property
    def _writer(self) -> Any:
        options = ocp.AsyncOptions(post_finalization_callback=self._before_commit)
        writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        _silence_failed_threads()
        self._open.enter_context(self.workdir.guarded(self.check))
        return writer

    def is_best(self, score: float | None) -> bool:
        """Whether this value of the metric `checkpoint.best` beats that of every checkpoint."""
        if score is None or not math.isfinite(score):
            return False
        return all(other is None or score > other for other in self._scores.values())

    def save(self, state: TrainState, position: Position, score: float | None = None) -> None:
        """Returns once the arrays are copied. They are written in the background, atomically.

        Log the step first: after a restart, scores are read from the metrics.
        """
        self._wait()
        step = position.step
        was_saved = step in self._scores
        if score is not None and math.isfinite(score):
            self._scores[step] = score
        self._scores.setdefault(step, None)
        if was_saved:  # a run can stop between a step and its evaluation
            return
        chunks = ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=(0,))
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(
                state.params, jax.tree.map(lambda _: chunks, state.params)
            ),
            moments=ocp.args.StandardSave(state.moments),
            position=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **asdict(position)}),
        )
        if jax.process_index() == 0 and not self._saving:
            self.workdir.remove_checkpoints()  # what an earlier kill left
        with reporting("save", self._path(step)):
            self._writer.save(self._path(step), items, force=True)
        thread = ThreadPoolExecutor(1)
        self._saving = thread.submit(self._finish, step)
        thread.shutdown(wait=False)

    def check(self) -> None:
        """Raises if a save has failed. So does the next write to the work folder."""
        if (saving := self._saving) and saving.done():
            saving.result()

    def close(self) -> None:
        """Waits for a save that is under way."""
        with self._open:
            self._wait()

    def _wait(self) -> None:
        if self._saving:
            self._saving.result()

    def _before_commit(self) -> None:
        self.workdir.check()
        self.workdir.flush()  # a resume needs the metrics of every step up to its own
        self.workdir.sync(METRICS, f"{MODEL}/*", f"{CHECKPOINTS}/*.orbax-checkpoint-tmp*/**/*")

    def _finish(self, step: int) -> None:
        is_first = jax.process_index() == 0
        try:
            with reporting("save", self._path(step)):
                self._writer.wait_until_finished()
        except GeopoError as error:
            if is_first:
                with suppress(GeopoError):
                    self.workdir.remove_checkpoints()  # a full disk gets most of its room back
            raise GeopoError(f"{str(error).rstrip('.')}. Earlier checkpoints are whole.") from error
        if is_first:
            self.workdir.sync(CHECKPOINTS)
            self.workdir.remove_checkpoints(self._outdated())

    def _outdated(self) -> list[int]:
        keep, milestones = self.settings.keep, self.settings.milestones
        best = best_step(self._scores)
        older = self.workdir.checkpoint_steps()[:-keep] if keep else []
        return [step for step in older if step != best and (not milestones or step % milestones)]

    def _path(self, step: int) -> Any:
        return self.workdir.path / CHECKPOINTS / str(step)

    def restore(self, step: int, item: str, like: Any) -> Any:
        """`params` or `moments`, laid out on any mesh as the arrays or shapes in `like` are."""
        path = self._path(step) / item
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, like)
        layouts = ocp.checkpoint_utils.construct_restore_args(shapes)
        with reporting("restore", path):
            return ocp.PyTreeCheckpointer().restore(
                path, ocp.args.PyTreeRestore(shapes, layouts, partial_restore=True)
            )

    def weights_on_disk(self, step: int) -> dict[str, Any]:
        """The weights as arrays that are read only when a slice of one is given to NumPy."""
        path = self._path(step) / "params"
        base = self.workdir.kvstore(f"{CHECKPOINTS}/{step}/params")

        def open_array(stored: Any) -> Any:
            store = {"driver": "ocdbt", "base": base, "path": stored.name}
            # If a live run prunes the checkpoint meanwhile, its weights must not read as zeros.
            array = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
            return tensorstore.open(array, read=True).result()

        with reporting("restore", path):
            return jax.tree.map(open_array, ocp.PyTreeCheckpointHandler().metadata(path).tree)

    def position(self, step: int) -> Position:
        path = self._path(step) / "position"
        with reporting("restore", path):
            saved = ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(path)
        del saved["format_version"]
        return Position(**saved)


@cache
def _silence_failed_threads() -> None:
    """Each thread of a failed save would print a traceback. `check` gives the cause once."""
    usual = sys.unraisablehook

    def hook(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":  # TensorStore's, for each array
            usual(event)

    sys.unraisablehook = hook
    logging.getLogger("absl").addFilter(lambda log: not (log.exc_info and "orbax" in log.pathname))
    # Of several writes that fail at once, Orbax raises the first, and asyncio reports the others.
    with_traceback = logging.Formatter().format
    logging.getLogger("asyncio").addFilter(lambda log: "orbax" not in with_traceback(log))
