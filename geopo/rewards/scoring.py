"""Runs the configured rewards on a batch of responses, and sums them."""

import asyncio
import copy
import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from geopo.errors import GeopoError, unknown
from geopo.remote import Chat, Conversation, remote_chat
from geopo.rewards.code import TEST_COLUMNS, CodeReward
from geopo.rewards.functions import RewardFunction
from geopo.rewards.judge import Judge
from geopo.settings import CodeSettings, JudgeSettings, RewardSettings
from geopo.tasks.problems import Required
from geopo.user_code import names_user_code

Problem = Mapping[str, Any]
RewardModel = Callable[[list[Conversation]], list[float | None]]

BUILT_IN = {
    "math": "geopo.rewards.maths:math_correct",
    "math_strict": "geopo.rewards.maths:math_strict",
    "exact": "geopo.rewards.maths:exact_match",
    "code": "geopo.rewards.code:code_passed",
    "instructions": "geopo.tasks.instructions:follows_instructions",
    "reasoning_gym": "geopo.tasks.reasoning_gym:reasoning_gym_score",
}


class LocalModels(Protocol):
    """Models on the trainer's devices. Every host must make the same calls in the same order."""

    def reward_model(self, name: str) -> RewardModel: ...

    def chat(self, name: str, max_tokens: int) -> Chat: ...


@dataclass(frozen=True)
class Scores:
    """One value for each response, NaN where it is missing."""

    total: np.ndarray
    parts: dict[str, np.ndarray]  # Unweighted, watched rewards included.
    metrics: dict[str, float] = field(default_factory=dict)  # Means of what `log_metric` got.
    extras: dict[str, list[Any]] = field(default_factory=dict)  # What `log_extra` got.


