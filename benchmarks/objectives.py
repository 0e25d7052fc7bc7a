"""Times each objective's own arithmetic in one step of the speed benchmark's size.

    python benchmarks/objectives.py --step-seconds 50

That is the constants of the rollout, and the loss and its gradient in each micro-batch, padding
included. It leaves out the model's passes, such as those of the reference.
"""

import argparse
import timeit

import jax
import numpy as np

import geopo
from geopo.models.scoring import ROW_TOKENS
from geopo.objectives import OBJECTIVES
from geopo.packing import UNIT_SPACE

TOKENS, GROUP, MICRO_BATCHES = 256, 8, 8


def seconds(objective):
    """An upper bound: every micro-batch is charged for the rollout's constants too."""
    rng = np.random.default_rng(0)
    shape = UNIT_SPACE * ROW_TOKENS["cpu"][0] // TOKENS // GROUP, GROUP, TOKENS
    names = "old_logp", "ref_logp", "values", "old_values"
    arrays = {name: -0.1 * rng.random(shape, np.float32) for name in names}
    arrays |= {"mask": np.ones(shape, bool), "rewards": rng.random(shape[:2], np.float32)}
    step = jax.jit(jax.value_and_grad(lambda logp, rest: objective(logp, **rest), has_aux=True))
    inputs = jax.device_put((arrays["old_logp"] + 0.01, arrays))
    times = timeit.repeat(lambda: jax.block_until_ready(step(*inputs)), number=1, repeat=21)
    return MICRO_BATCHES * np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-seconds", type=float, required=True, help="from speed.py")
    parser.add_argument("--objectives", nargs="+", default=list(OBJECTIVES))
    work = parser.parse_args()
    objectives = {name: geopo.make_objective(name) for name in work.objectives}
    objectives["gopo with chi2"] = geopo.make_objective("gopo", chi2=1.0)
    print("| Objective | ms a step | Share of a GRPO step |\n|---|---|---|")
    for name, objective in objectives.items():
        taken = seconds(objective)
        print(f"| {name} | {1000 * taken:.1f} | {taken / work.step_seconds:.3%} |")


if __name__ == "__main__":
    main()
