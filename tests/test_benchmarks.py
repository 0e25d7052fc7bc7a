"""A tiny version of each benchmark, so that none rots."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SMOL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
TUNIX_PYTHON = os.environ.get("TUNIX_PYTHON")  # of an environment that has google-tunix


def solved(n):
    """A row in the form of GSM8K's model solutions, with an `answer` as well."""
    lines = f"She has {n} + 1 = {n + 1} pens.\nThen she has twice that.\nA: "
    attempts = {
        f"model_{i}": {"solution": f"{lines}{given}", "is_correct": given == 2 * n + 2}
        for i, given in enumerate([2 * n + 2, 2 * n + 2, n])
    }
    truth = {"ground_truth": f"{lines}{2 * n + 2}", "answer": str(2 * n + 2)}
    return {"question": f"What is twice {n} + 1?", **truth, **attempts}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            f"speed.py {SMOL} --data arithmetic --steps 2 --prompts 1 --group-size 2 "
            "--max-new-tokens 4",
            "the rate of trl",
        ),
        pytest.param(
            f"speed.py {SMOL} --data arithmetic --steps 2 --prompts 1 --group-size 2 "
            f"--max-new-tokens 4 --trainers tunix --tunix-python {TUNIX_PYTHON}",
            "own sampler",
            marks=pytest.mark.skipif(not TUNIX_PYTHON, reason="TUNIX_PYTHON is not set"),
        ),
        (
            "learning.py --config tiny --workdir runs --seeds 1 --objectives --plot curve.png "
            "--config.steps=2 --config.eval.problems=4",
            "| shuffled |",
        ),
        ("commands.py --only plan", "| `plan` | 8 hosts |"),
        ("objectives.py --step-seconds 1 --objectives grpo", "| gopo with chi2 |"),
        ("trees.py --model tiny --embedder hashing --segment-tokens 2 --steps 1", "500 prompts"),
        ("merging_values.py --config tiny --samples s.json --problems 16", "| The default |"),
        (
            f"evaluation.py {SMOL} --data solved.jsonl --problems 1 --samples 2 "
            "--max-new-tokens 4 --warm",
            "| transformers |",
        ),
        (
            f"agents.py {SMOL} --games 1 --group-size 2 --turns 2 --opening 4 --reply 2 "
            "--max-new-tokens 2 --delays 0.01",
            "| transformers' generate |",
        ),
        ("search_index.py --passages 200", "on disk"),
        ("alfworld_random.py --episodes 1 --turns 2", "2 turns"),
        ("tiny_agent.py --steps 1 --output agent", "Wrote agent"),
        ("grader.py --solutions solved.jsonl --sets solved.jsonl", "agrees on 12/12"),
        ("merging_gsm8k.py solved.jsonl", "| all (chance) | 24 | 33.3%"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_benchmark_runs(command, expected, tmp_path):
    (tmp_path / "solved.jsonl").write_text("".join(f"{json.dumps(solved(n))}\n" for n in range(4)))
    script, *flags = command.split()
    result = subprocess.run(
        [sys.executable, BENCHMARKS / script, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert expected in result.stdout
