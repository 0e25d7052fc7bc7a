"""What the processes of one run need in order to agree with each other.

Hosts wait for each other at JAX's coordination service, and never in a collective. There a wait
has no time limit, holds no device, and can be told that another host has failed.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from geopo import interrupts
from geopo.errors import GeopoError, first_line
from geopo.interrupts import Stopped
from geopo.ladder import rung

HEARTBEAT_SECONDS = 60  # Once a host has been silent for this long, JAX aborts the others.
GRACE_SECONDS = 30  # After a failure, a host that is stuck for this long is ended by force.
POLL_SECONDS = 0.2
FOREVER_MS = 365 * 24 * 3600 * 1000
SMALL_BYTES = 2**12  # Larger results travel between the devices, to spare the coordinator.

_meetings = 0
_news: str | None = None  # The folder of keys that `watched` reads.


def join(coordinator: str | None, hosts: int | None, host_id: int | None) -> None:
    # Its handler would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    # With everything named, JAX need not probe for a cloud, nor listen beyond that address.
    named: dict[str, Any] = {
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": coordinator,
    }
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host_id,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            **named if coordinator else {},
        )
    except (ValueError, RuntimeError) as error:
        advice = "" if coordinator else " Name them with --coordinator, --hosts and --host-id."
        raise GeopoError(f"Cannot join the other hosts: {first_line(error)}{advice}") from error


def leave(status: int) -> NoReturn:
    """Ends the process. JAX's own exit would wait for hosts that are stuck, and then abort."""
    sys.stdout.flush()
    if global_state.client:
        with suppress(jax.errors.JaxRuntimeError):
            global_state.client.wait_at_barrier("geopo/leave", (GRACE_SECONDS + 5) * 1000)
    if global_state.service:
        time.sleep(2)  # A host that outlives the coordinator aborts.
    os._exit(status)


def is_first() -> bool:
    return jax.process_index() == 0


def say(message: str) -> None:
    if is_first():
        print(f"geopo: {message}", file=sys.stderr, flush=True)


def on_first_host[T](work: Callable[..., T], *arguments: Any) -> Any:
    """Every host gets the result, or the error."""
    return gather(lambda: work(*arguments) if is_first() else None)[0]


def my_share[T](items: Sequence[T]) -> Sequence[T]:
    """This host's run of the items. `gather` puts results back in the same order."""
    index, count = jax.process_index(), jax.process_count()
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def from_first[T](arrays: T) -> T:
    """The first host's arrays, in NumPy, on every host."""
    arrays = jax.device_get(arrays)
    return arrays if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(arrays)


def gather[T](work: Callable[[], T]) -> list[T]:
    """Does `work` on every host. All get every result, or all raise if any failed or stopped."""
    with interrupts.held():
        try:
            with interrupts.abandonable():
                result = work()
        except (Exception, Stopped) as error:
            # A failure asks every host to stop, and that stop must not hide the failure itself.
            under_way = error.__context__ if isinstance(error, Stopped) else None
            if isinstance(under_way, Exception) and _is_shared(under_way):
                raise under_way from under_way.__cause__
            if jax.process_count() > 1 and not _is_shared(error):
                _share(error)
            raise
        if jax.process_count() == 1:
            return [result]
        payload = pickle.dumps(result)
        notes = _meet(payload if len(payload) <= SMALL_BYTES else len(payload))
        _raise_any(notes)
        if sizes := [note for note in notes if isinstance(note, int)]:
            padded = np.frombuffer(payload.ljust(rung(max(sizes), 2**16), b"\0"), np.uint8)
            notes = [row.tobytes() for row in multihost_utils.process_allgather(padded)]
        return [pickle.loads(note) for note in notes]


def require_same(values: Mapping[str, Any], what: str) -> None:
    first, *others = gather(lambda: {key: repr(value) for key, value in values.items()})
    for host, theirs in enumerate(others, 1):
        if differences := [
            f"{key} ({theirs.get(key)} there, {first.get(key)} on host 0)"
            for key in sorted(first.keys() | theirs.keys())
            if first.get(key) != theirs.get(key)
        ]:
            raise GeopoError(f"Host {host} has another {what}: {', '.join(differences)}.")


