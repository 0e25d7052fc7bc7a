"""Keeps a second process out of a live work folder, and lets a restart in after a kill.

The holder renews a lease, which works on any store and between machines. On a disk it also holds a
`flock`, with which the kernel answers at once for the processes of one machine.
"""

import fcntl
import os
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from geopo.errors import GeopoError
from geopo.storage import reporting
from geopo.workdir import Workdir

LOCK, LEASE = ".lock", ".lease"
BEAT_SECONDS = 3.0
LEASE_SECONDS = 20.0  # A holder that is silent for this long counts as dead.
REQUEST_SECONDS = 60.0

# A forked child shares its parent's `flock`, and might outlive it.
_locked_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [file.close() for file in _locked_files])


@contextmanager
def claim(workdir: Workdir) -> Iterator[None]:
    """Makes this process the folder's only writer. It leaves no file or folder of its own."""
    workdir.refuse_file()
    with ExitStack() as stack:
        with reporting("write", workdir.path):
            alone_here = workdir.is_local and _lock(Path(workdir.path), stack)
            lease = _Lease(workdir)
            lease.take(alone_here)
        stack.callback(lease.release)
        stack.enter_context(workdir.guarded(lease.check))
        stack.enter_context(workdir.batching())
        stack.enter_context(lease.renewing())
        yield


def _lock(folder: Path, stack: ExitStack) -> bool:
    """Whether the file system has locks. Lustre and NFS may be mounted without."""
    stack.callback(_remove_empty, [path for path in (folder, *folder.parents) if not path.exists()])
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(open(folder / LOCK, "ab"))  # noqa: SIM115
        _locked_files.add(file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUse.by(folder, "another process") from None
        except OSError:
            return False
        with suppress(FileNotFoundError):  # its holder may just have removed it
            if os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
                return True


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


class InUse(GeopoError):
    @classmethod
    def by(cls, folder: Any, holder: str) -> InUse:
        return cls(f"{folder} is in use by {holder}. Stop it, or choose another folder.")


class _Lease:
    """A file that is only ever written on condition that nobody else has since it was read."""

    def __init__(self, workdir: Workdir):
        import tensorstore

        context = {"file_io_locking": {"mode": "none"}, "file_io_sync": False}
        self._store = tensorstore.KvStore.open(
            workdir.kvstore(), context=tensorstore.Context(context)
        ).result()
        self._workdir, self._mutex = workdir, threading.Lock()
        self._machine = f" on {socket.gethostname()}\n".encode()
        self._name = f"process {os.getpid()}".encode() + self._machine + uuid.uuid4().hex.encode()
        self._renewed = 0.0

    def take(self, alone_here: bool) -> None:
        """Watches for a heartbeat, so that no two machines' clocks need agree."""
        first = seen = self._read()
        deadline = time.monotonic() + LEASE_SECONDS
        is_dead = alone_here and self._machine in seen.value
        while seen.state == "value" and not is_dead:
            is_dead = time.monotonic() > deadline
            time.sleep(BEAT_SECONDS / 6)
            seen = self._read()
            if seen.state == "value" and seen.stamp.generation != first.stamp.generation:
                raise InUse.by(self._workdir.path, seen.value.decode().partition("\n")[0])
        if not self._replace(seen):
            raise InUse.by(self._workdir.path, "another process")

    def check(self) -> None:
        """Raises unless the folder stays ours for long enough to write to it."""
        # By the wall clock, which goes on while a machine sleeps.
        if abs(time.time() - self._renewed) > LEASE_SECONDS / 2:
            self._renew()

    @contextmanager
    def renewing(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(BEAT_SECONDS):
                with suppress(GeopoError):  # `check` reports a failure that lasts
                    self._renew()

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def release(self) -> None:
        with suppress(OSError, ValueError):  # it runs out by itself
            if (seen := self._read()).value == self._name:
                if self._workdir.is_local:
                    (self._workdir.path / LOCK).unlink(missing_ok=True)
                self._write(None, seen)

    def _renew(self) -> None:
        with self._mutex, reporting("write", self._workdir.path):
            seen = self._read()
            if seen.value != self._name or not self._replace(seen):
                self._renewed = 0.0
                raise GeopoError(
                    f"{self._workdir.path} was removed or taken over by another process, "
                    "so this one stops."
                )

    def _replace(self, seen: Any) -> bool:
        started = time.time()
        # A write whose answer was lost is sent again, and then fails its own condition.
        if is_ours := self._write(self._name, seen) or self._read().value == self._name:
            self._renewed = started
        return is_ours

    def _read(self) -> Any:
        return self._store.read(LEASE).result(REQUEST_SECONDS)

    def _write(self, content: bytes | None, seen: Any) -> bool:
        written = self._store.write(LEASE, content, if_equal=seen.stamp.generation)
        return bool(written.result(REQUEST_SECONDS).generation)
