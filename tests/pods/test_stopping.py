"""Signals, the timing of checkpoints, and running out of memory, on one host."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from pod_support import CONTEXT, WAIT_SECONDS, command, saved_steps, train, untimed, weights

from geopo import GeopoError, cli, hosts, interrupts
from geopo.models.pretrained import Pretrained
from geopo.rollout.policy import Policy
from geopo.rollout.sampler import Session
from geopo.training import loop
from geopo.training.optimizer import Optimizer
from geopo.training.trainer import Trainer

EVALUATING = {"eval.every": 2, "log.tensorboard": False}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"), EVALUATING)
    return untimed(folder), weights(folder)


def signal_in_call(patch, owner, name, call, number=signal.SIGTERM):
    method, calls = getattr(owner, name), []

    def signalling(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(number)
        return method(*arguments, **options)

    patch.setattr(owner, name, signalling)


@pytest.mark.parametrize(
    ("place", "saved"),
    [
        pytest.param((Trainer, "load", 1), [], id="loading", marks=pytest.mark.slow),
        pytest.param((Trainer, "step", 2), [1], id="rollout", marks=pytest.mark.slow),
        pytest.param((Optimizer, "apply", 2), [1], id="update"),
        pytest.param((Policy, "complete", 2), [2], id="evaluation", marks=pytest.mark.slow),
        pytest.param((Policy, "complete", 3), [3], id="last evaluation"),
    ],
)
def test_a_stopped_run_resumes_as_if_it_never_had(place, saved, unbroken, tmp_path, monkeypatch):
    usual = list(map(signal.getsignal, interrupts.SIGNALS))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        signal_in_call(patch, *place)
        train(tmp_path, EVALUATING)
    assert list(map(signal.getsignal, interrupts.SIGNALS)) == usual
    assert saved_steps(tmp_path) == saved
    train(tmp_path, EVALUATING)
    assert untimed(tmp_path) == unbroken[0]
    np.testing.assert_equal(weights(tmp_path), unbroken[1])


@pytest.mark.parametrize("overlap", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ctrl_c_ends_a_wait_for_a_reward(overlap, tmp_path, monkeypatch):
    monkeypatch.setenv("POD_FAULT", str(int(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, {"reward.overlap": overlap})
    assert saved_steps(tmp_path) == [1]


def test_without_checkpoints_a_signal_saves_nothing(tmp_path, monkeypatch, capsys):
    signal_in_call(monkeypatch, Trainer, "step", 2)
    with pytest.raises(SystemExit):
        train(tmp_path, {"checkpoint.every": 0})
    assert saved_steps(tmp_path) == []
    assert "not saved" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_the_command_exits_though_its_reward_never_returns(number, status, tmp_path):
    assert command(tmp_path, [str(int(number))])[0] == [status]
    assert saved_steps(tmp_path / "run") == [1]


def press_twice_while_python_cannot_act(host):
    def press():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupts.SIGNALS)
        for _ in range(2):
            time.sleep(0.2)
            signal.raise_signal(signal.SIGINT)

    def load(*_):
        signal.pthread_sigmask(signal.SIG_BLOCK, interrupts.SIGNALS)
        threading.Thread(target=press).start()
        time.sleep(600)

    Trainer.load = load


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_command_at_once(tmp_path):
    statuses, (error,) = command(tmp_path, [""], press_twice_while_python_cannot_act)
    assert statuses == [130]
    assert "Interrupted" not in error  # no code of the main thread ran


def test_a_second_ctrl_c_raises_where_the_first_would_wait():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.listening():
        for press in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
    assert reached == [1]
    assert interrupts.requested() is None


def test_work_that_a_signal_may_have_spoilt_is_dropped():
    def graded_by_a_killed_process():
        interrupts.check()
        signal.raise_signal(signal.SIGTERM)
        raise GeopoError("The grader died.")

    with pytest.raises(SystemExit), interrupts.listening():
        hosts.gather(graded_by_a_killed_process)


def terminate_a_forked_child(pipe):
    with interrupts.listening():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join()
        time.sleep(0.1)
        pipe.send((child.exitcode, interrupts.requested()))


@pytest.mark.slow
def test_terminating_a_rewards_child_kills_it_and_spares_the_run():
    ours, theirs = CONTEXT.Pipe()
    CONTEXT.Process(target=terminate_a_forked_child, args=[theirs]).start()
    assert ours.poll(WAIT_SECONDS)
    assert ours.recv() == (-signal.SIGTERM, None)


def test_training_works_off_the_main_thread(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(train, tmp_path, {"steps": 1}).result()) == 1


def test_saves_follow_the_clock_and_milestones_stay(tmp_path, monkeypatch):
    """A step takes 25 seconds, so a minute has passed three steps after each save."""
    clock, step = SimpleNamespace(monotonic=lambda: 25 * len(taken)), Trainer.step
    taken, timing = [], {"checkpoint.minutes": 1, "checkpoint.milestones": 4}
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(Trainer, "step", lambda self: taken.append(None) or step(self))
    train(tmp_path, timing | {"steps": 9, "checkpoint.every": 0, "checkpoint.keep": 3})
    assert saved_steps(tmp_path) == [4, 7, 8, 9]


def test_the_best_step_stays(tmp_path):
    options = {"checkpoint.best": "reward", "checkpoint.every": 0, "checkpoint.keep": 1}
    best = max(train(tmp_path, options | {"steps": 6}), key=lambda row: row["reward"])["step"]
    assert best < 6
    assert saved_steps(tmp_path) == [best, 6]


@pytest.mark.parametrize(
    ("name", "every", "message", "rows"),
    [
        ("eval/digits/pass@1", 0, "needs data.eval", 0),
        ("eval/digit/pass@1", 2, "Did you mean 'eval/digits/pass@1'", 0),
        ("eval/digits/pass1", 2, "Did you mean 'eval/digits/pass@1'", 1),
        ("rewrd", 0, "Did you mean 'reward'", 1),
    ],
)
def test_a_best_metric_that_is_never_logged_is_refused(name, every, message, rows, tmp_path):
    with pytest.raises(GeopoError, match=message):
        train(tmp_path, {"checkpoint.best": name, "eval.every": every})
    assert (len(untimed(tmp_path)) if os.listdir(tmp_path) else 0) == rows


@pytest.mark.parametrize(
    ("owner", "name", "setting"),
    [
        (Pretrained, "load", "mesh.fsdp"),
        (Session, "sample", "sampler.cache_tokens"),
        (Optimizer, "apply", "train.row_tokens"),
    ],
)
def test_running_out_of_memory_names_a_setting(owner, name, setting, tmp_path, monkeypatch):
    def allocate_a_petabyte(*_, **__):
        jax.numpy.zeros(2**50, "uint8").block_until_ready()

    monkeypatch.setattr(owner, name, allocate_a_petabyte)
    with pytest.raises(GeopoError, match=f"^Ran out of device memory .*{setting}"):
        train(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hosts=2", "go together"),
        ("--coordinator=127.0.0.1 --hosts=2 --host-id=0", "HOST:PORT"),
        ("--coordinator=127.0.0.1:7000 --hosts=2 --host-id=2", "below --hosts=2"),
    ],
)
def test_bad_host_flags_are_refused(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", "--config=tiny", f"--workdir={tmp_path}", *flags.split()])
    assert message in capsys.readouterr().err
