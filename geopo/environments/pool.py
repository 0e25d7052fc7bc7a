"""Steps environments in worker processes, and replaces a process that hangs or dies."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any

from geopo.environments.worker import STILL_WORKING, Move, Outcome, Traits
from geopo.errors import GeopoError
from geopo.settings import EnvironmentSettings
from geopo.tasks.problems import NO_PROMPT, Required

# Seconds for a further process to import and build. The first, which may index, has no limit.
STARTING = 600
CLOSING = 5
# Each hang costs a whole timeout, so a run gives up after this many if no step has ever worked.
HOPELESS = 8


class Lost(Exception):
    """Why a process gave no reply."""


class Worker:
    """One process, and the thread that waits for it. It starts when it is first needed."""

    def __init__(self, settings: EnvironmentSettings):
        self.settings = settings
        self.thread = ThreadPoolExecutor(1, "geopo-environment")
        self._process: subprocess.Popen | None = None
        self._closed, self._lock = False, threading.Lock()

    def start(self, seconds: float | None) -> Traits:
        self._connection, theirs = Pipe()
        code = (
            f"from geopo.environments.worker import serve; serve({theirs.fileno()}, {os.getpid()})"
        )
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONHASHSEED": "0",  # so that a set is listed in one order in every process
            "JAX_PLATFORMS": "cpu",  # the accelerator is the trainer's
        }
        with theirs, self._lock:
            if self._closed:
                raise Lost("was closed")
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                start_new_session=True,
            )
        settings = self.settings
        return self._exchange((settings.name, settings.options, settings.history), seconds)

    def ask(self, rollout: int, move: Move) -> Outcome:
        if self._process is None:
            self.start(max(STARTING, self.settings.timeout))
        return self._exchange((rollout, move), self.settings.timeout)

    def hang_up(self) -> None:
        """Asks the process to close its environments and exit."""
        self.thread.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            if self._process:
                self._process.send_signal(signal.SIGHUP)

    def _exchange(self, message: Any, seconds: float | None) -> Any:
        try:
            self._connection.send(message)
            while self._connection.poll(seconds):
                reply = self._connection.recv()
                if isinstance(reply, GeopoError):
                    raise reply
                if reply is not STILL_WORKING:
                    return reply
        except EOFError, OSError:
            raise Lost(f"died with status {self.kill(patience=1)}") from None
        self.kill()
        raise Lost(f"gave no reply in {seconds:g} seconds (environment.timeout)")

    def kill(self, patience: float = 0) -> int | None:
        """Ends the process and all that it started. Returns its exit status."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


class Environments:
    """In a run with an environment, this gives the rewards."""

    def __init__(self, settings: EnvironmentSettings):
        self.settings = settings
        self._workers = [Worker(settings) for _ in range(settings.workers)]
        self._rollout, self._lost, self._has_stepped = 0, 0, False
        try:
            self.traits = self._workers[0].start(None)
        except BaseException as error:
            self.close()
            if isinstance(error, Lost):
                raise GeopoError(f"The environment {error} while it was built.") from None
            raise

    @property
    def required_columns(self) -> Required:
        return NO_PROMPT, *self.traits.columns

    def begin_rollout(self) -> None:
        """Lets the workers use the environments of all earlier games again."""
        self._rollout += 1

    def submit(self, lane: int, move: Move) -> Future[Outcome]:
        """The moves of one lane go to one process, which so has their state at hand."""
        worker = self._workers[lane % len(self._workers)]
        return worker.thread.submit(self._ask, worker, self._rollout, move)

    def close(self) -> None:
        deadline = time.monotonic() + CLOSING
        for worker in self._workers:
            worker.hang_up()
        for worker in self._workers:
            worker.kill(patience=max(deadline - time.monotonic(), 0))

    def _ask(self, worker: Worker, rollout: int, move: Move) -> Outcome:
        try:
            outcome = worker.ask(rollout, move)
        except Lost as error:
            outcome = Outcome(failure=f"the environment {error}")
            self._lost += 1
            if not self._has_stepped and self._lost >= max(HOPELESS, len(self._workers)):
                raise GeopoError(
                    f"Stopped, since every episode fails: {outcome.failure}."
                ) from None
        self._has_stepped |= bool(move.actions) and not outcome.failure
        return outcome
