"""Trains runs one after another in a second process, which is replaced if one of them kills it.

The runs share that process's compiled programs. The first process never opens the accelerator.
"""

import contextlib
import dataclasses
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

from geopo import interrupts
from geopo.config import as_config
from geopo.errors import GeopoError, first_line
from geopo.settings import Settings

# Compiled programs are never dropped, and each new objective's take hundreds of memory maps.
RUNS_IN_A_PROCESS = 30
POLL_SECONDS = 0.1
CLOSING_SECONDS = 5  # Python's exit waits for every thread, and a reward's may never return.
# Until a run listens for Ctrl-C, it ends the process without a traceback.
PROGRAM = """
import signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
from geopo.sweeping.worker import serve
serve({descriptor}, {parent})
"""


class Outcome(NamedTuple):
    failure: str = ""
    is_sound: bool = True  # whether its process can be trusted with another run


class Worker:
    """Its process starts when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._runs = 0  # that it has had

    def train(self, settings: Settings, folder: str) -> str:
        """Why the run did not finish, or else ""."""
        if _holds_accelerator():  # as a notebook may, and then no other process can have it
            return _attempt(settings, folder).failure
        outcome = self._ask(self._process or self._start(), settings, folder)
        self._runs += 1
        if not outcome.is_sound or self._runs >= RUNS_IN_A_PROCESS:
            self.close()
        return outcome.failure

    def close(self, patience: float = CLOSING_SECONDS) -> None:
        if process := self._process:
            self._process = None
            self._connection.close()
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(patience)
            finally:
                process.kill()
                process.wait()

    def _start(self) -> subprocess.Popen:
        self._runs = 0
        self._connection, theirs = Pipe()
        program = PROGRAM.format(descriptor=theirs.fileno(), parent=os.getpid())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        return self._process

    def _ask(self, process: subprocess.Popen, settings: Settings, folder: str) -> Outcome:
        try:
            self._connection.send((settings, folder))
            is_told = False
            # A reward's own child may hold the pipe open after the process has died.
            while not self._connection.poll(POLL_SECONDS) and process.poll() is None:
                if interrupts.requested() and not is_told:
                    # Not SIGINT: a terminal has sent it that too, and a second would lose the step.
                    process.terminate()
                    is_told = True
            if self._connection.poll():
                return self._connection.recv()
        except EOFError, OSError:
            pass
        except KeyboardInterrupt:  # the second Ctrl-C
            self.close(patience=0)
            raise
        self.close()
        return Outcome(_death(process.returncode), is_sound=False)


def serve(descriptor: int, parent: int) -> None:
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(_attempt(*connection.recv()))


def _attempt(settings: Settings, folder: str) -> Outcome:
    from geopo.training.loop import train

    try:
        train(as_config(dataclasses.asdict(settings)), folder)
    except GeopoError as error:
        return Outcome(first_line(error))
    except KeyboardInterrupt, SystemExit:
        return Outcome("It was told to stop.", is_sound=False)
    except Exception as error:
        traceback.print_exc()
        return Outcome(f"{type(error).__name__}: {first_line(error)}", is_sound=False)
    finally:
        gc.collect()  # a run's parts refer to each other, and would keep its weights
    return Outcome()


def _holds_accelerator() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(bridge and bridge.backends_are_initialized() and bridge.default_backend() != "cpu")


def _death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "Its process was killed, as one is when memory runs out."
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"Its process ended: {cause}."


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os._exit(1)
