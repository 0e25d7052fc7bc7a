"""The command, with real training in its second process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from sweep_support import SMALL, flags, tiny

import geopo
from geopo.sweeping import worker
from geopo.workdir import Workdir

pytestmark = pytest.mark.slow

REWARDS = """
import os, signal
def fine(completions, **_):
    return [len(set(text)) for text in completions]
def raises(completions, **_):
    return 1 / 0 if os.path.exists("broken") else fine(completions)
def dies(completions, **_):
    return os.kill(os.getpid(), signal.SIGKILL) if os.path.exists("broken") else fine(completions)
"""


def command(text):
    start = [sys.executable, "-m", "geopo", "sweep", "--config=tiny", "--workdir=w"]
    return [*start, *flags(f"{SMALL} {text}")]


def untimed(rows):
    return [{key: value for key, value in row.items() if "time" not in key} for row in rows]


def test_it_outlives_its_runs_and_the_best_one_exports(tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    (tmp_path / "broken").touch()
    sweep = command("sweep.settings.reward.name=r.py:dies,r.py:raises,r.py:fine")
    first = subprocess.run(sweep, cwd=tmp_path, capture_output=True, text=True)
    assert first.returncode == 1 and "Traceback" not in first.stderr, first.stderr
    assert "was killed" in first.stdout and "ZeroDivisionError" in first.stdout
    assert len(list((tmp_path / "w/summaries").iterdir())) == 1

    (tmp_path / "broken").unlink()
    second = subprocess.run(sweep, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert second.stderr.count("geopo: Run ") == 2
    assert "3 runs, 3 settings" in (tmp_path / "w/report.html").read_text()
    best = second.stdout.partition("geopo export --workdir=")[2].split()[0]
    assert geopo.export(best, tmp_path / "hf") == 2
    # Each is the same experiment here, whether it came first in its process or after another.
    runs = [Workdir(run.parent).read_metrics() for run in tmp_path.glob("w/*/run.json")]
    assert len({tuple(row.get("grad_norm") for row in rows) for rows in runs}) == 1


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.kill, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ],
)
def test_a_signal_ends_both_processes(tmp_path, send, number, status):
    run = Workdir(tmp_path / "w/grpo,seed=0")
    sweep = command("steps=100000 sweep.seeds=0,1 data.eval= checkpoint.every=100000")
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(sweep, **options) as process:
        try:
            while not run.read_metrics():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            children = psutil.Process(process.pid).children()
            send(process.pid, number)
            errors = process.communicate(timeout=120)[1]  # once the second has closed it too
        finally:
            process.kill()
    assert process.returncode == status and "Traceback" not in errors and children
    assert not (tmp_path / "w/grpo,seed=1").exists()
    if number != signal.SIGKILL:
        assert run.checkpoint_steps() == [run.read_metrics()[-1]["step"]]


def test_with_the_accelerator_in_hand_it_trains_here_as_train_does(tmp_path, monkeypatch):
    import jax

    monkeypatch.setattr(worker, "_holds_accelerator", lambda: True)
    monkeypatch.delattr(worker.Worker, "_start")
    small = f"{SMALL} checkpoint.every=0"
    alone = geopo.train(tiny(f"{small} seed=2"), tmp_path / "alone")
    geopo.sweep(tiny(small), tmp_path / "w")
    arrays = len(jax.live_arrays())
    geopo.sweep(tiny(f"{small} sweep.seeds=0,1,2"), tmp_path / "w")
    assert len(jax.live_arrays()) <= arrays
    assert untimed(Workdir(tmp_path / "w/grpo,seed=2").read_metrics()) == untimed(alone)


def test_a_process_is_kept_for_so_many_runs(monkeypatch):
    tell = "import os, geopo.sweeping.worker as w\nw._attempt = lambda *_: w.Outcome(os.getpid())"
    monkeypatch.setattr(worker, "PROGRAM", tell + worker.PROGRAM)
    monkeypatch.setattr(worker, "RUNS_IN_A_PROCESS", 2)
    with closing(worker.Worker()) as one:
        pids = [one.train(None, "") for _ in range(4)]
    assert pids[0] == pids[1] != pids[2] == pids[3]
    assert not any(map(psutil.pid_exists, pids))


def test_in_a_bucket(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "storage")
    from bucket_server import Bucket

    bucket = Bucket()
    try:
        sweep = [*command("checkpoint.every=0"), "--workdir=gs://bucket/w"]
        options = {"env": bucket.environment(tmp_path), "capture_output": True, "text": True}
        first, second = (subprocess.run(sweep, **options) for _ in range(2))
    finally:
        bucket.shutdown()
        bucket.server_close()
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert "gs://bucket/w/report.html" in second.stderr and "geopo: Run " not in second.stderr
    assert first.stdout == second.stdout and not bucket.strays
