"""Kernels serve only once they have agreed with plain attention, and alike on all hosts."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from jax import pallas
from jax.pallas import mosaic_gpu

from geopo import hosts, sharding
from geopo.attention import kernels, paged_tpu, tree_tpu, trial
from geopo.attention.paged import BLOCK
from geopo.rollout.sampler import SIZES

SHAPE = 2, 1, 64


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setattr(pallas, "pallas_call", partial(pallas.pallas_call, interpret=True))
    monkeypatch.setattr(trial, "kernels_for", lambda device, size: "tpu")
    yield
    kernels.VERDICTS.clear()


def is_trusted(window=None):
    q, k = jnp.zeros((2, 64), jnp.bfloat16), jnp.zeros((1, 64), jnp.bfloat16)
    return kernels.trusted("tree", q, k, window) is not None


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_sound_kernels_pass(platform, monkeypatch, capsys):
    monkeypatch.setattr(trial, "kernels_for", lambda device, size: platform)
    if platform == "tpu":  # with its real tiles and blocks
        monkeypatch.setattr(sharding, "platform", lambda mesh: platform)
    monkeypatch.setitem(BLOCK, "cpu", BLOCK["gpu"])
    with mosaic_gpu.force_gpu_interpret_mode() if platform == "gpu" else nullcontext():
        trial.try_kernels(SHAPE, 100)
    assert not capsys.readouterr().err
    assert is_trusted(100) and not is_trusted()


@pytest.mark.slow
def test_a_wrong_gradient_is_caught(monkeypatch, capsys):
    monkeypatch.setattr(tree_tpu, "_clear", lambda *totals: None)
    trial.try_kernels(SHAPE, None)
    assert not is_trusted() and "disagree" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["disagree", "no compiler"])
def test_broken_kernels_fall_back_to_xla_and_say_so_once(fault, monkeypatch, capsys):
    def faulty(q, *arguments):
        if fault == "no compiler":
            raise RuntimeError(fault)
        return q

    monkeypatch.setattr(tree_tpu, "serves", lambda tokens: False)
    monkeypatch.setattr(paged_tpu, "attend", faulty)
    trial.try_kernels(SHAPE, None)
    trial.try_kernels(SHAPE, None)
    assert not is_trusted() and capsys.readouterr().err.count(fault) == 1


@pytest.mark.parametrize("other", ["tpu", None])
def test_hosts_meet_only_when_asked_and_one_failure_counts_for_all(other, monkeypatch, capsys):
    monkeypatch.setattr(trial, "largest_error", lambda *case: 0.0)
    monkeypatch.setattr(hosts, "gather", None)
    trial.try_kernels(SHAPE, None)
    assert is_trusted()
    monkeypatch.setattr(hosts, "gather", lambda work: [work(), other])
    trial.try_kernels(SHAPE, None, all_hosts=True)
    trial.try_kernels(SHAPE, None)  # as a frozen model of the same shape would, later
    assert is_trusted() == bool(other)
    assert ("host 1" in capsys.readouterr().err) != bool(other)


@pytest.mark.parametrize(
    ("platform", "kind", "size", "wanted"),
    [
        ("tpu", "TPU v5 lite", 64, "tpu"),
        ("tpu", "TPU v6 lite", 96, None),
        ("tpu", "TPU v3", 128, None),
        ("gpu", "NVIDIA H100", 64, "gpu"),
        ("gpu", "NVIDIA H100", 32, None),
        ("cpu", "cpu", 128, None),
    ],
)
def test_which_devices_have_kernels(platform, kind, size, wanted, monkeypatch):
    monkeypatch.undo()
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability="9.0")
    assert trial.kernels_for(device, size) == wanted


def test_the_trial_has_the_samplers_tiles():
    assert {name: (s.decode_tile, s.prefill_tile) for name, s in SIZES.items()} == trial.QUERY_TILES
