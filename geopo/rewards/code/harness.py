"""The script that a runner runs: it tries one program on its tests, and prints a mark for each.

Each test gets two new processes. One runs the program. The other, the examiner, reads the test from
the standard input and reaches the verdict. Their parent never reads a test, so the program inherits
none, and only the parent holds the standard output.
"""

import builtins
import contextlib
import ctypes
import gc
import json
import math
import os
import resource
import signal
import site
import struct
import sys
import time
import types
from typing import Any, NoReturn

from geopo.rewards.code.channel import OPERATIONS, Channel, Remote

PASSED, FAILED, VACUOUS, FAULT, END = "+", "-", "0", "!", "."
OUTPUT_BYTES = 16 * 2**20  # Of a stream or a file.
THREADS, OPEN_FILES, SCRATCH_FILES = 32, 64, 10_000
TOLERANCE = 1e-6
WASTED_LIMITS = 2  # Once failed tests have used this many time limits, the rest fail unrun.
FILTER_VARIABLE = "GEOPO_SYSCALL_FILTER"  # Set by geopo's own sandbox.

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2
_UNUSED_USER = 60_600 + int.from_bytes(os.urandom(1), "big")
_LIBC = ctypes.CDLL(None, use_errno=True)
_IN_OWN_SANDBOX = FILTER_VARIABLE in os.environ


def wall_seconds(seconds: float) -> float:
    """The limit is on CPU time. This looser one ends a program that waits."""
    return 3 * seconds + 2


def frame(value: Any) -> str:
    text = json.dumps(value)
    return f"{len(text):010}{text}"


def main() -> None:
    # Otherwise a process of the same user could read this one's memory, and the examiners'.
    _prctl(_PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    # The examiner must not import what the program writes.
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != os.getcwd()]
    sys.set_int_max_str_digits(0)
    site.setquit()
    job = _read_frame()
    for module in job["preload"]:  # Once, in place of for every test.
        with contextlib.suppress(ImportError):
            __import__(module)
    gc.freeze()
    wasted = 0.0
    for number in range(job["count"]):
        if _IN_OWN_SANDBOX:
            _enter_new_folder(f"/tmp/{number}")
        mark, seconds = _run_test(job)
        os.write(1, mark.encode())
        wasted += seconds if mark == FAILED else 0
        if mark == FAULT or wasted >= WASTED_LIMITS * job["seconds"] or _scratch_is_full():
            break
    os.write(1, END.encode())
    os._exit(0)


def _enter_new_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # The scratch folder may be read-only.
        os.mkdir(folder)
        os.chmod(folder, 0o777)
        os.chdir(folder)


def _run_test(job: dict[str, Any]) -> tuple[str, float]:
    """The test's mark, and how much of the time limit it used."""
    streams = [_memory_file(name) for name in (b"stdin", b"stdout", b"stderr")]
    requests, replies = os.pipe(), os.pipe()
    if not (examiner := os.fork()):
        _close(requests[0], replies[1])
        _be_examiner(job, Channel(replies[0], requests[1], {}), streams)
    if not (program := os.fork()):
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        _close(requests[1], replies[0], *streams)
        _be_program(job, requests[0], replies[1])
    _close(*requests, *replies, *streams)

    limit, started = job["seconds"], time.monotonic()
    ended = _wait({examiner, program}, started + wall_seconds(limit))
    share_of_wall = (time.monotonic() - started) / wall_seconds(limit)
    (verdict, examiner_seconds), (status, seconds) = ended[examiner], ended[program]
    mark = chr(verdict) if verdict in map(ord, (PASSED, VACUOUS, FAULT)) else FAILED
    if mark == PASSED and (status or seconds > limit):
        mark = FAILED
    if status in (-signal.SIGPROF, -signal.SIGKILL):
        seconds = limit
    return mark, min(limit, max(seconds, examiner_seconds, share_of_wall * limit))


def _wait(children: set[int], deadline: float) -> dict[int, tuple[int, float]]:
    """Each child's exit status and CPU seconds."""
    ended = {}
    while children:
        child, status, usage = os.wait4(-1, os.WNOHANG)
        if child:
            children.discard(child)
            ended[child] = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
            continue
        if time.monotonic() > deadline or _scratch_is_full():
            for child in children:
                os.kill(child, signal.SIGKILL)
        signal.sigtimedwait([signal.SIGCHLD], 0.05)
    return ended


