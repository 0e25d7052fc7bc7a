"""The archives were written on Python 3.11 and JAX 0.10.2, and newer code must never remake them.

`format_1` is by commit 6413493, and `format_1_lora` by 05d3645. Each holds a run of two steps, its
evaluation and export, and the metrics of two steps more.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import geopo
from geopo.workdir import Workdir


@pytest.fixture(params=["format_1", "format_1_lora"])
def expected(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_it_exports_the_same_weights_and_reports(expected):
    assert geopo.export("run", "exported") == 2
    np.testing.assert_equal(
        load_file("exported/model.safetensors"), load_file("step-2.safetensors")
    )
    assert len(geopo.load_rollout("run").rows) == 16
    assert "<html" in geopo.report("run").read_text()


@pytest.mark.slow
def test_it_evaluates_and_resumes_as_it_did(expected):
    geopo.evaluate(workdir="run", output="again")
    before, now = (
        Workdir(folder).read_rows("responses/digits.greedy.00000000.jsonl")
        for folder in ("evaluation", "again")
    )
    assert len(before) == 4
    assert [{key: row[key] for key in before[0]} for row in now] == before

    rows = geopo.train(geopo.load_config("tiny", expected["overrides"] | {"steps": 4}), "run")
    for row, wanted in zip(rows, expected["metrics"], strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    best = [3] if "checkpoint.best" in expected["overrides"] else []
    assert Workdir("run").checkpoint_steps() == [*best, 4]
