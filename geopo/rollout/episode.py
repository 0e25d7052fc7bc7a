"""The states of an agent's game, and the finished episode that a path of them makes."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from geopo.environments.worker import Outcome
from geopo.tasks import Problem

Ending = Literal["", "done", "truncated", "turns", "context", "failed"]


@dataclass(frozen=True, eq=False)
class Game:
    """A problem with its randomness. All its episodes start from the same reset."""

    number: int
    problem: Problem
    stream: int

    @property
    def seed(self) -> int:
        given = self.problem.get("seed")
        return given if isinstance(given, int) else self.stream % 2**31


@dataclass(eq=False)
class State:
    """Where a game stands after its reset, or after a turn and the environment's reply."""

    game: Game
    lane: int  # picks the process and the replica, which so keep an episode's state and cache
    parent: State | None = None
    lineage: tuple[int, ...] = ()  # which child it is, turn by turn
    node: int = -1  # the forest's node with the turn's tokens
    action: str = ""
    outcome: Outcome = field(default_factory=Outcome)
    given: list[int] = field(default_factory=list)  # the tokens that the reply added
    context: int = -1  # the forest's node from which the next turn goes on
    children: int = 0
    ending: Ending = ""

    @property
    def turns(self) -> list[State]:
        """The path to this state, without the reset."""
        path, state = [], self
        while state.parent:
            path.append(state)
            state = state.parent
        return path[::-1]

    @property
    def start(self) -> State:
        return self.turns[0].parent or self if self.parent else self

    @property
    def text(self) -> str:
        """What the last turn added to the transcript."""
        return f"{self.action}\n{self.outcome.observation}".strip()

    @property
    def transcript(self) -> str:
        return "\n".join(turn.text for turn in self.turns)


@dataclass(frozen=True)
class Episode:
    prompt: str
    turns: list[dict[str, Any]]
    ending: Ending
    failure: str
    earned: float  # the sum of its rewards; NaN if it failed
    penalties: float
    success: bool | None
    category: str
    metrics: dict[str, float]

    @classmethod
    def ending_at(cls, last: State) -> Episode:
        outcomes = [state.outcome for state in (last.start, *last.turns)]
        turns = [
            {
                "action": state.action,
                "observation": state.outcome.observation,
                "reward": state.outcome.reward - state.outcome.penalty,
                "malformed": state.outcome.malformed,
            }
            for state in last.turns
        ]
        failure = last.outcome.failure
        earned = math.nan if failure else sum(outcome.reward for outcome in outcomes)
        said = [outcome.success for outcome in outcomes if outcome.success is not None]
        return cls(
            prompt=outcomes[0].prompt or outcomes[0].observation,
            turns=turns,
            ending=last.ending,
            failure=failure,
            earned=earned,
            penalties=sum(outcome.penalty for outcome in outcomes),
            success=None if failure else said[-1] if said else earned >= 1,
            category=next((o.category for o in reversed(outcomes) if o.category), ""),
            metrics={name: value for o in outcomes for name, value in o.metrics.items()},
        )

    @property
    def truncated(self) -> bool:
        return self.ending in ("truncated", "turns", "context")

    @property
    def figures(self) -> dict[str, float]:
        """What is averaged over episodes. One that failed counts only as that."""
        if self.failure:
            return {"failed": 1.0}
        malformed = sum(turn["malformed"] for turn in self.turns)
        return self.metrics | {
            "failed": 0.0,
            "success": float(bool(self.success)),
            "turns": len(self.turns),
            "malformed": malformed / max(len(self.turns), 1),
            "out_of_context": float(self.ending == "context"),
        }
