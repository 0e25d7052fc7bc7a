"""Compares formulas with math-verify, in worker processes that bound its time and memory."""

import atexit
import logging
import os
import re
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from geopo.rewards.literals import TOLERANCE

DEADLINE = 3.0  # Seconds for one comparison.
MEMORY = 2**30  # Bytes that a worker may take beyond its imports.

# Names that math-verify's grammar cannot read, and stand-ins that it can.
_UNREADABLE = {
    r"\\hbar\b": "h_{bar}",
    r"\bE_": r"\\Xi_",
    r"_(?:\{\\(odot|oplus|max|min) ?\}|\\(odot|oplus|max|min)\b)": r"_{\1\2}",
}

_pool: Any = None
_pool_lock = threading.Lock()


def compare_all(pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], bool | None]:
    """For each (reference, answer): whether they agree, or None if the reference is unreadable."""
    futures = {pair: _workers().schedule(_compare, pair, timeout=DEADLINE) for pair in set(pairs)}
    return {pair: _verdict(future) for pair, future in futures.items()}


def _verdict(future: Any) -> bool | None:
    from pebble import ProcessExpired

    try:
        return future.result()
    except TimeoutError, ProcessExpired, MemoryError:
        return False


def _workers() -> Any:
    global _pool
    with _pool_lock:
        if _pool is None or not _pool.active:
            from loky.backend import get_context
            from pebble import ProcessPool

            # `fork` is unsafe beside JAX's threads, and `spawn` would run the user's script again.
            count = min(8, max(1, (os.cpu_count() or 1) // 2))
            _pool = ProcessPool(count, 0, _prepare_worker, [os.getpid()], get_context("loky"))
            atexit.register(_stop, _pool)
        return _pool


def _stop(pool: Any) -> None:
    pool.stop()
    pool.join()


def _prepare_worker(parent: int) -> None:
    def exit_if_orphaned(*_: Any) -> None:
        if os.getppid() != parent:
            os._exit(1)

    # A signal, because arithmetic on huge integers never lets another thread run.
    signal.signal(signal.SIGALRM, exit_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    logging.disable()
    warnings.simplefilter("ignore")
    _compare(r"\frac{x}{2}", "0.5x")  # Imports and warms the parser outside any deadline.
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + MEMORY
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if ceiling == resource.RLIM_INFINITY or limit < ceiling:
            resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))


def _compare(reference: str, answer: str) -> bool | None:
    from math_verify import verify

    expected = _parse(reference)
    if expected is None:
        return None
    if reference == answer:
        return True
    given = _parse(answer)
    if given is None:
        return False
    agree = verify(expected, given, 5, allow_set_relation_comp=True, timeout_seconds=None)
    return agree and not _differ_relatively(expected, given)


def _parse(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    if not latex or latex.count("{") != latex.count("}"):
        return None
    for symbol, readable in _UNREADABLE.items():
        latex = re.sub(symbol, readable, latex)
    found = parse(
        rf"\boxed{{{latex}}}",
        [LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _differ_relatively(expected: Any, given: Any) -> bool:
    """math-verify rounds to fixed places, so to it all small numbers are equal."""
    try:
        pairs = zip(sorted(_magnitudes(expected)), sorted(_magnitudes(given)), strict=True)
        # 1e-100 is what is left of a zero that sympy cannot prove to be one.
        return any(abs(a - b) > float(TOLERANCE) * a + (0 if a * b else 1e-100) for a, b in pairs)
    except TypeError, ValueError, AttributeError:
        return False  # Not made of numbers, so math-verify's word stands.


def _magnitudes(value: Any) -> list[Any]:
    """The size of each part of an answer, with its variables set to arbitrary fixed values."""
    import sympy

    if isinstance(value, sympy.MatrixBase):
        parts = list(value)
    elif isinstance(value, sympy.Interval):
        parts = [end for end in value.args[:2] if end.is_finite]
    elif isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.Union):
        parts = list(value.args)
    elif isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        parts = [value.rhs]
    elif isinstance(value, sympy.Expr) and not value.has(sympy.UnevaluatedExpr):  # A percentage.
        point = {
            symbol: sympy.Rational(sum(str(symbol).lower().encode()), 101)
            for symbol in value.free_symbols
        }
        return [abs(value.doit().subs(point).evalf(30))]
    else:
        raise TypeError(type(value))
    return [magnitude for part in parts for magnitude in _magnitudes(part)]
