import os
import signal
from pathlib import Path

# These need eight simulated devices, so `test_meshes.py` runs them in a process of their own.
collect_ignore = [] if os.environ.get("JAX_NUM_CPU_DEVICES") == "8" else ["mesh"]

# Most of the tests' time is compilation, which all their processes share.
CACHE = Path(__file__).parents[1] / ".pytest_cache" / "jax"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

# The hub's client hands this timeout to epoll, which raises OverflowError from 25 days on.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > (DAY := 86_400):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(DAY)

# Under nohup, or in the background, children would inherit deafness to the signals that tests send.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(
            number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None
        )
