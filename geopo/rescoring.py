"""Scores responses that already exist, and compares with the rewards that they had."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from etils import epath

from geopo.errors import GeopoError
from geopo.rewards import Rewards, Scores, extract_answer, extract_program
from geopo.rewards.code import has_tests
from geopo.settings import DataSettings
from geopo.tasks import Problem, load_problems
from geopo.tasks.problems import lacking, question
from geopo.training.saved_rollouts import load_rollout, rollout_steps
from geopo.workdir import Workdir

Row = dict[str, Any]
EXAMPLES, SHOWN_CHARACTERS = 5, 200
RESPONSE_COLUMNS = ("completion", "response", "text", "messages")  # `geopo eval` saves `text`.


def score_run(rewards: Rewards, workdir: str, step: int | None) -> list[Row]:
    """Reward functions get each step's responses as one batch."""
    folder, rows = Workdir(workdir), []
    steps = folder.read_record()["config"]["steps"]
    for number in rollout_steps(folder) if step is None else [step]:
        saved = load_rollout(workdir, number).rows
        if not saved:
            continue
        problems, texts = [r["problem"] for r in saved], [r["completion"] for r in saved]
        if column := lacking(problems, rewards.required_columns):
            raise GeopoError(f"The reward needs '{column}', which the run's problems lack.")
        scores = rewards.score(
            problems,
            texts,
            token_ids=[r["token_ids"] for r in saved],
            truncated=[r["truncated"] for r in saved],
            step=number - 1,
            steps=steps,
        )
        for row, old in zip(_rows(problems, texts, scores), saved, strict=True):
            # The objective's length penalty is no part of what a reward function gives.
            before = _number(old["reward"]) - old["length_penalty"]
            rows.append({"step": number, **row, "saved_reward": before})
    if not rows:
        raise GeopoError(f"The rollouts in {folder.path} have no sampled response.")
    return rows


def score_file(rewards: Rewards, source: str, data: DataSettings) -> list[Row]:
    # Always by name, or the data's own worked solutions would be taken for responses.
    usual = tuple(name for name in RESPONSE_COLUMNS if name not in data.prompt_column)
    data = replace(data, completion_column=data.completion_column or usual)
    found = list(load_problems(source, data, split="test", required=rewards.required_columns))
    if not any("completion" in problem for problem in found):
        raise GeopoError(f"The responses in {source} are all empty, or are not text.")
    texts = [problem.get("completion", "") for problem in found]
    problems = [{k: v for k, v in problem.items() if k != "completion"} for problem in found]
    truncated = [str(problem.get("truncated")).lower() == "true" for problem in problems]
    rows = list(_rows(problems, texts, rewards.score(problems, texts, truncated=truncated)))
    if any("reward" in problem for problem in problems):
        for row, problem in zip(rows, problems, strict=True):
            row["saved_reward"] = _number(problem.get("reward"))
    return rows


def is_scored_file(path: epath.Path) -> bool:
    """Whether a file is an earlier output, which may be replaced."""
    try:
        with path.open("rb") as file:
            first = json.loads(file.readline())
        return {"completion", "extracted", "reward", "rewards"} <= first.keys()
    except OSError, ValueError, AttributeError:
        return False


def summary(rows: Sequence[Row], why_missing: str) -> list[str]:
    totals = np.array([row["reward"] for row in rows])
    lines = [f"{len(rows):,} responses", _statistics("reward", totals)]
    if len(rows[0]["rewards"]) > 1:
        for name in rows[0]["rewards"]:
            lines.append(_statistics(f"  {name}", np.array([r["rewards"][name] for r in rows])))
    if np.isnan(totals).any():
        lines.append(f"Rewards are missing since {why_missing}.")
    if "saved_reward" in rows[0]:
        saved = np.array([row["saved_reward"] for row in rows])
        same = np.isclose(totals, saved, rtol=1e-6, atol=1e-9, equal_nan=True)
        lines.append(_statistics("saved reward", saved))
        lines.append(f"They agree on {same.sum():,} of {len(rows):,} ({same.mean():.1%}).")
        gaps = np.nan_to_num(np.abs(totals - saved), nan=np.inf)
        differing = sorted(np.flatnonzero(~same).tolist(), key=lambda i: -gaps[i])
        for index in differing[:EXAMPLES]:
            lines += _example(rows[index], index + 1)
    return lines


def _rows(problems: Sequence[Problem], texts: Sequence[str], scores: Scores) -> Iterator[Row]:
    for i, (problem, text) in enumerate(zip(problems, texts, strict=True)):
        is_code = "code" in scores.parts and has_tests(problem)
        yield {
            **problem,
            "completion": text,
            "extracted": extract_program(text) if is_code else extract_answer(text),
            "reward": float(scores.total[i]),
            "rewards": {name: float(part[i]) for name, part in scores.parts.items()},
        }


def _number(cell: Any) -> float:
    try:
        return math.nan if cell in (None, "") else float(cell)
    except TypeError, ValueError:
        raise GeopoError(f"The column 'reward' must hold numbers, not {cell!r:.40}.") from None


def _statistics(name: str, values: np.ndarray) -> str:
    present = values[~np.isnan(values)]
    spread = ""
    if present.size:
        spread = f"mean {present.mean():.4g}, from {present.min():.4g} to {present.max():.4g}, "
    return f"{name}: {spread}{values.size - present.size:,} missing"


def _example(row: Row, number: int) -> list[str]:
    """Texts are quoted, so that their control characters cannot act on the terminal."""
    step = f", step {row['step']!r}" if "step" in row else ""
    texts: dict[str, Any] = {
        "prompt": question(row["prompt"]),
        **{name: row.get(name) for name in ("completion", "extracted", "answer")},
    }
    lines = ["", f"Response {number}{step}: {row['saved_reward']:g} saved, {row['reward']:g} now"]
    for name, text in texts.items():
        long = isinstance(text, str) and len(text) > SHOWN_CHARACTERS
        lines.append(f"  {name:<11}{'…' + text[-SHOWN_CHARACTERS:] if long else text!r}")
    return lines