class Rewards:
    def __init__(
        self,
        settings: RewardSettings,
        judge: JudgeSettings | None = None,
        models: LocalModels | None = None,
        code: CodeSettings | None = None,
    ):
        self._settings, self._models = settings, models
        self._judge_settings = judge = judge or JudgeSettings()
        self._labels = _labels([*settings.name, *settings.watch])
        weights = settings.weights or [1.0] * len(settings.name)
        self._weights = {name: w for name, w in zip(settings.name, weights, strict=True) if w}
        self._functions = {
            name: _load_function(name) for name in self._labels if not _is_model(name)
        }
        if "judge" in self._labels and not judge.model:
            raise GeopoError("The judge reward needs judge.model, and judge.url for a server.")
        self._local = [
            name for name in self._labels if _is_model(name) and not (name == "judge" and judge.url)
        ]
        if self._local and models is None:
            raise GeopoError(f"The reward {self._local[0]} runs a model, and none is loaded here.")
        self._code = CodeReward(code or CodeSettings()) if "code" in self._labels else None
        if self._code:
            self._functions["code"] = RewardFunction("code", self._code)
            self._functions["code"].columns = list(TEST_COLUMNS)
        # A batch's programs start at once, without waiting for a slow one in an earlier batch.
        self._code_batches = ThreadPoolExecutor(64, "geopo-code-batches")
        self._thread = ThreadPoolExecutor(1, "geopo-rewards")
        # One loop for the whole run, since async clients are bound to the loop that they start on.
        self._loop = asyncio.Runner()
        self._closed = False
        self._missing: list[str] = []

    @property
    def required_columns(self) -> Required:
        """A built-in passes over rows that lack its column, so a mix needs only one of theirs."""
        built_in: dict[str, None] = {}
        own: dict[str, None] = {}
        for name, function in self._functions.items():
            (built_in if name in BUILT_IN else own).update(dict.fromkeys(function.columns))
        return (tuple(built_in), *own) if len(built_in) > 1 else tuple(built_in | own)

    @property
    def is_pointwise(self) -> bool:
        """Whether responses may be graded a few at a time, as they finish, at no extra cost."""
        return all(name in BUILT_IN for name in self._labels)

    @property
    def runs_code(self) -> bool:
        return self._code is not None

    def check(self, problems: Iterable[Problem]) -> None:
        """Refuses problems whose tests cannot be read. In a mix, a row may have none."""
        if self._code:
            self._code.check(problems, all_need_tests=self.required_columns[0] == TEST_COLUMNS)

    def load_models(self) -> None:
        """Loads reward models and the judge now, in place of at their first use."""
        _ = self._reward_models, self._judge_settings.model and self._judge

    def submit(
        self,
        problems: Sequence[Problem],
        texts: Sequence[str],
        *,
        token_ids: Sequence[Sequence[int]] | None = None,
        truncated: Sequence[bool] | np.ndarray | None = None,
        step: int = 0,
        steps: int = 0,
    ) -> Future[Scores]:
        """Starts grading one text for each problem. Local models run before this returns.

        `step` (steps done so far) and `steps` reach reward functions as `trainer_state`.
        """
        problems, texts = list(problems), list(texts)
        if len(problems) != len(texts):
            raise GeopoError(f"There are {len(texts)} responses for {len(problems)} problems.")
        cut = np.zeros(len(texts), bool) if truncated is None else np.array(truncated, bool)
        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}
        hooks = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: metrics.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: extras.setdefault(column, []).extend(values),
        }

        def run(name: str) -> np.ndarray:
            if name in self._functions:
                arguments = _arguments(problems, texts, token_ids) | hooks
                return self._functions[name](arguments, self._loop)
            return self._ask_model(name, problems, texts)

        programs = self._code_batches.submit(run, "code") if self._code else None
        early = {name: run(name) for name in [*self._local, *self._on_calling_thread()]}

        def finish() -> Scores:
            if programs:
                early["code"] = programs.result()
            parts = {name: early[name] if name in early else run(name) for name in self._labels}
            return Scores(
                self._total(parts, cut),
                {self._labels[name]: part for name, part in parts.items()},
                {name: float(np.mean(values)) for name, values in metrics.items()},
                extras,
            )

        return self._thread.submit(finish)

    def score(self, problems: Sequence[Problem], texts: Sequence[str], **options: Any) -> Scores:
        """`submit`, and wait."""
        return self.submit(problems, texts, **options).result()

    def compare(
        self, problems: Sequence[Problem], texts: Sequence[str], baseline_texts: Sequence[str]
    ) -> np.ndarray:
        """1 where a text beats its baseline, 0 where it loses, 0.5 for a tie, NaN if unknown."""
        if self._judge_settings.model:
            prompts = [_conversation(problem) for problem in problems]
            margin = self._judge.margins(prompts, texts, baseline_texts)
        else:
            margin = self.score(problems, texts).total - self.score(problems, baseline_texts).total
        return (np.sign(margin) + 1) / 2

    def why_missing(self) -> str:
        """The cause of the latest missing totals, as a clause for an error message."""
        return "; ".join(self._missing) or "no reward has been missing"

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._code:
                self._code.close()
            self._code_batches.shutdown(wait=False, cancel_futures=True)
            self._thread.submit(self._loop.close)
            self._thread.shutdown(wait=False)

    def _on_calling_thread(self) -> list[str]:
        return [
            name
            for name, function in self._functions.items()
            if name != "code"
            and not function.is_async
            and (function.may_use_signals or not self._settings.overlap)
        ]

    @functools.cached_property
    def _reward_models(self) -> dict[str, RewardModel]:
        return {
            name: self._models.reward_model(name.removeprefix("model:"))
            for name in self._local
            if self._models and name != "judge"
        }

    @functools.cached_property
    def _judge(self) -> Judge:
        judge = self._judge_settings
        if judge.url:
            chat = remote_chat(
                judge.url,
                judge.model,
                max_tokens=judge.max_tokens,
                timeout=judge.timeout,
                retries=judge.retries,
                concurrency=judge.concurrency,
                api_key_env=judge.api_key_env,
            )
            return Judge(chat, judge.rubric, judge.retries)
        if self._models is None:
            raise GeopoError("A judge without judge.url runs a model, and none is loaded here.")
        return Judge(self._models.chat(judge.model, judge.max_tokens), judge.rubric, retries=0)

    def _ask_model(self, name: str, problems: list[Problem], texts: list[str]) -> np.ndarray:
        prompts = [_conversation(problem) for problem in problems]
        if name == "judge":
            return self._judge.scores(prompts, texts)
        dialogues = [[*prompt, _reply(text)] for prompt, text in zip(prompts, texts, strict=True)]
        values = np.array(self._reward_models[name](dialogues), float)
        return np.where(np.isfinite(values), values, np.nan)

    def _total(self, parts: dict[str, np.ndarray], truncated: np.ndarray) -> np.ndarray:
        """A function's None means "does not apply" and is left out. A model's is a failure."""
        terms = np.array([weight * parts[name] for name, weight in self._weights.items()])
        absent = np.isnan(terms)
        missing = absent.all(0) | absent[[_is_model(name) for name in self._weights]].any(0)
        total = np.where(missing, np.nan, np.nansum(terms, 0))
        causes = [
            self._cause(name)
            for name, lacks in zip(self._weights, absent, strict=True)
            if (lacks & missing).any()
        ]
        if self._settings.truncated == "zero":
            total[truncated & ~missing] = 0.0
        elif self._settings.truncated == "missing" and truncated.any():
            total[truncated] = np.nan
            causes.append("responses were truncated, and reward.truncated is 'missing'")
        self._missing = causes or self._missing
        return total

    def _cause(self, name: str) -> str:
        if name == "judge":
            return self._judge.last_failure
        if name == "code" and self._code:
            return self._code.last_failure
        if name in ("math", "math_strict"):
            return f"{name} could not read the problems' answers"
        return f"{name} gave no score" if _is_model(name) else f"{name} returned None"


def check_reward_name(name: str) -> None:
    if not (name in BUILT_IN or _is_model(name) or names_user_code(name)):
        raise unknown("reward", name, [*BUILT_IN, "judge", "model:NAME", "file.py:function"])


def _is_model(name: str) -> bool:
    return name == "judge" or (name.startswith("model:") and name != "model:")


def _load_function(name: str) -> RewardFunction:
    if names_user_code(name):
        return RewardFunction.from_file(name)
    check_reward_name(name)
    return RewardFunction(name, pkgutil.resolve_name(BUILT_IN[name]))


def _labels(names: list[str]) -> dict[str, str]:
    """What each reward is logged as: the last word of its name, unless another shares that."""
    short = [name.rstrip("/").rpartition(":")[2].rpartition("/")[2] for name in names]
    return {n: s if short.count(s) == 1 else n for n, s in zip(names, short, strict=True)}


def _reply(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}


def _conversation(problem: Problem) -> Conversation:
    prompt = problem["prompt"]
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _arguments(
    problems: list[Problem], texts: list[str], token_ids: Sequence[Sequence[int]] | None
) -> dict[str, Any]:
    """TRL's keyword arguments, as copies, so that a function cannot spoil the data."""
    names = dict.fromkeys(name for problem in problems for name in problem)
    columns = copy.deepcopy({name: [problem.get(name) for problem in problems] for name in names})
    prompts = columns.pop("prompt", [""] * len(texts))
    completions = [
        [_reply(text)] if isinstance(prompt, list) else text
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    ids = None if token_ids is None else [np.asarray(row).tolist() for row in token_ids]
    return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}
