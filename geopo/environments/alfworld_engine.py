"""States of ALFWorld's games, as values, over the package's own text engine.

That engine keeps its state in a C library, of which each instance loads a 33 MB copy that is never
freed. So a process has one copy here, and a state puts itself back into it before it is used.
"""

import copy
import functools
import hashlib
from dataclasses import dataclass
from typing import Any

from etils import epath

from geopo.tasks.alfworld import read_json
from geopo.tasks.libraries import import_extra

# What was looked at, and the planner's own bookkeeping.
NOT_OF_THE_WORLD = ("checked", "not_", "new-axiom")


@dataclass(frozen=True)
class World:
    engine: Any  # A PddlEnv, which nothing steps once it is here.
    walkthrough: tuple[str, ...]  # What is left of the game's own, until an action departs from it.
    operators: tuple[int, ...] = ()  # The library's numbers for the actions that led here.

    @property
    def feedback(self) -> str:
        return self.engine.state.feedback

    @property
    def commands(self) -> list[str]:
        return self.engine.state.admissible_commands

    @property
    def won(self) -> bool:
        return self.engine.state.won

    def digest(self) -> str:
        """Equal where the world's facts are."""
        facts = map(str, self.engine._pddl_state.facts)
        text = " ".join(sorted(fact for fact in facts if not fact.startswith(NOT_OF_THE_WORLD)))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def after(self, command: str) -> World:
        self._restore()
        engine = copy.copy(self.engine)
        facts = engine._pddl_state = copy.copy(engine._pddl_state)
        for name in ("_facts", "_vars_by_name", "_vars_by_type", "_var_counts"):
            table = getattr(facts, name).copy()  # The state's own `copy` fails for these games.
            table.update({key: set(held) for key, held in table.items() if isinstance(held, set)})
            setattr(facts, name, table)
        engine.step(command)
        taken = engine._last_action
        rest = self.walkthrough[1:] if self.walkthrough[:1] == (command,) else ()
        return World(engine, rest, (*self.operators, taken.id) if taken else self.operators)

    def plan(self) -> list[str]:
        """A way to win. The engine's planner searches blindly, which is slow in a large room."""
        if self.walkthrough and self.walkthrough[0] in self.commands:
            return list(self.walkthrough)
        self._restore()
        facts = self.engine._pddl_state
        facts.downward_lib.load_sas_replan(facts.sas_replan.encode())
        return facts.replan(self.engine._entity_infos)

    def _restore(self) -> None:
        library = self.engine.downward_lib
        library.load_sas(self.engine._pddl_state.sas.encode())
        for operator in self.operators:
            library.apply_operator(operator, None)


@functools.lru_cache(maxsize=64)
def start(game: str) -> World:
    engine = copy.copy(blank_engine())
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    AlfredDemangler(engine).load(read_json(epath.Path(game)))
    engine.reset()
    return World(engine, tuple(engine.walkthrough or ()))


@functools.cache
def blank_engine() -> Any:
    import_extra("alfworld", "alfworld")
    fast_downward: Any = import_extra("fast_downward", "alfworld")
    from textworld.envs.pddl import PddlEnv, textgen
    from textworld.logic import Rule

    # Most of the engine's time goes on parsing and translating the same texts again.
    parse = functools.lru_cache(maxsize=1024)(textgen._parse_and_convert)
    textgen._parse_and_convert = lambda *args, **kwargs: copy.deepcopy(parse(*args, **kwargs))
    Rule.parse_conjunctive_query = staticmethod(functools.cache(Rule.parse_conjunctive_query))
    fast_downward.pddl2sas = functools.lru_cache(maxsize=2)(fast_downward.pddl2sas)
    return PddlEnv()
