"""The forest of token segments that passes from rollout to rewards, credit and update."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

# A shorter common prefix saves less than the part-filled cache block that it costs.
SHORTEST_HEADER = 8


def random_stream(*parts: object) -> int:
    """A 64-bit key. Keys follow from what a node is, never from how it is batched."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


@dataclass
class Node:
    """A run of tokens, given or sampled, that continues its parent."""

    path: tuple[int, ...]  # from its root down to itself; sorting by it is depth-first order
    start: int  # the position of its first token
    tokens: list[int]
    stream: int = 0
    budget: int = 0  # the most tokens to sample; 0 where they are given
    logp: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    stopped: bool = False  # it ends with a stop token or a stop text
    children: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def first_input(self) -> int:
        """The position of its first input; see `Forest.inputs`."""
        return max(self.start - 1, 0)

    @property
    def input_count(self) -> int:
        return self.end - 1 - self.first_input


@dataclass
class Unit:
    """Nodes that get one advantage: a response, an edge or turns. No node is in two units."""

    nodes: tuple[int, ...]
    group: int  # units of a group are compared with each other
    prompt: int  # units of a prompt stay in one mini-batch, where they share its prefix
    reward: float = math.nan
    advantage: float = math.nan  # set where a credit rule has done the comparing


@dataclass
class Forest:
    nodes: list[Node] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    _pieces: dict[tuple[int | None, tuple[int, ...]], int] = field(default_factory=dict)

    def add(self, parent: int | None, tokens: Sequence[int], stream: int = 0) -> int:
        """Adds given tokens, as a root or below a finished node."""
        above = () if parent is None else self.nodes[parent].path
        start = 0 if parent is None else self.nodes[parent].end
        self.nodes.append(Node((*above, len(self.nodes)), start, list(tokens), stream))
        return len(self.nodes) - 1

    def branch(self, parent: int, budget: int) -> int:
        """Adds a child for the sampler to fill, with randomness of its own."""
        above = self.nodes[parent]
        child = self.add(parent, (), random_stream(above.stream, above.children))
        above.children += 1
        self.nodes[child].budget = budget
        return child

    def add_prompts(self, prompts: Sequence[Sequence[int]], streams: Sequence[int]) -> list[int]:
        """Adds prompts below one header that holds the prefix common to all of them."""
        shared = 0
        if len(prompts) > 1:
            pairs = list(zip(min(prompts, key=list), max(prompts, key=list), strict=False))
            same = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
            shared = min(same, min(map(len, prompts)) - 1)
        if shared < SHORTEST_HEADER:
            header, shared = None, 0
        else:
            header = self.add(None, prompts[0][:shared])
        return [self.add(header, p[shared:], s) for p, s in zip(prompts, streams, strict=True)]

    def add_shared(self, tokens: Sequence[int], piece: int) -> int:
        """Adds a prompt in pieces, reusing those with which an earlier one began. Returns the last.

        This is for prompts that arrive one by one, whose common prefix is not known in advance.
        """
        node = None
        for start in range(0, len(tokens), piece):
            key = node, tuple(tokens[start : start + piece])
            if key not in self._pieces:
                self._pieces[key] = self.add(*key)
            node = self._pieces[key]
        assert node is not None
        return node

    def inputs(self, index: int) -> list[int]:
        """Its parent's last token and all its own but the last.

        So every token's log-probability is computed inside the token's own node.
        """
        node = self.nodes[index]
        before = self.nodes[node.path[-2]].tokens[-1:] if node.start else []
        return (before + node.tokens)[:-1]

    def last_token(self, index: int) -> int:
        node = self.nodes[index]
        return (node.tokens or self.nodes[node.path[-2]].tokens)[-1]

    def response(self, index: int) -> list[int]:
        """The tokens on the path to a node, from its first sampled one."""
        path = [self.nodes[i] for i in self.nodes[index].path]
        first = next(depth for depth, node in enumerate(path) if node.budget)
        return [token for node in path[first:] for token in node.tokens]

    def context(self, units: Sequence[int]) -> tuple[int, ...]:
        """These units' nodes with their ancestors, each once. Turns may lie on several paths."""
        nodes = (node for unit in units for node in self.units[unit].nodes)
        return tuple(dict.fromkeys(i for node in nodes for i in self.nodes[node].path))

    def unit_lengths(self) -> np.ndarray:
        lengths = [sum(len(self.nodes[i].tokens) for i in unit.nodes) for unit in self.units]
        return np.array(lengths, np.int32)

    def extend(self, other: Forest) -> int:
        """Takes in another forest's nodes and units. Returns what was added to its node numbers."""
        shift = len(self.nodes)
        self.nodes += [replace(n, path=tuple(i + shift for i in n.path)) for n in other.nodes]
        self.units += [replace(u, nodes=tuple(i + shift for i in u.nodes)) for u in other.units]
        return shift
