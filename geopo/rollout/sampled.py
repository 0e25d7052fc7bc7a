"""What a rollout hands on: its forest with units, and its responses."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from geopo.forest import Forest
from geopo.graph import GraphRecord
from geopo.rollout.episode import Episode
from geopo.rollout.policy import Completion
from geopo.tasks import Problem

Counts = Any  # a Counter, of seconds as well as of whole numbers


@dataclass(frozen=True)
class Response:
    prompt: int  # its problem's place in the run's stream of problems
    nodes: tuple[int, ...]  # the forest's that hold its tokens
    completion: Completion
    reward: float  # NaN if missing
    parts: dict[str, float]  # each reward on its own, and what reward functions logged
    length_penalty: float  # the part of the reward that the objective added
    episode: Episode | None = None


@dataclass
class Sampled:
    forest: Forest = field(default_factory=Forest)
    problems: dict[int, Problem] = field(default_factory=dict)
    responses: list[Response] = field(default_factory=list)
    graphs: list[GraphRecord] = field(default_factory=list)
    counts: Counts = field(default_factory=Counter)  # these add up over hosts and rounds

    def extend(self, other: Sampled) -> None:
        shift = self.forest.extend(other.forest)
        self.problems |= other.problems
        self.responses += [
            replace(r, nodes=tuple(i + shift for i in r.nodes)) for r in other.responses
        ]
        self.graphs += other.graphs
        self.counts.update(other.counts)

    def rewards_by_prompt(self) -> dict[int, list[float]]:
        """Without the missing ones."""
        rewards: dict[int, list[float]] = {}
        for response in self.responses:
            if response.reward == response.reward:
                rewards.setdefault(response.prompt, []).append(response.reward)
        return rewards
