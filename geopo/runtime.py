"""Settings of the whole process that make JAX's programs start and run sooner."""

import ctypes
import platform
from importlib.util import find_spec

import jax

from geopo.cache import cache_folder

# From glibc's malloc.h.
M_MXFAST, M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -2, -4, -8


def configure() -> None:
    """Best called before JAX starts its threads, each of which would get a heap of its own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    # JAX's default of a second would keep hardly any of a CPU's small programs.
    if jax.config.values["jax_persistent_cache_min_compile_time_secs"] == 1:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    has_plugin = find_spec("libtpu") or find_spec("jax_plugins")
    is_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_plugin
    # Asking for the back end starts those threads, so it comes last.
    if (is_cpu or jax.default_backend() == "cpu") and platform.libc_ver()[0] == "glibc":
        # A CPU's arrays come from malloc, which would hand each large one back to the kernel and
        # then fault the next one in, page by page. Have it keep one heap and use that again.
        choices = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1, M_TOP_PAD: 2**26, M_ARENA_MAX: 1}
        choices[M_MXFAST] = 0  # so that small holes merge with the large ones beside them
        for option, value in choices.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """The pages must be faulted in again, so this is for between the phases of a run."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
