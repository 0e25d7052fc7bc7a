"""Runs a Python script in bubblewrap, with nothing of the machine but Python itself."""

import ctypes
import errno
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from geopo.errors import GeopoError
from geopo.rewards.code.harness import FILTER_VARIABLE

SCRATCH_BYTES = 64 * 2**20
PACKAGES = ("numpy", "sortedcontainers")  # Which contests offer too.
OTHER_RUNNER = "Or name a runner of your own in code.runner=file.py:function."
HOW_TO_ENABLE = (
    "On Ubuntu 24.04, AppArmor must allow it: `sudo sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0`. Docker needs `--security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined`, and as root `--cap-add SYS_ADMIN`. "
    + OTHER_RUNNER
)

# What Python and NumPy may link to beside the interpreter, as they do in conda.
_LIBRARY = re.compile(
    r"lib(python|ffi|z\.|zstd|bz2|lzma|ssl|crypto|sqlite|expat|mpdec|uuid|stdc|gcc_s|gomp"
    r"|gfortran|quadmath|c?blas|openblas|lapack).*(?<=\.)so(\.[\d.]+)?"
)
# No new process or program, no signal to another process, and no memory outside the limit.
_SYSTEM_CALLS = """
    access alarm brk chdir chmod clock_getres clock_gettime clock_nanosleep close dup dup2 dup3
    epoll_create1 epoll_ctl epoll_pwait epoll_wait exit exit_group faccessat faccessat2 fchmod
    fchmodat fdatasync fstat fsync ftruncate futex getcwd getdents64 getegid geteuid getgid
    getitimer getpid getppid getrandom getrusage getsockname gettid gettimeofday getuid ioctl lseek
    lstat madvise mkdir mkdirat mprotect mremap munmap nanosleep newfstatat open openat pause poll
    ppoll pread64 pselect6 pwrite64 read readlink readlinkat readv recvfrom rename renameat
    restart_syscall rmdir rseq rt_sigaction rt_sigprocmask rt_sigreturn sched_getaffinity
    sched_yield select sendto set_robust_list setitimer sigaltstack socketpair stat statfs statx
    sysinfo time times umask uname unlink unlinkat utimensat write writev
"""
# A call, and the argument whose masked bits must have a value.
_RESTRICTED_CALLS = [
    ("clone", 0, 0x10000, 0x10000),  # CLONE_THREAD
    ("mmap", 3, 1, 0),  # Not MAP_SHARED, whose pages can outlast their mapping.
    ("fcntl", 1, 0x3F8, 0),  # Flags, locks and copies, but no owner to signal.
    ("prlimit64", 0, 0xFFFFFFFF, 0),  # Of this process.
]
_ALLOW, _REFUSE, _MASKED_EQUAL = 0x7FFF0000, 0x00050000 | errno.ENOSYS, 7


def bubblewrap(script: str, stdin: str, seconds: float, memory_mib: int) -> tuple[str, int]:
    """The built-in runner. The script sets the limits on memory itself, for each process."""
    command, environment = _command()
    with tempfile.TemporaryFile() as file:
        file.write(script.encode())
        file.seek(0)
        last = ["--file", str(file.fileno()), "/script.py", "--remount-ro", "/"]
        done = subprocess.run(
            [*command, *last, str(_python()), "-SBP", "-X", "utf8", "/script.py"],
            input=stdin.encode(),
            capture_output=True,
            env=environment,
            pass_fds=[file.fileno()],
            timeout=min(seconds, 1e6),
            start_new_session=True,  # Away from the terminal, and from Ctrl-C.
        )
    return (done.stdout + done.stderr[-1000:]).decode(errors="replace"), done.returncode


def check_installed() -> None:
    if sys.platform != "linux":
        raise GeopoError(
            f"The code reward's sandbox, bubblewrap, needs Linux, so run it there. {OTHER_RUNNER}"
        )
    if not shutil.which("bwrap"):
        raise GeopoError(
            "The code reward runs the model's programs only in a sandbox. Install bubblewrap: "
            f"`sudo apt install bubblewrap`, or the like with dnf or conda. {OTHER_RUNNER}"
        )


def _command() -> tuple[list[str], dict[str, str]]:
    program = shutil.which("bwrap") or "bwrap"
    environment = {
        "HOME": "/tmp",
        "LD_LIBRARY_PATH": str(_python().parents[1] / "lib"),
        "MALLOC_ARENA_MAX": "1",  # Or each thread would reserve 64 MiB of the limit.
        "OMP_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": "/packages",
        FILTER_VARIABLE: _system_call_filter().hex(),
    }
    # As process 1 the script takes no signal from within, and all else ends with it.
    options = ["--die-with-parent", "--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"]
    options += [f"--unshare-{name}" for name in ("net", "pid", "ipc", "uts", "cgroup-try")]
    if os.getuid() == 0:  # To run the program as another user, and to end it.
        options += [
            x for name in ("SETUID", "SETGID", "KILL") for x in ("--cap-add", f"CAP_{name}")
        ]
    return [program, *options, *_scratch(program), *_mounts()], environment


def _python() -> Path:
    """The interpreter itself. A virtual environment holds the user's own packages and files."""
    return Path(vars(sys)["_base_executable"]).resolve()


@functools.cache
def _scratch(program: str) -> list[str]:
    """Before 0.7, bubblewrap cannot limit a folder's size, so there it is read-only."""
    can_limit = b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout
    limited = ["--perms", "1777", "--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp"]
    return [*(limited if can_limit else ["--dir", "/tmp"]), "--chdir", "/tmp"]


@functools.cache
def _mounts() -> list[str]:
    """Single files and folders, since Python's prefix may be the user's home or project."""
    python, standard = _python(), Path(os.__file__).parent.resolve()
    system = [Path(name) for name in ("/usr/lib", "/usr/lib64", "/lib", "/lib64")]
    folder = python.parents[1] / "lib"
    beside = [] if folder in system else sorted(folder.glob("lib*.so*"))
    own = [python, standard, *(path for path in beside if _LIBRARY.fullmatch(path.name))]
    extensions = Path(sysconfig.get_config_var("DESTSHARED") or standard)
    own += [] if extensions.is_relative_to(standard) else [extensions]
    places = {path: path for path in [*system, *own]}
    for name in PACKAGES:
        if (found := importlib.util.find_spec(name)) and found.origin:
            package = Path(found.origin).parent
            for path in (package, package.with_suffix(".libs")):
                places[Path("/packages", path.name)] = path
    options = []
    for place, path in places.items():
        if path.exists():  # `--dir` makes parents that any user may enter.
            options += ["--dir", str(place.parent), "--ro-bind", str(path), str(place)]
    if (installed := standard / "site-packages").is_dir():
        options += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    options += ["--dir", "/dev"]
    for device in ("/dev/null", "/dev/urandom"):
        options += ["--dev-bind", device, device]
    return options


@functools.cache
def _system_call_filter() -> bytes:
    """A seccomp program for this machine's kind of processor."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_REFUSE))
    rules = [(name, 0, 0, 0) for name in _SYSTEM_CALLS.split()] + _RESTRICTED_CALLS
    for name, argument, mask, value in rules:
        number = library.seccomp_syscall_resolve_name(name.encode())
        condition = (ctypes.c_uint64 * 3)(argument | _MASKED_EQUAL << 32, mask, value)
        if number >= 0:  # Some exist only on x86.
            library.seccomp_rule_add_array(context, _ALLOW, number, bool(mask), condition)
    with tempfile.TemporaryFile() as file:
        library.seccomp_export_bpf(context, file.fileno())
        library.seccomp_release(context)
        file.seek(0)
        return file.read()
