"""The commands as a user gives them, with the run, the model and the data all in a bucket."""

import json
import socket
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load
from storage_support import run, start

COMMANDS = """
from geopo.cli import main
lock.BEAT_SECONDS, lock.LEASE_SECONDS = 0.5, 2
os.chdir({folder!r})
def train(workdir, *more):
    settings = (
        "steps=3 model.name=gs://bucket/model data.train=gs://bucket/data "
        "reward.name=reward.py:parity "
        "data.eval=gs://bucket/data/test.csv eval.every=3 checkpoint.every=1 checkpoint.keep=1 "
        "rollout.prompts=4 rollout.group_size=4 train.row_tokens=128 log.progress=False"
    )
    flags = [f"--config.{{setting}}" for setting in (*settings.split(), *more)]
    assert not main(["train", "--config=tiny", f"--workdir={{workdir}}", *flags])
"""


def metrics(content):
    rows = map(json.loads, content.splitlines())
    return [{name: value for name, value in row.items() if "time" not in name} for row in rows]


@pytest.mark.slow
def test_train_kill_resume_evaluate_report_export_and_fork(bucket, tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path)
    for path in (tmp_path / "run/model").iterdir():
        bucket.put(f"model/{path.name}", path.read_bytes())
    bucket.put("model/model.safetensors", (tmp_path / "step-2.safetensors").read_bytes())
    rows = [json.dumps({"prompt": f"Say {number}.", "answer": str(number)}) for number in range(9)]
    bucket.put("data/train.jsonl", "\n".join(rows).encode())
    bucket.put("data/test.csv", b"prompt,answer\nSay a.,1\nSay b.,2\n")
    commands = COMMANDS.format(folder=str(tmp_path))

    with start(commands + "train('gs://bucket/runs/a')", bucket.variables) as process:
        bucket.on_change = lambda name: "a/checkpoints/2/params/" in name and process.kill()
        errors = process.communicate()[1]
    assert process.returncode == -9, errors
    assert "runs/a/.lease" in bucket.objects

    script = """
train("gs://bucket/runs/a")
train("unbroken")
train("gs://bucket/runs/b", "init_from=gs://bucket/runs/a@3", "steps=1", "eval.every=0")
for command in (
    "eval --workdir=gs://bucket/runs/a",
    "report gs://bucket/runs --output=gs://bucket/report.html",
    "report gs://bucket/runs/a unbroken --output=gs://bucket/report.html",
    "export --workdir=gs://bucket/runs/a --output=gs://bucket/exported",
    "export --workdir=unbroken --output=exported",
):
    assert not main(command.split())
"""
    run(commands + script, bucket.variables)
    held = bucket.objects
    unbroken = (tmp_path / "unbroken/metrics.jsonl").read_bytes()
    assert metrics(held["runs/a/metrics.jsonl"]) == metrics(unbroken)
    assert [row["step"] for row in metrics(unbroken)] == [0, 1, 2, 3]
    weights = (tmp_path / "exported/model.safetensors").read_bytes()
    np.testing.assert_equal(load(held["exported/model.safetensors"]), load(weights))
    first_commits = [name for _, name, _ in bucket.changes if "a/checkpoints/1/commit" in name]
    assert len(first_commits) == 2, "written and pruned once, so the run resumed from it"
    assert {name.split("/")[3] for name in held if name.startswith("runs/a/checkpoints/")} == {"3"}
    assert json.loads(held["runs/b/run.json"])["forked_from"] == "gs://bucket/runs/a@3"
    assert any(name.startswith("runs/a/eval/step-3") and "summary" in name for name in held)
    assert b"unbroken" in held["report.html"] and "runs/a/.lease" not in held
    assert not list(tmp_path.glob("gs:*"))


@pytest.mark.slow
def test_two_hosts_save_their_shards_and_prune(bucket):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = """
    import jax, numpy as np
    from geopo.settings import CheckpointSettings
    from geopo.training.checkpoints import Checkpoints, Position
    from types import SimpleNamespace
    jax.distributed.initialize(
        {0!r}, 2, {1}, cluster_detection_method="deactivate", coordinator_bind_address={0!r}
    )
    halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    checkpoints = Checkpoints(Workdir("gs://bucket/run"), CheckpointSettings(keep=1))
    for step in 1, 2:
        whole = np.arange(8.0, dtype="f") * step
        tree = dict(a=jax.make_array_from_callback((8,), halves, whole.__getitem__))
        saved = SimpleNamespace(params=tree, moments=tree)
        checkpoints.save(saved, Position(step))
    checkpoints.close()
    np.testing.assert_array_equal(checkpoints.weights_on_disk(2)["a"], whole)
    for shard in checkpoints.restore(2, "moments", saved.moments)["a"].addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])
    """
    variables = bucket.variables | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with start(script.format(address, 1), variables) as second:
        try:
            run(script.format(address, 0), variables)
            assert second.wait(120) == 0, second.stderr.read()
        finally:
            second.kill()
    assert {name.split("/")[2] for name in bucket.objects} == {"2"}
