"""The GPU kernels against dense float32 attention: on a GPU if there is one, else interpreted."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from attention_support import check_paged, check_tree, check_whole_path
from jax._src import effects
from jax.experimental.mosaic import gpu as mosaic
from jax.pallas import mosaic_gpu

from geopo.attention import common_gpu, paged_gpu, tree_gpu
from geopo.attention.paged import BLOCK, Table

SHAPES = [(6, 2, 64, None), (2, 2, 64, 40)]  # heads, key-value heads, head size, window
if ON_GPU := jax.default_backend() == "gpu":
    SHAPES += [(12, 2, 128, None), (28, 4, 128, 100), (9, 3, 64, None), (16, 1, 128, None)]
DTYPE = jnp.bfloat16 if ON_GPU else jnp.float32


@pytest.fixture
def runnable():
    with contextlib.nullcontext() if ON_GPU else mosaic_gpu.force_gpu_interpret_mode():
        yield


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), SHAPES)
def test_tree_kernels_give_dense_values_and_gradients(runnable, heads, kv_heads, size, window):
    check_tree(tree_gpu.attend, 6 * tree_gpu.TILE, (heads, kv_heads, size), window, DTYPE)


@pytest.mark.parametrize(("tile", "programs"), [(1, 1), (4, 24), (16, 1)])
@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), SHAPES)
def test_paged_kernel_gives_dense_values(
    runnable, monkeypatch, heads, kv_heads, size, window, tile, programs
):
    monkeypatch.setattr(paged_gpu, "PROGRAMS", programs)
    check_paged(paged_gpu.attend, tile, BLOCK["gpu"], (heads, kv_heads, size), window, DTYPE)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="it runs in float32")
def test_a_rollout_and_its_gradient_go_through_the_kernels(runnable, monkeypatch):
    monkeypatch.setitem(BLOCK, "cpu", BLOCK["gpu"])
    monkeypatch.setattr(paged_gpu, "PROGRAMS", 1)  # each takes the interpreter long
    # The interpreter works by callbacks, which `jax.checkpoint` would refuse to run twice.
    monkeypatch.setattr(effects.remat_allowed_effects, "filter_not_in", lambda _: [])
    check_whole_path(monkeypatch, "gpu")


@pytest.mark.parametrize(
    ("architecture", "shared_kib", "window"),
    [
        ((9, 0), 227, None),
        ((8, 6), 99, 100),
        pytest.param((12, 0), 99, None, marks=pytest.mark.slow),
    ],
)
def test_kernels_lower_for_cuda(monkeypatch, architecture, shared_kib, window):
    monkeypatch.setattr(common_gpu, "is_hopper", lambda: architecture == (9, 0))
    monkeypatch.setattr(mosaic.utils, "_infer_arch", lambda: architecture)

    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype)

    def all_kernels(q, k, v, pool, positions, table):
        out, pull_back = jax.vjp(
            lambda *x: tree_gpu.attend(*x, positions, positions, window), q, k, v
        )
        paged = paged_gpu.attend(q, pool, pool, positions, table, window, BLOCK["gpu"])
        return pull_back(out), paged

    q, kv, pool = array(256, 12, 128), array(256, 2, 128), array(2, 4096, 128)
    positions, table = array(256, dtype=jnp.int32), Table(*[array(32, 64, dtype=jnp.int32)] * 5)
    with mosaic.core.artificial_shared_memory_limit(shared_kib * 1024):
        traced = jax.jit(all_kernels).trace(q, kv, kv, pool, positions, table)
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 4