@contextmanager
def watched() -> Iterator[None]:
    """Within it, a stop that is asked of one host is asked of all, and a failure ends them all."""
    global _news
    if _news or jax.process_count() == 1:
        yield
        return
    client, done = _client(), threading.Event()

    def watch(folder: str) -> None:
        with suppress(jax.errors.JaxRuntimeError):  # the coordinator is gone, and JAX will abort
            _watch(client, folder, done)

    _news = f"geopo/news/{_meetings}/"
    watcher = threading.Thread(target=watch, args=[_news], daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        give_up(error)
        raise
    finally:
        _news = None
        done.set()
        watcher.join()


def give_up(error: Exception | Stopped) -> None:
    """Ends the other hosts, even those that are stuck in a collective for want of this one."""
    if not _news:
        return
    status, text = 1, f"Host {jax.process_index()}: {error}"
    if isinstance(error, Stopped):
        status, text = error.status, "Stopped."
    elif not isinstance(error, GeopoError):
        text = f"Host {jax.process_index()}: {''.join(traceback.format_exception(error))}"
    with suppress(jax.errors.JaxRuntimeError):  # the first failure stands
        _client().key_value_set_bytes(f"{_news}failure", pickle.dumps((status, text)))


def _watch(client: Any, folder: str, done: threading.Event) -> None:
    deadline = None
    while not done.wait(POLL_SECONDS):
        news = {
            key.rpartition("/")[2]: pickle.loads(value)
            for key, value in client.key_value_dir_get_bytes(folder)
        }
        if "stop" in news:
            interrupts.request(news["stop"])
        elif number := interrupts.requested():
            client.key_value_set_bytes(f"{folder}stop", pickle.dumps(number), allow_overwrite=True)
        if "failure" in news:
            interrupts.request(signal.SIGTERM)
            deadline = deadline or time.monotonic() + GRACE_SECONDS
            if time.monotonic() > deadline:
                status, text = news["failure"]
                print(f"geopo: {text}", file=sys.stderr, flush=True)
                leave(status)


def _meet(note: Any) -> list[Any]:
    """Every host's note, once all have come."""
    global _meetings
    client, me = _client(), jax.process_index()
    _meetings += 1
    folder = f"geopo/notes/{_meetings}/"
    try:
        client.key_value_set_bytes(f"{folder}{me:06d}", pickle.dumps(note))
        client.wait_at_barrier("geopo/meet", FOREVER_MS)
        if is_first():
            client.key_value_delete(f"geopo/notes/{_meetings - 1}")
        return [pickle.loads(value) for _, value in sorted(client.key_value_dir_get_bytes(folder))]
    except jax.errors.JaxRuntimeError as error:
        raise _shared(GeopoError(f"Lost another host: {first_line(error)}")) from error


def _share(error: Exception | Stopped) -> None:
    """Tells the other hosts. Raises unless `error` is itself the one for this host to raise."""
    if isinstance(error, Stopped):
        _raise_any(_meet(Stopped(error.number)))
        return
    give_up(error)
    is_for_users = isinstance(error, GeopoError)
    text = str(error) if is_for_users else f"{type(error).__name__}: {first_line(error)}"
    notes = _meet(GeopoError(text))
    _shared(error)
    if is_for_users:
        _raise_any(notes)


def _raise_any(notes: list[Any]) -> None:
    """The first error, or else the first stop."""
    errors = {host: str(note) for host, note in enumerate(notes) if isinstance(note, GeopoError)}
    for host, text in errors.items():
        is_everywhere = list(errors.values()) == [text] * len(notes)
        raise _shared(GeopoError(text if is_everywhere else f"Host {host}: {text}"))
    for note in notes:
        if isinstance(note, Stopped):
            raise _shared(note)


def _shared(error: BaseException) -> BaseException:
    """Marks an error that every host is raising, so that an enclosing `gather` lets it pass."""
    vars(error)["is_shared"] = True
    return error


def _is_shared(error: BaseException | None) -> bool:
    return error is not None and ("is_shared" in vars(error) or _is_shared(error.__cause__))


def _client() -> Any:
    if not global_state.client:
        raise GeopoError(f"These devices belong to {jax.process_count()} hosts. Add --distributed.")
    return global_state.client
