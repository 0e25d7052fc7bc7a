"""Meshes over stand-ins for the chips of real slices and clusters."""

import itertools
import json
import os
import random
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import mesh_utils

import geopo
from geopo import sharding
from geopo.models import meshes, tiny
from geopo.models.architecture import Architecture, build_config
from geopo.settings import MeshSettings

TINY = Architecture.from_config(build_config(tiny.CONFIG, {}))
QWEN_7B = replace(
    TINY, vocabulary=152064, width=3584, mlp_width=18944, layers=28, heads=28, head_size=128
)
SLICES = [
    ("TPU v5 lite", (2, 2, 1)),
    ("TPU v5 lite", (4, 4, 1)),
    ("TPU v5 lite", (8, 8, 1)),
    ("TPU v6 lite", (4, 8, 1)),
    ("TPU v6 lite", (16, 16, 1)),
    ("TPU v4", (2, 2, 4)),
    ("TPU v5", (4, 4, 4)),
]


@dataclass(eq=False)
class Chip:
    id: int
    process_index: int
    slice_index: int
    platform: str
    device_kind: str = ""
    coords: tuple = ()
    gib: float = 0
    core_on_chip = 0
    client = SimpleNamespace(process_index=lambda: 0)

    def memory_stats(self):
        return {"bytes_limit": self.gib * 2**30} if self.gib else None


def tpus(kind, box, slices=1):
    """A host has 2 × 2 × 1 chips. Hosts are numbered in no useful order, as on a real pod."""
    places = list(itertools.product(range(slices), *map(range, box)))
    hosts = sorted({(s, x // 2, y // 2, z) for s, x, y, z in places})
    random.Random(0).shuffle(hosts)
    return [
        Chip(i, hosts.index((s, x // 2, y // 2, z)), s, "tpu", kind, (x, y, z))
        for i, (s, x, y, z) in enumerate(places)
    ]


def grid(mesh, name):
    return np.vectorize(lambda device: getattr(device, name))(mesh.devices)


@pytest.mark.parametrize(("kind", "box"), SLICES)
@pytest.mark.parametrize("slices", [1, 3])
def test_only_data_crosses_slices_and_every_host_decodes_alone(kind, box, slices):
    devices = tpus(kind, box, slices)
    for tensor, decode in itertools.product((1, 2, 4), (0, 1, 2, 4)):
        mesh = meshes.make_mesh(MeshSettings(0, tensor, decode), QWEN_7B, devices)
        assert set(mesh.devices.flat) == set(devices)
        assert mesh.shape["data"] == slices
        assert not np.ptp(grid(mesh, "slice_index"), axis=(1, 2)).any()
        assert not np.ptp(grid(mesh, "process_index"), axis=2).any()

        # The decode copy is made on all hosts, and each takes its shards into a mesh of its own.
        whole = sharding.replica_mesh(mesh.devices, decode or tensor)
        replicas = [tuple(replica) for replica in whole.devices[:, 0]]
        own = sharding.replica_mesh(mesh.local_devices, decode or tensor)
        assert not np.ptp(grid(whole, "process_index"), axis=2).any()
        assert all(tuple(replica) in replicas for replica in own.devices[:, 0])


@pytest.mark.parametrize(("kind", "box"), SLICES)
def test_the_order_is_jaxs_for_the_torus_where_hosts_allow_it(kind, box):
    devices = tpus(kind, box, slices=2)
    mesh = meshes.make_mesh(MeshSettings(), QWEN_7B, devices)
    theirs = mesh_utils.create_hybrid_device_mesh((1, len(devices) // 2, 1), (2, 1, 1), devices)
    assert (mesh.devices == theirs).all()


def test_fsdp_crosses_slices_when_asked_to():
    mesh = meshes.make_mesh(MeshSettings(fsdp=32), QWEN_7B, tpus(*SLICES[1], slices=4))
    assert [sorted(set(row.flat)) for row in grid(mesh, "slice_index")] == [[0, 1], [2, 3]]


def test_chips_that_are_no_whole_box_still_make_a_mesh():
    devices = [chip for chip in tpus(*SLICES[2]) if chip.process_index < 4]
    assert meshes.make_mesh(MeshSettings(tensor=4), QWEN_7B, devices).shape["fsdp"] == 4


def test_fsdp_spans_gpu_nodes_unless_it_is_given_the_size_of_one():
    devices = [Chip(i, i % 4, i % 2, "gpu") for i in range(16)]  # two processes on each node
    assert meshes.make_mesh(MeshSettings(), QWEN_7B, devices).shape["fsdp"] == 16
    mesh = meshes.make_mesh(MeshSettings(fsdp=8), QWEN_7B, devices)
    assert not np.ptp(grid(mesh, "slice_index"), axis=(1, 2)).any()


@pytest.mark.parametrize(
    ("gib", "local", "settings", "size"),
    [
        (0, 4, MeshSettings(), 1),  # a CPU
        (95, 4, MeshSettings(), 1),
        (31.25, 4, MeshSettings(), 2),
        (15.75, 4, MeshSettings(), 4),
        (8, 8, MeshSettings(), 4),  # 8 does not divide the heads
        (8, 1, MeshSettings(), 1),
        (95, 4, MeshSettings(tensor=2), 2),
        (15.75, 4, MeshSettings(decode_tensor=1), 1),
    ],
)
def test_a_large_model_decodes_on_more_devices(gib, local, settings, size):
    devices = [Chip(i, i // local, 0, "tpu", gib=gib) for i in range(16)]
    chosen = meshes.with_decode_tensor(settings, QWEN_7B, jnp.bfloat16, devices)
    assert chosen == replace(settings, decode_tensor=size)


INTERLEAVED = """
from jax.sharding import Mesh
from geopo.cli import main
from geopo import sharding
from geopo.models import meshes

def make_mesh(*arguments, usual=meshes.make_mesh):
    grid = usual(*arguments).devices
    return Mesh(grid.reshape(2, 2, 2).swapaxes(0, 1).reshape(grid.shape), sharding.AXES)

meshes.make_mesh = make_mesh
main()
"""


@pytest.mark.slow
def test_hosts_whose_devices_alternate_as_on_a_torus_train_as_one_process_does(tmp_path):
    # With the usual ε, Adam enlarges rounding noise until a draw tips.
    overrides = {"steps": 2, "eval.every": 0, "optimizer.eps": 1e-3}
    alone = geopo.train(geopo.load_config("tiny", overrides), tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", INTERLEAVED, "train", "--config=tiny", "--hosts=2"]
    command += [f"--config.{key}={value}" for key, value in overrides.items()]
    command += ["--config.mesh.decode_tensor=2", f"--coordinator={address}"]
    command += [f"--workdir={tmp_path / 'two'}"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen([*command, f"--host-id={i}"], env=environment) for i in range(2)]
    try:
        assert [host.wait(600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    together = map(json.loads, (tmp_path / "two/metrics.jsonl").read_text().splitlines())
    assert any(row["grad_norm"] for row in alone)
    for ours, theirs in zip(alone, together, strict=True):
        for key in ("reward", "entropy", "grad_norm"):
            assert theirs[key] == pytest.approx(ours[key], rel=1e-3), key
