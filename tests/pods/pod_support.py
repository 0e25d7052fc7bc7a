"""Real processes on loopback. They fork from one that has done nothing but import."""

import json
import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import geopo
from geopo import cli, hosts

SMALL = {
    "steps": 3,
    "rollout.prompts": 5,
    "rollout.group_size": 4,
    "graph.branching": (2, 2),
    "train.row_tokens": 128,
    "reward.name": f"{Path(__file__).with_name('pod_reward.py')}:arbitrary",
    "optimizer.learning_rate": 1e-3,
    "optimizer.eps": 1e-3,  # with the usual one, Adam enlarges rounding noise until a draw tips
    "eval.every": 0,
    "eval.problems": 9,
    "log.samples": 100,
    "log.progress": False,
}
WAIT_SECONDS = 500
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "geopo.training.loop",
        "orbax.checkpoint",
        "transformers.models.auto.tokenization_auto",
    ]
)


def train(folder, overrides=None):
    return geopo.train(geopo.load_config("tiny", SMALL | (overrides or {})), folder)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed(folder):
    rows = read_rows(folder / "metrics.jsonl")
    return [{key: value for key, value in row.items() if "time" not in key} for row in rows]


def saved_steps(folder):
    return sorted(int(path.name) for path in folder.glob("checkpoints/*"))


def weights(folder):
    geopo.export(folder, folder / "exported")
    return load_file(folder / "exported/model.safetensors")


def assert_same_run(ours, theirs):
    """The same samples, and the same metrics and weights to float tolerance."""
    for row, wanted in zip(untimed(ours), untimed(theirs), strict=True):
        assert row.keys() == wanted.keys()
        for key in row.keys() - {"tokens/prefilled", "graph/embedder_tokens"}:
            assert row[key] == pytest.approx(wanted[key], rel=1e-3, abs=1e-5), key
    assert any(row.get("grad_norm") for row in untimed(ours))
    samples = [list(map(read_rows, sorted(run.glob("samples/*")))) for run in (ours, theirs)]
    assert samples[0] == samples[1] != []
    wanted = weights(theirs)
    for name, array in weights(ours).items():
        np.testing.assert_allclose(array, wanted[name], atol=2e-5)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def running(count, target, *arguments):
    """Runs `target(flags, host, *arguments)` as each host, with two CPU devices."""
    address = free_address()
    processes = [
        CONTEXT.Process(target=_be_host, args=((address, count, host), target, arguments))
        for host in range(count)
    ]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
            process.join()


def _be_host(flags, target, arguments):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)  # compiles sooner
    if host := flags[-1]:
        # JAX lets only the first host write compilations, which are most of these tests' time.
        cache = f"{jax.config.jax_compilation_cache_dir}-{host}"
        jax.config.update("jax_compilation_cache_dir", cache)
        state = SimpleNamespace(process_id=0, client=None)
        jax._src.compiler.distributed = SimpleNamespace(global_state=state)
    hosts.HEARTBEAT_SECONDS = 30
    target(flags, host, *arguments)


def command(folder, faults, prepare=None):
    """`geopo train` on a host for each fault. Returns their exit statuses and error output."""
    with running(len(faults), _run_command, folder, faults, prepare) as processes:
        for process in processes:
            process.join(WAIT_SECONDS)
        statuses = [process.exitcode for process in processes]
    return statuses, [(folder / f"{host}.log").read_text() for host in range(len(faults))]


def _run_command(flags, host, folder, faults, prepare):
    os.dup2(os.open(folder / f"{host}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.environ["POD_FAULT"] = faults[host]
    if prepare:
        prepare(host)
    sys.argv = ["geopo", "train", "--config=tiny", f"--workdir={folder}/run"]
    sys.argv += [f"--config.{key}={value}" for key, value in SMALL.items()]
    if len(faults) > 1:
        sys.argv += map("--{}={}".format, ("coordinator", "hosts", "host-id"), flags, strict=False)
    cli.main()


@contextmanager
def pod(count):
    """Yields a function that has every host call `f(*arguments)`, for its result or exception."""
    pipes = [CONTEXT.Pipe() for _ in range(count)]

    def call(function, *arguments):
        for ours, _ in pipes:
            ours.send((function, arguments))
        assert all(ours.poll(WAIT_SECONDS) for ours, _ in pipes)
        return [ours.recv() for ours, _ in pipes]

    with running(count, _serve, [theirs for _, theirs in pipes]):
        for _, theirs in pipes:
            theirs.close()
        yield call


def _serve(flags, host, pipes):
    sys.addaudithook(_refuse_the_network)
    hosts.join(*flags)
    while True:
        function, arguments = pipes[host].recv()
        try:
            outcome = function(*arguments)
        except BaseException as error:
            outcome = error
        pipes[host].send(outcome)


def _refuse_the_network(event, arguments):
    """JAX would look for a cloud's metadata server from Python."""
    assert event not in ("socket.getaddrinfo", "socket.gethostbyname"), arguments
    assert event != "socket.connect" or arguments[0].family == socket.AF_UNIX, arguments


def train_with_faults(folder, faults, overrides=None):
    os.environ["POD_FAULT"] = faults[jax.process_index()]
    try:
        return train(folder, overrides)
    finally:
        os.environ["POD_FAULT"] = ""
