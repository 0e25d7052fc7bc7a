"""One prompt's graph with its texts and credit, as a run keeps it."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from geopo.errors import GeopoError
from geopo.graph.credit import Credit
from geopo.graph.state_graph import StateGraph

FORMAT_VERSION = 1


@dataclass(frozen=True)
class NodeRecord:
    """A state and the edge into it. The fields from `class_id` on are those of `Credit`."""

    parent: int
    text: str
    tokens: int
    reward: float | None
    class_id: int
    score: float | None
    advantage: float
    correctness: float
    efficiency: float


@dataclass(frozen=True)
class GraphRecord:
    prompt: str
    nodes: tuple[NodeRecord, ...]

    @classmethod
    def of(
        cls,
        graph: StateGraph,
        credit: Credit,
        prompt: str,
        texts: Sequence[str],
        token_counts: Sequence[int],
    ) -> GraphRecord:
        """`texts` and `token_counts` hold each node's own segment, with "" and 0 for the root."""
        size = len(graph.parents)
        if not len(texts) == len(token_counts) == size:
            raise GeopoError(
                f"texts and token_counts need {size} entries: a node each, root first."
            )
        nodes = (
            NodeRecord(
                parent=parent,
                text=texts[node],
                tokens=int(token_counts[node]),
                reward=_unless_nan(graph.rewards[node]),
                class_id=int(credit.classes[node]),
                score=_unless_nan(credit.scores[node]),
                advantage=float(credit.advantages[node]),
                correctness=float(credit.correctness[node]),
                efficiency=float(credit.efficiency[node]),
            )
            for node, parent in enumerate(graph.parents)
        )
        return cls(prompt, tuple(nodes))

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> GraphRecord:
        try:
            saved = json.loads(text)
            if saved["version"] == FORMAT_VERSION:
                return cls(saved["prompt"], tuple(NodeRecord(**node) for node in saved["nodes"]))
        except (ValueError, KeyError, TypeError) as error:
            raise GeopoError(f"This is not a saved graph: {error!r}.") from error
        raise GeopoError(
            f"This graph was saved in format {saved['version']}; geopo reads {FORMAT_VERSION}."
        )


def _unless_nan(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
