"""Shows a run's progress: a bar in a terminal or notebook, and plain lines in a log."""

import datetime
import math
import statistics
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 1.0


class ProgressDisplay:
    def __init__(self, done: int, total: int, shown: bool, token_budget: int = 0):
        self._first, self._total, self._token_budget = done + 1, total, token_budget
        self._step_times: deque[float] = deque(maxlen=20)
        self._line, self._printed_at = "", -math.inf
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._live = self._console.is_terminal or self._console.is_jupyter
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
        )
        self._bar = Progress(*columns, console=self._console, disable=not (shown and self._live))
        self._task = self._bar.add_task("starting", total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.stop()
        self._print_line()

    def show(self, row: Mapping[str, Any]) -> None:
        step = row["step"]
        if step >= self._first:
            status = self._status(row)
            self._bar.update(self._task, completed=step, description=status)
            if not self._live:
                self._line = f"step {step}/{self._total}  {status}"
            if time.monotonic() - self._printed_at >= SECONDS_BETWEEN_LINES:
                self._print_line()
        for name, value in row.items():
            if name.startswith("eval/") and name.endswith(("/pass@1", "/win_rate")):
                self._console.print(f"step {step}  {name} {value:.1%}", soft_wrap=True)

    def _status(self, row: Mapping[str, Any]) -> str:
        headline = "reward" if "reward" in row else "loss"
        status = (
            f"{headline} {row[headline]:.3f}  length {row['completions/mean_length']:.0f}  "
            f"{row['step_time']:.1f} s/step"
        )
        # The first step is mostly compilation. The median ignores later steps that compile.
        if row["step"] == self._first:
            return status
        self._step_times.append(row["step_time"])
        steps = self._total - row["step"]
        if self._token_budget and (spent := row["num_tokens"]):
            steps = min(steps, math.ceil(max(self._token_budget / spent - 1, 0) * row["step"]))
        left = statistics.median_low(self._step_times) * steps
        return f"{status}  {datetime.timedelta(seconds=round(left))} left"

    def _print_line(self) -> None:
        if self._line:
            self._console.print(self._line, soft_wrap=True)
            self._line, self._printed_at = "", time.monotonic()
