"""Two and four processes, with two devices each, against one process with one device."""

import errno
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from pod_support import (
    WAIT_SECONDS,
    assert_same_run,
    command,
    free_address,
    pod,
    saved_steps,
    train,
    train_with_faults,
    untimed,
    weights,
)
from safetensors.numpy import load_file

import geopo
from geopo import GeopoError, hosts, interrupts
from geopo.training.logs import Logs
from geopo.training.update import Updater

CASES = {
    "chain": {"eval.every": 2},
    "graph": {"rollout.kind": "graph"},
    "dapo": {"objective.name": "dapo"},
    "dar with idle hosts": {"objective.name": "dar", "rollout.prompts": 1, "train.updates": 1},
}
AGENT = {
    "environment.name": f"{Path(__file__).parents[1]}/environments/toy_games.py:Echo",
    "environment.turns": 3,
    "environment.workers": 2,
    "reward.name": geopo.default_config().reward.name,
    "train.row_tokens": 512,
    "steps": 2,
}
TERM, INT, KILL = (str(int(n)) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL))


@pytest.fixture(scope="module")
def two():
    with pod(2) as call:
        yield call


@pytest.fixture(scope="module")
def four():
    with pod(4) as call:
        yield call


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"))
    return folder


def sized(size):
    return hosts.gather(lambda: bytes([jax.process_index()]) * size * jax.process_index())


def failing(error):
    def work():
        if jax.process_index() == 1:
            raise error

    return hosts.gather(lambda: hosts.gather(work))


def failing_and_stopped():
    def work():
        interrupts.check()
        try:
            failing(GeopoError("Bad."))
        finally:
            interrupts.request(signal.SIGTERM)  # as the news of a failure does

    with interrupts.listening():
        return hosts.gather(work)


def train_with_own_seed(folder):
    return train(folder, {"seed": jax.process_index()})


def train_in_own_folder(folder):
    return train(folder / str(jax.process_index()))


def train_on_a_full_disk(folder):
    with mock.patch.object(Logs, "add_metrics", side_effect=OSError(errno.ENOSPC, "No space")):
        return train(folder)


def test_all_get_every_result_or_error_and_stay_in_step(two, tmp_path):
    assert two(sized, 3) == [[b"", b"\1\1\1"]] * 2
    assert list(map(str, two(failing, GeopoError("Bad.")))) == ["Host 1: Bad."] * 2
    assert list(map(str, two(failing_and_stopped))) == ["Host 1: Bad."] * 2
    told, own = two(failing, KeyError("k"))
    assert (type(own), type(told), str(told)) == (KeyError, GeopoError, "Host 1: KeyError: 'k'")
    assert two(sized, 100_000) == [[b"", b"\1" * 100_000]] * 2
    refusals = list(map(str, two(train_with_own_seed, tmp_path)))
    assert refusals == ["Host 1 has another config: seed (1 there, 0 on host 0)."] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "overrides"),
    [
        *(
            pytest.param(n, CASES[name], id=f"{n}-{name}")
            for n in ("two", "four")
            for name in CASES
        ),
        pytest.param("two", {"objective.name": "ppo", "mesh.tensor": 2}, id="two-ppo-tensor"),
        pytest.param("two", AGENT | CASES["chain"], id="two-agent-chain"),
        pytest.param("two", AGENT | CASES["graph"], id="two-agent-graph"),
    ],
)
def test_several_processes_match_one(count, overrides, tmp_path, request):
    alone = train(tmp_path / "one", overrides | {"mesh.tensor": 1})
    first, *others = request.getfixturevalue(count)(train, tmp_path / "many", overrides)
    assert isinstance(first, list), first
    assert all(rows == first for rows in others)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    if overrides is CASES["dapo"]:
        assert max(row["completions/count"] for row in alone) > 5 * 4


@pytest.mark.slow
def test_evaluation_and_export_on_several_hosts(two, unbroken, tmp_path):
    def evaluated(summary):
        return summary["sets"]["digits"]["greedy"]["scores"]

    alone = geopo.evaluate(workdir=unbroken, output=tmp_path / "alone")
    assert list(map(evaluated, two(geopo.evaluate, None, unbroken))) == [evaluated(alone)] * 2
    (theirs,) = unbroken.glob("eval/step-3-*/responses/*")
    assert theirs.read_text() == (tmp_path / "alone/responses" / theirs.name).read_text()
    assert two(geopo.export, unbroken, tmp_path / "out") == [3, 3]
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), weights(unbroken))


@pytest.mark.slow
def test_a_run_moves_between_meshes_and_numbers_of_hosts(two, four, unbroken, tmp_path):
    """A signal reaches a host whose own share is done, or is stuck in its reward."""
    stops = four(train_with_faults, tmp_path, ["", "block", "block", INT])
    assert [type(stop) for stop in stops] == [KeyboardInterrupt] * 4
    assert saved_steps(tmp_path) == [1]
    two(train, tmp_path, {"steps": 2})
    assert saved_steps(tmp_path) == [1, 2]
    train(tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_host_waits_longer_than_the_heartbeat_and_gloo_would(two, unbroken, tmp_path):
    two(train_with_faults, tmp_path, ["", "dawdle"])
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_one_hosts_fault_is_every_hosts_error(two, tmp_path):
    for error in two(train_with_faults, tmp_path / "a", ["block", "raise"]):
        assert str(error).startswith("Host 1: The reward")
        assert "not here" in str(error)
    own, told = two(train_on_a_full_disk, tmp_path / "b")
    assert (type(own), str(told)) == (OSError, "Host 0: OSError: [Errno 28] No space")
    for error in two(train_in_own_folder, tmp_path / "c"):
        assert "not the folder that the first host writes" in str(error)


@pytest.mark.slow
def test_the_command_ends_with_status_0_on_every_host(tmp_path):
    words = [sys.executable, "-m", "geopo", "train", "--config=tiny", f"--workdir={tmp_path}"]
    words += ["--config.steps=0", "--config.eval.every=0", f"--coordinator={free_address()}"]
    processes = [subprocess.Popen([*words, "--hosts=2", f"--host-id={i}"]) for i in range(2)]
    try:
        assert [process.wait(WAIT_SECONDS) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert (tmp_path / "run.json").exists()


@pytest.mark.slow
def test_sigterm_to_one_host_in_mid_rollout_saves_all(unbroken, tmp_path):
    statuses, errors = command(tmp_path, ["block", TERM])
    assert statuses == [143, 143], errors
    assert "Step 1 is saved" in errors[0]
    assert not any("Traceback" in error for error in errors)
    assert saved_steps(tmp_path / "run") == [1] == [r["step"] for r in untimed(tmp_path / "run")]
    train(tmp_path / "run")
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("faults", [["", KILL], [KILL, ""]], ids=["another", "the first"])
def test_when_a_host_dies_the_other_exits(faults, tmp_path):
    statuses, errors = command(tmp_path, faults)
    assert statuses.pop(faults.index(KILL)) == -signal.SIGKILL
    assert statuses in ([1], [-signal.SIGABRT]), errors


def break_the_update(host):
    hosts.GRACE_SECONDS = 5
    if host == 0:
        Updater.update = mock.Mock(side_effect=ZeroDivisionError("only here"))


@pytest.mark.slow
def test_a_host_that_is_stuck_in_a_collective_is_ended(tmp_path):
    statuses, errors = command(tmp_path, ["", ""], break_the_update)
    assert statuses == [1, 1], errors
    assert all("ZeroDivisionError: only here" in error for error in errors)