def _scratch_is_full() -> bool:
    """Empty files take memory, but none of the folder's size."""
    usage = os.statvfs("/tmp")
    return _IN_OWN_SANDBOX and usage.f_files - usage.f_ffree > SCRATCH_FILES


def _be_program(job: dict[str, Any], reading: int, writing: int) -> NoReturn:
    module = types.ModuleType("__main__" if job["kind"] == "stdin" else "solution")
    sys.modules[module.__name__] = module
    namespace = vars(module)

    def lookup(name: str) -> Any:
        if name in namespace:
            return namespace[name]
        if hasattr(namespace.get("Solution"), name):  # As LeetCode has it.
            return getattr(namespace["Solution"](), name)
        os._exit(1)  # A test that expects an exception would be content with a NameError.

    channel = Channel(reading, writing, {**OPERATIONS, "lookup": lookup})
    channel.namespace, channel.copied = namespace, job["classes"]
    channel.receive()
    os.dup(writing)  # The examiner takes its closing for the end, so it must outlive `channel`.
    _confine()
    channel.send("confined")
    _limit(job["seconds"], job["memory_mib"])
    for source in job["sources"]:
        exec(compile(source, "solution.py", "exec", dont_inherit=True), namespace)
    if job["kind"] == "stdin":
        sys.exit()  # As a script ends: with its threads joined and its buffers flushed.
    channel.send("loaded")
    channel.serve()
    os._exit(0)


def _limit(seconds: float, memory_mib: int) -> None:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    for name, limit in {
        resource.RLIMIT_CPU: math.ceil(seconds) + 1,  # For a program that turns the timer off.
        resource.RLIMIT_AS: memory_mib * 2**20,
        resource.RLIMIT_STACK: 120 * 2**20,
        resource.RLIMIT_FSIZE: OUTPUT_BYTES,
        resource.RLIMIT_NOFILE: OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }.items():
        ceiling = resource.getrlimit(name)[1]
        resource.setrlimit(name, (min(limit, ceiling) if ceiling >= 0 else limit,) * 2)
    _use_whole_stack()


def _use_whole_stack() -> None:
    """Python keeps the stack's size from its start, where `@cache` cannot recurse 10,000 deep."""
    with contextlib.suppress(AttributeError, ValueError):  # Another runner's Python or libc.
        set_bounds = ctypes.pythonapi.PyUnstable_ThreadState_SetStackProtection
        top = ctypes.c_size_t.in_dll(_LIBC, "__libc_stack_end").value
        size = resource.getrlimit(resource.RLIMIT_STACK)[0] - 2**20  # Less what lies above `top`.
        ctypes.pythonapi.PyThreadState_Get.restype = ctypes.c_size_t
        set_bounds(*map(ctypes.c_size_t, (ctypes.pythonapi.PyThreadState_Get(), top - size, size)))


