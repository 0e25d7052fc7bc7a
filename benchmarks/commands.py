"""Times each command but a full-size training step, on a small input and on one ten times as large.

    python benchmarks/commands.py

Each is a process of its own, as a user runs it, with the usual compilation cache. The models are
small and random, so that geopo's own work shows.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time

QUIET = "--config.eval.every=0 --config.checkpoint.every=0 --config.steps=3"
WIDE = "hidden_size=512", "intermediate_size=2048"  # 3.8 million weights a layer


def commands(n):
    """By what is timed: its input, and its arguments. Later ones use earlier ones' folders."""
    model = " ".join(f"--config.model.overrides.{x}" for x in (*WIDE, f"num_hidden_layers={3 * n}"))
    saved = (
        f"train --config=tiny --workdir=saved {model} --config.eval.every=0 "
        "--config.rollout.prompts=2 --config.rollout.group_size=2 --config.train.row_tokens=64"
    )
    weights = f"{11.4 * n:.0f} million weights"
    return {
        "A step, and a save": (weights, f"{saved} --config.steps=1"),
        "Resuming, a step, and a save": (weights, f"{saved} --config.steps=2"),
        "`export`": (weights, "export --workdir=saved --output=exported"),
        "Three steps of graphs": (
            f"{16 * n} prompts",
            f"train --config=tiny --workdir=run0 {QUIET} --config.rollout.kind=graph "
            f"--config.rollout.prompts={16 * n}",
        ),
        "Three steps of an agent": (
            f"{8 * n} games",
            f"train --config=tiny_search --workdir=agent {QUIET} --config.rollout.prompts={8 * n}",
        ),
        "`eval`": (
            f"200 problems × {4 * n}",
            f"eval --config=tiny --output=evaluated --samples={4 * n}",
        ),
        "`report`": (
            f"{3 * n} runs",
            "report --output=report.html " + " ".join(f"run{i}" for i in range(3 * n)),
        ),
        "`plan`": (f"{8 * n} hosts", f"plan --config=tiny --topology=h100x{64 * n}"),
    }


def run(arguments, folder, status=0):
    """Seconds and peak memory."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "geopo", *arguments.split()]
    process = subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
    _, ending, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        sys.exit(f"geopo {arguments} failed.")
    return f"{time.perf_counter() - started:.2f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def measure(scale, only):
    with tempfile.TemporaryDirectory() as folder:
        for name, (size, arguments) in commands(scale).items():
            if only and arguments.split()[0] not in only:
                continue
            if arguments.startswith("report"):
                for copy in arguments.split()[3:]:
                    shutil.copytree(f"{folder}/run0", f"{folder}/{copy}")
            yield name, f"{size} | {run(arguments, folder)}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", help="commands; export and report need train's runs")
    only = parser.parse_args().only
    print("| | Small | | Large | |\n|---|---|---|---|---|")
    print(f"| `--help` | | {run('--help', None)} | | |")
    misspelt = "train --config=quickstart --workdir=none --config.stesp=1"
    print(f"| A config error | | {run(misspelt, None, status=1)} | | |", flush=True)
    for (name, small), (_, large) in zip(measure(1, only), measure(10, only), strict=True):
        print(f"| {name} | {small} | {large} |", flush=True)


if __name__ == "__main__":
    main()
