"""How long a run's paths and rows can get. Prompts are assumed, since no data is read."""

import itertools
import operator
from typing import NamedTuple

from geopo.forest import Forest, Unit
from geopo.ladder import rung
from geopo.packing import pack
from geopo.settings import Settings


class Lengths(NamedTuple):
    path: int  # a prompt and its response, or all that an agent sees in its last turn
    evaluated: int  # the same in evaluation; 0 without it
    unit: int  # the trained tokens of one unit
    packed: int  # that unit with its context
    tree: int  # all that grows from one prompt

    @classmethod
    def of(cls, settings: Settings, context: int, prompt: int) -> Lengths:
        """`prompt` is the length of a prompt, and of each observation in an environment."""
        agent, segment = settings.environment, settings.segment_tokens
        seen = min(agent.turns, agent.history + 1 or agent.turns) if agent.name else 1
        if agent.name:
            context = min(context, agent.context or context)

        def path_of(response: int) -> int:
            return min(seen * (prompt + response), context)

        evaluations = [settings.eval, *map(settings.eval.for_set, settings.eval.sets)]
        limit = max(own.max_new_tokens or settings.response_tokens for own in evaluations)
        evaluated = path_of(limit) if settings.eval.every and settings.data.eval else 0
        path = path_of(settings.response_tokens)
        nodes = sum(itertools.accumulate(settings.branching, operator.mul))
        if not agent.name:
            tree = prompt + (settings.rollout.token_budget or nodes * segment)
            return cls(path, evaluated, min(segment, path), path, tree)

        whole = settings.credit.name == "group" and settings.credit.unit == "episode"
        turns = agent.turns if whole else 1
        # Turns that see a short history share no path, so an episode's unit holds one for each.
        packed = path * (turns if seen < agent.turns else 1)
        return cls(
            path, evaluated, min(turns * segment, packed), packed, nodes * (prompt + segment)
        )


def longest_row(tokens: int, row_tokens: int) -> int:
    """The row that the packer gives to a unit of this many tokens with its context."""
    forest = Forest()
    forest.units.append(Unit((forest.add(forest.add(None, [0]), [0] * (tokens - 1)),), 0, 0))
    (packed,) = pack(forest, [0], 1, [row_tokens], rung(tokens, 1))
    return max(packed.tokens.shape[1], row_tokens)
