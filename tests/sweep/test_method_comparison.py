"""benchmarks/comparison*.py"""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sweep_support import MadeUpTraining

import geopo
from geopo.reporting.intervals import Interval
from geopo.reporting.runs import Run
from geopo.reporting.sweep_table import Results, Row
from geopo.schema import build
from geopo.settings import DataSettings
from geopo.sweeping.grid import Grid
from geopo.sweeping.worker import Worker
from geopo.tasks.problems import overlap
from geopo.tasks.sources import load_problems

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def made_up(**curves):
    metrics = {key.replace("_unit", "/unit"): np.array(v, float) for key, v in curves.items()}
    return Run("", None, {}, metrics | {"step": np.arange(len(next(iter(metrics.values())))) + 1})


def test_the_search_is_fair_and_sees_no_test_problem(script):
    comparison = script("comparison")
    runs = Grid(comparison.get_config(), {}).runs
    assert len(runs) == 27 and comparison.REAL.search_seed not in comparison.REAL.seeds
    for key in ("train.token_budget", "train.updates", "data.eval", "rollout.max_new_tokens"):
        assert len({str(run.config[key]) for run in runs}) == 1
    final = build(comparison.final_config(comparison.REAL, {}).to_dict())
    train, validation, test = (
        load_problems(source, DataSettings(), split=split, required=())
        for (source,), split in [
            (final.data.train, "train"),
            (runs[0].settings.data.eval, "test"),
            (final.data.eval, "test"),
        ]
    )
    assert overlap(train, validation, test) == [0, 0] and overlap(validation, test) == [0]


def test_each_method_goes_on_at_its_best_rate_once_it_has_tried_all(script, tmp_path, monkeypatch):
    comparison = script("comparison")
    monkeypatch.setattr(Worker, "train", training := MadeUpTraining())
    training.failing = {"ripo,learning_rate=3e-06,seed=0"}
    training.score = lambda s: s.optimizer.learning_rate * (s.objective["name"] == "holder")
    few = {"steps": 7, "sweep.methods": ("grpo", "holder", "ripo")}
    winners = comparison.winners_of(geopo.sweep(comparison.get_config(), tmp_path, overrides=few))
    final = Grid(comparison.final_config(comparison.REAL, winners), {}).runs
    rates = {run.method: run.settings.optimizer.learning_rate for run in final}
    assert rates == {"grpo": 3e-6, "holder": 3e-5} and len(final) == 6
    assert final[1].settings.objective["schedule_steps"] == 7


def test_the_control_is_the_finals_grpo_at_the_usual_rate(script):
    comparison = script("comparison")
    rates = {"grpo": 3e-5, "gopo": 3e-6, "tree": 3e-6}
    winners = {name: Run("", None, {comparison.RATE: rate}, {}) for name, rate in rates.items()}
    control, final = (
        [
            run.settings
            for run in Grid(make(comparison.REAL, winners), {}).runs
            if run.method == "grpo"
        ]
        for make in (comparison.control_config, comparison.final_config)
    )
    assert [settings.optimizer.learning_rate for settings in control] == [3e-6] * 3
    for part in ("seed", "objective", "rollout", "train", "data", "eval"):
        assert [getattr(s, part) for s in control] == [getattr(s, part) for s in final]


def test_a_method_at_another_rate_is_not_judged_against_the_control(script):
    def row(method, rate, end):
        curves = [made_up(entropy=[1, 1, end + seed / 1000]).metrics for seed in range(3)]
        runs = [Run("", None, {"optimizer.learning_rate": rate}, metrics) for metrics in curves]
        return Row(method, {}, [""] * 3, runs)

    page = script("comparison_page")
    grpo, gopo, ripo = row("grpo", 3e-6, 0.1), row("gopo", 1e-5, 0.4), row("ripo", 3e-6, 0.4)

    def judged(control):
        peers = page.at_one_rate(Results("", [grpo, gopo, ripo], {}), Results("", [control], {}))
        found = page.findings(page.finished(peers), {})
        return peers.rows, [each for each in found if each.verdict != page.UNFINISHED]

    (first, second), found = judged(control := row("grpo", 3e-6, 0.4))
    assert first is control and second is ripo
    assert found[1].measured.startswith("×1.00")
    assert judged(row("grpo", 3e-5, 0.4))[1] == []


@pytest.mark.parametrize(
    ("low", "high", "margin", "expected"),
    [
        (0.1, 0.5, 1, "shows"),
        (-0.5, 0.9, 1, "does not show"),
        (-3, -2, 1, "does not show"),
        (-0.5, 1.5, 1, "cannot be told"),
        (0, 0, 1, "cannot be told"),
        (-0.5, -0.1, -1, "shows"),
        (-0.9, 2, -1, "does not show"),
        (-1.5, 0.5, -1, "cannot be told"),
    ],
)
def test_the_rule(script, low, high, margin, expected):
    verdict = script("comparison_claims").verdict
    assert verdict(Interval((low + high) / 2, low, high), margin).startswith(expected)


@pytest.mark.parametrize(("slope", "expected"), [(0.2, "shows"), (0.1, "does not show")])
def test_going_further_along_the_same_frontier_is_not_more_reward(script, slope, expected):
    def runs(kl, slope):
        return [made_up(kl_unit=kl, reward=slope * kl + seed / 1000) for seed in range(3)]

    sentiment = {"dar": runs(np.arange(9), slope), "grpo_kl": runs(np.arange(9) / 4, 0.1)}
    *others, against_grpo, against_dpo = script("comparison_claims").findings({}, sentiment)
    assert against_grpo.verdict == expected
    assert against_grpo.measured.startswith(f"{slope - 0.1:+.3f}"[1:], 1)
    assert {finding.verdict for finding in (*others, against_dpo)} == {"not finished"}


@pytest.mark.parametrize(
    ("ripo", "grpo", "expected"),
    [(0.9, 0.2, "shows"), (0.9, 0.9, "cannot be told"), (0.2, 0.1, "does not show")],
)
def test_no_collapse_counts_only_where_grpo_collapses(script, ripo, grpo, expected):
    final = {
        method: [made_up(entropy=[1, 1, end + seed / 1000]) for seed in range(3)]
        for method, end in {"ripo": ripo, "grpo": grpo}.items()
    }
    assert script("comparison_claims").findings(final, {})[3].verdict.startswith(expected)


@pytest.mark.slow
def test_the_whole_comparison_on_the_tiny_model(tmp_path):
    def run(name, flag):
        command = [sys.executable, BENCHMARKS / name, "--workdir=w", flag]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    run("comparison.py", "--tiny")
    page = run("comparison_page.py", "--page=page.md")
    assert "not finished" not in page and page.count("**") == 2 * 9
    assert "## The claims at one rate" in page
    assert (tmp_path / "page.png").exists() and (tmp_path / "page_kl.png").exists()
    for summary in tmp_path.glob("w/*/summaries/gopo*[02].json"):
        summary.unlink()
    assert run("comparison_page.py", "--page=page.md").count("not finished") == 2