def _confine() -> None:
    """In geopo's own sandbox: few threads, and only the system calls that computing needs."""
    if not _IN_OWN_SANDBOX:
        return
    if os.getuid() == 0:  # The limit on threads does not bind root, and is counted by user.
        os.setgroups([])
        os.setgid(_UNUSED_USER)
        os.setuid(_UNUSED_USER)
    resource.setrlimit(resource.RLIMIT_NPROC, (THREADS, THREADS))
    rules = bytes.fromhex(os.environ[FILTER_VARIABLE])
    buffer = ctypes.create_string_buffer(rules)
    header = struct.pack("HP", len(rules) // 8, ctypes.addressof(buffer))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header)


def _be_examiner(job: dict[str, Any], channel: Channel, streams: list[int]) -> NoReturn:
    mark = FAULT  # Until the program is about to run, no failure is the program's.
    try:
        test, channel.copied = _read_frame(), job["classes"]
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if job["kind"] == "stdin":
            os.pwrite(streams[0], test["input"].encode(errors="replace"), 0)
        _confine()
        channel.send("start")
        if channel.hangs_up():
            raise OSError("The program's process could not be confined.")
        channel.receive()
        mark = FAILED
        # Room to decode what the program sends, and to compute expected values.
        _limit(WASTED_LIMITS * job["seconds"], 2 * job["memory_mib"])
        if job["kind"] == "stdin":
            channel.wait_for_end()
            output = os.pread(streams[1], os.fstat(streams[1]).st_size, 0)
            mark = PASSED if same_output(output.decode(), test["output"]) else FAILED
        else:
            channel.receive()
            mark = (_assert if job["kind"] == "asserts" else _call_case)(test, channel)
            channel.send("return", None)
    except ModuleNotFoundError as error:
        if error is not channel.last_error:
            mark = FAULT
            os.write(2, f"The tests import {error.name}, which is not there.\n".encode())
    except BaseException as error:
        if mark == FAULT:
            os.write(2, f"{error}\n".encode())
    finally:
        os._exit(ord(mark))


def _assert(test: dict[str, Any], channel: Channel) -> str:
    class Names(dict):
        """Python's own names, and after them the program's, so that it cannot replace `abs`."""

        def __missing__(self, name: str) -> Any:
            value = channel.ask("lookup", name)
            channel.used |= type(value) is not Remote
            return value

    names = Names(vars(builtins))
    channel.namespace = namespace = {"__name__": "tests", "__builtins__": names}
    exec(test["helpers"], namespace)
    if entry := test["entry"]:
        names.pop(entry, None)
        namespace.pop(entry, None)
    exec(test["source"], namespace)
    return PASSED if channel.used else VACUOUS


def _call_case(test: dict[str, Any], channel: Channel) -> str:
    result = channel.ask("lookup", test["entry"])(*map(_with_number_keys, test["input"]))
    return PASSED if any(same_value(result, output) for output in test["outputs"]) else FAILED


def _with_number_keys(value: Any) -> Any:
    """JSON has turned the keys of `{1: 2}` into text."""
    if isinstance(value, dict) and all(key.removeprefix("-").isdecimal() for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def same_value(given: Any, expected: Any) -> bool:
    """Whether a result is a value that was written as JSON."""
    if type(given).__name__ in ("ndarray", "deque", "tuple"):
        given = list(given)
    if isinstance(expected, list) and isinstance(given, list):
        return len(given) == len(expected) and all(map(same_value, given, expected, strict=True))
    if isinstance(expected, dict) and isinstance(given, dict):
        named = {str(key): value for key, value in given.items()}
        return named.keys() == expected.keys() and all(
            same_value(named[key], value) for key, value in expected.items()
        )
    if isinstance(expected, float) and isinstance(given, int | float):
        return _close_to(given, expected)
    return bool(given == expected)


def same_output(given: str, expected: str) -> bool:
    """The same words on the same lines. Only decimals may differ a little."""
    lines, wanted = (text.strip().splitlines() for text in (given, expected))
    return len(lines) == len(wanted) and all(map(_same_line, lines, wanted, strict=True))


def _same_line(given: str, expected: str) -> bool:
    if given == expected:
        return True
    words, wanted = given.split(), expected.split()
    return len(words) == len(wanted) and all(map(_same_word, words, wanted, strict=True))


def _same_word(given: str, expected: str) -> bool:
    try:
        return given == expected or ("." in expected and _close_to(float(given), float(expected)))
    except ValueError:
        return False


def _close_to(given: float, expected: float) -> bool:
    return math.isclose(given, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _read_frame() -> Any:
    """Without a buffer, which would take in some of the next frame."""

    def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := os.read(0, min(size - len(data), 2**16))):
                raise EOFError("The standard input ended early.")
            data += chunk
        return data

    return json.loads(read(int(read(10))))


def _prctl(option: int, value: int, pointer: bytes | None = None) -> None:
    zero = ctypes.c_ulong(0)
    if _LIBC.prctl(option, ctypes.c_ulong(value), pointer, zero, zero):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _memory_file(name: bytes) -> int:
    """A Python that was built for an old glibc has no `os.memfd_create`."""
    if (descriptor := _LIBC.memfd_create(name, 0)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


if __name__ == "__main__":
    main()
