import json
import shutil
import signal
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from run_support import names, read_rows, train

from geopo import GeopoError
from geopo.paths import anchored
from geopo.training import checkpoints, progress
from geopo.workdir import Workdir


def read_events(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    (path,) = (folder / "tensorboard").iterdir()
    events = list(LegacyEventFileLoader(str(path)).Load())
    assert events[0].file_version == "brain.Event:2"
    return events[1:]


def test_samples_run_from_best_to_worst(finished_run):
    rows = read_rows(finished_run / "samples/000002.jsonl")
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    assert len(rows) == 4 and rewards == sorted(rewards, reverse=True) and rewards[0] > rewards[-1]
    assert all(row["step"] == 2 for row in rows)
    assert all(row["prompt"][-1] == " abcd"[int(row["answer"])] for row in rows)


def test_a_resume_logs_each_step_once_and_leaves_nothing_stale(run_copy):
    shutil.rmtree(run_copy / "checkpoints/2")
    (run_copy / "samples/000009.jsonl").touch()
    (run_copy / "samples/notes.txt").touch()
    rows = train(run_copy, objective__kl=0.5, steps=3, log__rollouts_every=0)
    assert names(run_copy / "rollouts") == ["000001.json"]
    assert names(run_copy / "samples") == [*(f"00000{i}.jsonl" for i in (1, 2, 3)), "notes.txt"]
    events = read_events(run_copy)
    assert [event.step for event in events] == [row["step"] for row in rows] == [1, 2, 3]
    for event, row in zip(events, rows, strict=True):
        drawn = {value.tag: value.simple_value for value in event.summary.value}
        assert {"step": event.step, **drawn} == pytest.approx(row)
    (versions,) = json.loads((run_copy / "run.json").read_text())["versions"]
    assert versions["python"] in sys.version and sum(versions["devices"].values()) >= 1


def test_wandb_resumes_the_same_run(run_copy, monkeypatch):
    wandb = MagicMock()
    wandb.init.return_value.step = 2  # it has step 1, and missed step 2
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    run_id = Workdir(run_copy).read_record()["id"]
    train(run_copy, objective__kl=0.5, steps=3, log__wandb="project")
    wandb.init.assert_called_once_with(project="project", name="run", id=run_id, resume="allow")
    assert [call.kwargs["step"] for call in wandb.init.return_value.log.call_args_list] == [2, 3]
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(GeopoError, match=r"\.\[wandb\]"):
        train(run_copy, objective__kl=0.5, steps=4, log__wandb="project")


def test_a_finished_run_without_checkpoints_is_left_alone(run_copy, capsys):
    shutil.rmtree(run_copy / "checkpoints")
    before = (run_copy / "metrics.jsonl").read_bytes()
    train(run_copy, objective__kl=0.5, checkpoint__every=0)
    assert "has finished its 2 steps" in capsys.readouterr().err
    assert (run_copy / "metrics.jsonl").read_bytes() == before


def test_a_folder_with_a_model_of_its_own_is_refused(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").touch()
    with pytest.raises(GeopoError, match="has a model/"):
        train(tmp_path)


def test_ctrl_c_in_a_save_leaves_the_checkpoint_whole(tmp_path, monkeypatch):
    asdict = checkpoints.asdict

    def interrupted(position):
        signal.raise_signal(signal.SIGINT)
        return asdict(position)

    monkeypatch.setattr(checkpoints, "asdict", interrupted)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, objective__kl=0.5)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert names(tmp_path / "checkpoints") == ["1"]
    assert checkpoints.Checkpoints(Workdir(tmp_path)).position(1).step == 1


def test_plain_progress_is_sparse_and_ignores_compilation(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress.ProgressDisplay(0, 1000, True) as display:
        for step in range(1, 41):
            seconds = 500 if step == 1 else 0.125
            clock.now += seconds
            display.show(
                {"step": step, "reward": 0, "completions/mean_length": 1, "step_time": seconds}
            )
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == [f"{n}/1000" for n in (1, 9, 17, 25, 33, 40)]
    assert lines[-1].endswith("0:02:00 left")


def test_only_names_of_existing_files_are_anchored(tmp_path):
    for name in ("tiny", "digits", "math", "sets", "r.py", "run"):
        (tmp_path / name).touch()
    config = {
        "init_from": "run@3",
        "model": {"name": "tiny"},
        "data": {"train": ["digits", "sets@train", "hf:a/b@test"]},
        "reward": {"name": ["math", "r.py:f", "model:sets", "model:a/b"]},
    }
    assert anchored(config, str(tmp_path)) == {
        "init_from": f"{tmp_path}/run@3",
        "model": {"name": "tiny"},
        "data": {"train": ["digits", f"{tmp_path}/sets@train", "hf:a/b@test"]},
        "reward": {"name": ["math", f"{tmp_path}/r.py:f", f"model:{tmp_path}/sets", "model:a/b"]},
    }


def test_the_time_left_ends_with_the_token_budget(capsys):
    row = {"reward": 0.0, "completions/mean_length": 1, "step_time": 10.0}
    with progress.ProgressDisplay(0, 1000, True, token_budget=550) as display:
        for step in (1, 2):
            display.show(row | {"step": step, "num_tokens": 100 * step})
    assert "0:00:40 left" in capsys.readouterr().err
