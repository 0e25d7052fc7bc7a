"""The TPU kernels against dense float32 attention: on a TPU if there is one, else interpreted."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import check_paged, check_tree, check_whole_path, random_table, random_trees
from jax import pallas
from jax.pallas import tpu

from geopo import sharding
from geopo.attention import paged, paged_tpu, tree_tpu
from geopo.attention.common_tpu import Steps
from geopo.attention.kernels import VERDICTS, live_tiles
from geopo.attention.paged import BLOCK, Table
from geopo.attention.tree import tree_attention
from geopo.rollout.sampler import SIZES

# Heads, key-value heads and head size.
MODELS = {"Qwen2.5-7B": (28, 4, 128), "Qwen3-1.7B": (16, 8, 128), "SmolLM2-135M": (9, 3, 64)}
SHAPES = [((6, 2, 64), None), ((1, 1, 128), 150)]
if ON_TPU := jax.default_backend() == "tpu":
    SHAPES += [(shape, None) for shape in MODELS.values()]
DTYPE = jnp.bfloat16 if ON_TPU else jnp.float32


def interpret(monkeypatch, mode):
    if not ON_TPU:
        monkeypatch.setattr(pallas, "pallas_call", partial(pallas.pallas_call, interpret=mode))


@pytest.fixture(params=["plain", pytest.param("strict", marks=pytest.mark.slow)])
def runnable(request, monkeypatch):
    """The strict interpreter has two cores, NaN in unwritten memory, and no reads past an end."""
    strict = tpu.InterpretParams(num_cores_or_threads=2, uninitialized_memory="nan", random_seed=0)
    interpret(monkeypatch, strict if request.param == "strict" else True)


@pytest.mark.parametrize(("shape", "window"), SHAPES)
def test_tree_kernels_give_dense_values_and_gradients(runnable, shape, window):
    check_tree(tree_tpu.attend, 512 + 128 if shape[0] > 1 else 1536, shape, window, DTYPE)


@pytest.mark.parametrize(("shape", "window"), SHAPES)
def test_paged_kernel_gives_dense_values(runnable, monkeypatch, shape, window):
    if window:  # also a table that takes several calls
        monkeypatch.setattr(paged_tpu, "MOST_ENTRIES", 64)
    check_paged(paged_tpu.attend, 8 if window else 4, BLOCK["tpu"], shape, window, DTYPE)


def test_paged_kernel_reads_only_listed_blocks(monkeypatch):
    interpret(monkeypatch, True)
    rng, block = np.random.default_rng(0), BLOCK["tpu"]
    table, positions = random_table(rng, 3, 4, block)
    table = table._replace(block=np.where(table.stop > 0, table.block + 1, 0))
    pool = np.full((1, table.block.size + 1, block, 64), np.nan, DTYPE)
    pool[:, table.block[table.stop > 0]] = 1
    pool, q = pool.reshape(1, -1, 64), np.ones((12, 2, 64), DTYPE)
    mixed = jax.jit(partial(paged_tpu.attend, window=None, block=block))(
        q, pool, pool, positions, table
    )
    np.testing.assert_allclose(np.asarray(mixed, float)[:8], 1, rtol=1e-2)


@pytest.mark.parametrize("seed", range(3))
def test_steps_are_the_pairs_of_tiles_with_something_to_see(seed):
    positions, ends, visible = random_trees(np.random.default_rng(seed), 512)
    steps, count = Steps.of(live_tiles(positions, ends, 32, None), most=16 * 17 // 2)
    wanted = np.argwhere(visible.reshape(16, 32, 16, 32).any((1, 3)))
    np.testing.assert_array_equal(np.transpose(steps)[:count], wanted)


@pytest.mark.slow
@pytest.mark.skipif(ON_TPU, reason="it runs in float32")
def test_a_rollout_and_its_gradient_go_through_the_kernels(monkeypatch):
    interpret(monkeypatch, True)
    check_whole_path(monkeypatch, "tpu")


def lowered(monkeypatch, shape, window, tokens=32768):
    """The update, a step of decoding and a prefill, at a context of `tokens`."""
    heads, kv_heads, size = shape
    monkeypatch.setitem(VERDICTS, (shape, window), "tpu")
    monkeypatch.setattr(sharding, "platform", lambda mesh: "tpu")
    mesh, sizes = sharding.replica_mesh(jax.devices()[:1], 1), SIZES["tpu"]

    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct((1, *shape), dtype)

    def all_kernels(q, k, v, pool, index, tables):
        out, pull_back = jax.vjp(lambda *x: tree_attention(*x, index, index, window, mesh), q, k, v)
        results = [pull_back(out)]
        for count, table in zip((sizes.max_rows, sizes.max_prefill), tables, strict=True):
            *qkv, at = (x[:, :count] for x in (q, k, v, index))
            results += paged.paged_attention(*qkv, (pool, pool), at, at, table, window, mesh)
        return results

    width = 2 * sizes.decode_tile * tokens // BLOCK["tpu"]
    tables = [
        Table(*[array(tiles, width, dtype=jnp.int32)] * 5)
        for tiles in (sizes.max_rows // sizes.decode_tile, sizes.max_prefill // sizes.prefill_tile)
    ]
    q, kv = array(tokens, heads, size), array(tokens, kv_heads, size)
    traced = jax.jit(all_kernels).trace(
        q, kv, kv, array(kv_heads, tokens, size), array(tokens, dtype=jnp.int32), tables
    )
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(("model", "window"), list(zip(MODELS, (None, 4096, None), strict=True)))
def test_kernels_lower_for_tpu_with_nothing_of_tokens_squared(monkeypatch, model, window):
    heads, _, size = MODELS[model]
    text = lowered(monkeypatch, MODELS[model], window)
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert len(calls) == 5
    arrays = set(re.findall(r"tensor<([\dx]+)x[a-z]", text))
    assert max(np.prod([int(n) for n in a.split("x")]) for a in arrays) == 32768 * heads * size
    for call in calls:  # the tables, which go to scalar memory, are its only flat operands
        assert 0 < 4 * sum(map(int, re.findall(r"tensor<(\d+)xi32>", call))) < 2**19


def test_rows_that_the_kernels_cannot_take_are_left_to_xla():
    assert all(map(tree_tpu.serves, (128, 1536, 32768 + 512, 131072)))
    assert not any(map(tree_tpu.serves, (64, 131072 + 512)))
