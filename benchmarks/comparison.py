"""Compares nine methods on SmolLM2 and three steps of arithmetic, for the same sampled tokens.

    python benchmarks/comparison.py         # about 16 hours on one core; goes on if run again
    python benchmarks/comparison_page.py    # the table, the plots and the papers' claims

It is four sweeps, whose summaries are kept in benchmarks/comparison/:

    search     each method at the same learning rates, on one seed, scored on the validation split
    final      each method at its best rate, on fresh seeds, scored on the test split
    sentiment  DAR against GRPO with a KL penalty and online DPO, under a learned reward (torch)
    control    GRPO as in final, but at the rate that most methods chose

To time one run of the search: geopo train --config=benchmarks/comparison.py --workdir=runs/one
"""

import argparse
import os
import shutil
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import geopo
from geopo.config import with_overrides

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "benchmarks" / "comparison"
STAGES = SEARCH, FINAL, SENTIMENT, CONTROL = "search", "final", "sentiment", "control"
RATE = "optimizer.learning_rate"


@dataclass(frozen=True)
class Sizes:
    tokens: int = 28_000  # sampled in one run
    prompts: int = 4
    group_size: int = 8
    updates: int = 2
    # Segments of 12 tokens, about one step of arithmetic each. Such a tree samples about as many
    # tokens as the group, and DAPO's penalty, from 48 tokens on, spares a tidy response.
    branching: tuple[int, ...] = (3, 2, 2, 1, 1)
    max_new_tokens: int = 60
    usual_length: int = 40  # of a response, from which the search guesses HölderPO's steps
    learning_rates: tuple[float, ...] = (3e-6, 1e-5, 3e-5)
    search_seed: int = 0
    seeds: tuple[int, ...] = (1, 2, 3)
    validation_problems: int = 200
    test_problems: int = 300
    sentiment_tokens: int = 20_000
    is_tiny: bool = False


REAL = Sizes()
TINY = replace(
    REAL,
    tokens=250,
    branching=(4, 2),
    max_new_tokens=4,
    usual_length=4,
    learning_rates=(2e-3,),
    seeds=(1, 2),
    validation_problems=16,
    test_problems=16,
    sentiment_tokens=500,
    is_tiny=True,
)

METHODS = ("grpo", "dapo", "gspo", "gopo", "holder", "ripo", "dar", "tree", "graphpo")
SENTIMENT_METHODS = ("grpo_kl", "online_dpo", "dar")
GRPO_KL = {"objective.name": "grpo", "objective.kl": 0.04}  # the weight in GRPO's paper
UNTIL_THE_BUDGET = 1000  # steps
# No checkpoint is kept, since 66 of them would take 100 GB. An interrupted run starts again.
EVERY_RUN = {
    "steps": UNTIL_THE_BUDGET,
    "eval.every": UNTIL_THE_BUDGET,
    "checkpoint.every": 0,
    "log.tensorboard": False,
}


def task_config(sizes, overrides):
    shared = {
        "train.token_budget": sizes.tokens,
        "train.updates": sizes.updates,
        "rollout.kind": "chain",
        "rollout.prompts": sizes.prompts,
        "rollout.group_size": sizes.group_size,
        "rollout.max_new_tokens": sizes.max_new_tokens,
        "graph.branching": sizes.branching,
    }
    name = "tiny" if sizes.is_tiny else "graphpo_cpu"
    return geopo.load_config(name, EVERY_RUN | shared | overrides)


def search_config(sizes):
    steps = -(-sizes.tokens // (sizes.prompts * sizes.group_size * sizes.usual_length))
    overrides = {
        "data.eval": f"{'digits' if sizes.is_tiny else 'steps'}@validation",
        "eval.problems": sizes.validation_problems,
        "sweep.methods": METHODS,
        "sweep.seeds": sizes.search_seed,
        "sweep.settings": {RATE: sizes.learning_rates},
        "sweep.overrides": {"holder": {"objective.schedule_steps": steps}},
    }
    return task_config(sizes, overrides)


def final_config(sizes, winners):
    own = {method: {RATE: run.config[RATE]} for method, run in winners.items()}
    if "holder" in own:  # p falls over as many steps as the budget turned out to buy
        own["holder"]["objective.schedule_steps"] = winners["holder"].last_step
    overrides = {
        "eval.problems": sizes.test_problems,
        "train.log_kl": True,
        "sweep.methods": tuple(winners),
        "sweep.seeds": sizes.seeds,
        "sweep.overrides": own,
    }
    return task_config(sizes, overrides)


def control_config(sizes, winners):
    """The rate alone moves entropy and accuracy, so a claim needs GRPO at its method's rate too."""
    usual = statistics.mode(run.config[RATE] for run in winners.values())
    return with_overrides(final_config(sizes, {}), {"sweep.methods": ("grpo",), RATE: usual})


def sentiment_config(sizes):
    overrides = {
        "train.token_budget": sizes.sentiment_tokens,
        "sweep.methods": SENTIMENT_METHODS,
        "sweep.seeds": sizes.seeds,
        "sweep.overrides": {"grpo_kl": GRPO_KL},
    }
    if sizes.is_tiny:
        return task_config(sizes, overrides | {"eval.problems": sizes.test_problems})
    # Paths are relative to the checkout, so that a summary is good on any machine.
    config, data = geopo.load_config("benchmarks/sentiment.py"), Path("runs/sentiment_data")
    data.mkdir(parents=True, exist_ok=True)
    paths = {f"data.{part}": shutil.copy(config.data[part], data) for part in ("train", "eval")}
    paths["reward.name"] = "benchmarks/sentiment.py:positive"
    return with_overrides(config, EVERY_RUN | paths | overrides)


def winners_of(search):
    """The best run of each method that has tried every rate. A tie goes to the lowest rate."""
    winners = {}
    for method in dict.fromkeys(row.method for row in search.rows):
        rows = [row for row in search.rows if row.method == method]
        if all(search.scores(row) for row in rows):
            best = max(rows, key=lambda row: (search.scores(row), -row.values[RATE]))
            winners[method] = best.runs[0]
    return winners


def get_config():
    return search_config(REAL)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workdir", type=Path, help="default: benchmarks/comparison")
    parser.add_argument("--tiny", action="store_true", help="a trial on the tiny model")
    work = parser.parse_args()
    if work.tiny and not work.workdir:
        parser.error("--tiny needs a --workdir of its own")
    sizes, folder = TINY if work.tiny else REAL, (work.workdir or FOLDER).resolve()
    os.chdir(ROOT)
    failed = []

    def run(stage, config):
        results = geopo.sweep(config, folder / stage)
        print(f"\n{stage}: {results}\n", flush=True)
        failed.extend(results.failed)
        return results

    if winners := winners_of(run(SEARCH, search_config(sizes))):
        run(FINAL, final_config(sizes, winners))
        run(CONTROL, control_config(sizes, winners))
    run(SENTIMENT, sentiment_config(sizes))
    if failed:
        sys.exit(f"{len(failed)} of the runs failed. The same command tries again.")


if __name__ == "__main__":
    try:
        main()
    except geopo.GeopoError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
