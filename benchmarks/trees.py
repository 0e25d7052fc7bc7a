"""Times a step on trees against one on chains with as many responses, and the graph builder alone.

    python benchmarks/trees.py

No stop token is sampled, so every segment is full. Rewards are random.
"""

import argparse
import math
import tempfile
import time
from contextlib import ExitStack

import numpy as np

import geopo
from geopo import runtime
from geopo.config import with_overrides
from geopo.experiment import resolve
from geopo.graph import StateGraph
from geopo.training.checkpoints import Checkpoints, Position
from geopo.training.trainer import Trainer
from geopo.workdir import Workdir

BRANCHING = (2, 5, 4, 2, 2)
PARTS = ("step_time", "time/builder", "time/embedder", "time/summariser")
COUNTS = ("tokens/sampled", "graph/embedder_tokens", "graph/summariser_tokens_written")
NOISE = np.random.default_rng(0)


def random_reward(completions, **_):
    """Never equal, so that no edge is skipped."""
    return NOISE.random(len(completions)).tolist()


def last_step(work, overrides):
    """The metrics of the last step, by when all is compiled."""
    sizes = {
        "model.name": work.model,
        "data.train": "steps",
        "reward.name": f"{__file__}:random_reward",
        "rollout.prompts": work.prompts,
        "rollout.group_size": math.prod(BRANCHING),
        "rollout.max_new_tokens": work.segment_tokens * len(BRANCHING),
        "graph.branching": BRANCHING,
        "graph.embedder": work.embedder,
        "graph.summary_tokens": 16,
    }
    config = with_overrides(geopo.default_config(), sizes | overrides)
    runtime.configure()
    with ExitStack() as stack:
        folder = Workdir(stack.enter_context(tempfile.TemporaryDirectory()))
        trainer = Trainer(*resolve(config), work.steps, stack)
        trainer.load(Checkpoints(folder), Position())
        trainer.policy.sampler.stop_tokens = ()
        return [trainer.step()[1] for _ in range(work.steps)][-1]


def builder_seconds(prompts, width=384):
    """Merging, budget and credit for full trees whose states fall in twenty clusters."""
    rng, seconds = np.random.default_rng(0), 0.0
    for _ in range(prompts):
        clusters = rng.standard_normal((20, width), np.float32)
        graph, layer = StateGraph(0.92), [0]
        for depth, branching in enumerate(BRANCHING, 1):
            most = len(layer) * branching
            noise = 0.1 * rng.standard_normal((most, width), np.float32)
            embeddings, rewards = rng.choice(clusters, most) + noise, rng.integers(0, 2, most)
            started = time.perf_counter()
            parents = np.repeat(layer, graph.branching(layer, branching))
            size, leaves = len(parents), [depth == len(BRANCHING)] * len(parents)
            layer = graph.add_layer(parents, embeddings[:size], None, rewards[:size], leaves)
            if depth == len(BRANCHING):
                graph.credit("graphpo", 0.7, 1.0)
            seconds += time.perf_counter() - started
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--segment-tokens", type=int, default=8)
    parser.add_argument("--steps", type=int, default=2)
    work = parser.parse_args()
    runs = {kind: {"rollout.kind": kind} for kind in ("chain", "tree", "graph")}
    runs["graph, summarised"] = {"rollout.kind": "graph", "graph.summariser": "policy"}
    print("| Rollout |", " | ".join(PARTS + COUNTS), "|\n" + "|---" * 8 + "|")
    for name, overrides in runs.items():
        row = last_step(work, overrides)
        cells = [f"{row.get(key, 0):.3f}" for key in PARTS] + [
            f"{row.get(key, 0)}" for key in COUNTS
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    for prompts in (50, 500):
        print(f"The builder takes {builder_seconds(prompts):.2f} s for {prompts} prompts.")


if __name__ == "__main__":
    main()
