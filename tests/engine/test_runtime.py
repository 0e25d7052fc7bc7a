import os
import subprocess
import sys

import pytest

DIRECTORY, SECONDS = "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"
SCRIPT = """
import jax
from geopo import runtime

runtime.configure()
print(jax.config.jax_compilation_cache_dir, jax.config.jax_persistent_cache_min_compile_time_secs)
"""


@pytest.mark.parametrize(("given", "seconds"), [({}, 0.1), ({SECONDS: "5"}, 5.0)])
def test_a_chosen_cache_folder_keeps_small_programs_unless_told_not_to(tmp_path, given, seconds):
    others = {name: value for name, value in os.environ.items() if name != SECONDS}
    env = others | {DIRECTORY: str(tmp_path)} | given
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True)
    assert printed == f"{tmp_path} {seconds}\n"
