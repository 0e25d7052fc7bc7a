"""Household tasks in ALFWorld, by the protocol of GiGPO (arXiv 2505.10978) that HölderPO uses."""

import copy
import re
from typing import Any

from geopo.environments import alfworld_engine
from geopo.environments.interface import Environment, Info, Step
from geopo.errors import GeopoError

WIN, PENALTY = 10.0, 0.1
ACTION = re.compile(r"<action>(.*?)</action>", re.DOTALL | re.IGNORECASE)
LONGEST_COMMAND = 100  # Characters. Later prompts repeat it.
LOOKING = ("examine", "inventory", "look")
ROLE = "You are a skilled agent acting in the ALFRED household environment."
THINK_FORMAT = (
    "It is your move. First think the situation through step by step, between <think> and "
    "</think>. Then pick one admissible action and write it between <action> and </action>."
)
SHORT_FORMAT = "Reply <action>one action</action>."


class AlfWorld(Environment):
    """With `think=False` the model only acts, and its prompts are as short as they can be."""

    stop = ("</action>",)
    columns = ("game", "task_type")

    def __init__(self, think: bool = True) -> None:
        if not isinstance(think, bool):
            raise GeopoError(f"environment.options.think must be True or False, not {think!r}.")
        self.think = think
        alfworld_engine.blank_engine()

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, Info]:
        self.world = alfworld_engine.start(options["game"])
        self.category = options["task_type"]
        scene, _, self.task = self.world.feedback.rpartition("Your task is to: ")
        self.observation = scene.rpartition("=-")[2].strip()  # Less the engine's banner.
        if not self.think:  # The actions list the furniture too.
            self.observation = self.observation.partition(" Looking quickly")[0]
        self.turns: tuple[tuple[str, str], ...] = ()
        return self.prompt(0), self._info(malformed=False)

    def step(self, action: str) -> Step:
        """An action without its reasoning is malformed, but is still taken."""
        match = ACTION.search(action)
        command = " ".join(match[1].lower().split())[:LONGEST_COMMAND] if match else ""
        reasoned = "<think>" in action and "</think>" in action
        malformed = not match or (self.think and not reasoned)
        self.turns += ((self.observation, command or "(none)"),)
        self.world = self.world.after(command)
        self.observation = self.world.feedback.strip()
        lines = [self.observation, self._listed_actions()]
        if malformed:
            lines.append(THINK_FORMAT if self.think else SHORT_FORMAT)
        won = self.world.won
        reply = self.observation if won else "\n".join(lines)
        return reply, WIN * won, won, False, self._info(malformed)

    def prompt(self, history: int) -> str:
        taken = len(self.turns)
        recent = self.turns[max(0, taken - history) :]
        if not self.think:
            past = [f"{observation}\n> {command}" for observation, command in recent]
            lines = [f"{SHORT_FORMAT} Task: {self.task}", *past, self.observation]
            return "\n".join([*lines, self._listed_actions()])
        lines = [f"{ROLE} Your task is to: {self.task}"]
        if recent:
            lines.append(f"Steps taken so far: {taken}. The last {len(recent)} went like this:")
        for number, (observation, command) in enumerate(recent, taken - len(recent) + 1):
            lines.append(f"[Observation {number}: '{observation}', Action {number}: '{command}']")
        lines.append(f"This is step {taken + 1}, and you now observe: {self.observation}")
        return "\n".join([*lines, self._listed_actions(), "", THINK_FORMAT])

    def actions(self) -> list[str]:
        """The admissible actions that the model is shown."""
        hidden = ("help",) if self.think else ("help", *LOOKING)
        return [command for command in self.world.commands if not command.startswith(hidden)]

    def copy(self) -> AlfWorld:
        return copy.copy(self)  # Nothing that it holds is changed in place.

    def expert(self) -> str:
        command = next(iter(self.world.plan()), "look")
        thought = f"<think>The next thing to do is to {command}.</think>" if self.think else ""
        return f"{thought}<action>{command}</action>"

    def _listed_actions(self) -> str:
        if self.think:
            return f"The admissible actions are: [{', '.join(map(repr, self.actions()))}]."
        return f"Actions: {', '.join(self.actions())}"

    def _info(self, malformed: bool) -> Info:
        return {
            "key": self.world.digest(),
            "success": self.world.won,
            "category": self.category,
            "malformed": malformed,
            "penalty": PENALTY * malformed,
        }
