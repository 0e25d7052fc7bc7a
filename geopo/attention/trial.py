"""Holds the kernels against plain attention on the device itself, before a run trusts them."""

import sys
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geopo import hosts, sharding
from geopo.attention.kernels import VERDICTS, Shape
from geopo.attention.paged import BLOCK, BLOCKS_AT_ONCE, Table, paged_attention
from geopo.attention.softmax import masked_scores, matmul
from geopo.attention.tree import TILE, tree_attention
from geopo.errors import first_line
from geopo.ladder import rung

HEAD_SIZES = 64, 128
# The sampler's, for decoding and for prefill. Each size compiles to a kernel of its own.
QUERY_TILES = {"cpu": (4, 32), "gpu": (8, 16), "tpu": (8, 128)}
TOLERANCE = 0.03  # several times what bfloat16's rounding gives


def kernels_for(device: Any, head_size: int) -> str | None:
    """Whose kernels would serve, "gpu" or "tpu"."""
    kind = device.device_kind
    # Before v4, scalar memory is too small for the kernels' tables.
    tpu = device.platform == "tpu" and kind not in ("TPU v2", "TPU v3")
    gpu = kind.startswith("NVIDIA") and float(device.compute_capability) >= 8
    return device.platform if (tpu or gpu) and head_size in HEAD_SIZES else None


def try_kernels(shape: Shape, window: int | None, all_hosts: bool = False) -> None:
    """Turns the kernels on for a shape of attention if they compile and agree, and else says so.

    A host decides alone, and once. For a mesh across hosts, each of them calls this with
    `all_hosts`, and all then compile the same programs: one that fails turns them off for all.
    """
    case = shape, window
    if case not in VERDICTS:
        VERDICTS[case] = kernels_for(jax.local_devices()[0], shape[-1])
        if VERDICTS[case] and (fault := _fault(shape, window)):
            VERDICTS[case] = None
            _say(f"on host {jax.process_index()}: {fault}" if jax.process_count() > 1 else fault)
    if all_hosts and len(set(verdicts := hosts.gather(lambda: VERDICTS[case]))) > 1:
        VERDICTS[case] = None
        if hosts.is_first() and verdicts[0]:
            _say(f"host {verdicts.index(None)} cannot use them")


def _say(reason: str) -> None:
    # Not `hosts.say`, since the host that fails may be any.
    print(f"geopo: Not using the attention kernels, which is slower: {reason}", file=sys.stderr)


def _fault(shape: Shape, window: int | None) -> str | None:
    try:
        error = largest_error(shape, window, jnp.bfloat16)
    except Exception as failure:
        return first_line(failure)
    return None if error < TOLERANCE else "they disagree with plain attention"


def largest_error(shape: Shape, window: int | None, dtype: Any) -> float:
    """How far attention as it runs now is from dense float32 attention, relative to its norm.

    That is over a small tree: packed, with its gradients, and paged, as in prefill and decoding.
    """
    heads, kv_heads, size = shape
    mesh, rng = sharding.replica_mesh(jax.local_devices()[:1], 1), np.random.default_rng(0)
    platform = sharding.platform(mesh)
    tree = _Tree.across(TILE[platform], BLOCK[platform])
    tile = QUERY_TILES[platform][0]
    picked = np.arange(len(tree.ends)).reshape(4, -1)[:, :tile].ravel()

    @jax.jit
    def run(q: Any, k: Any, v: Any, d_out: Any, indices: Any, tables: Any) -> jax.Array:
        positions, ends, slots = indices
        shared: Any = {"positions": positions, "window": window, "mesh": mesh}
        out, pull_back = jax.vjp(partial(tree_attention, ends=ends, **shared), q, k, v)
        pool = (jnp.zeros((1, kv_heads, tree.pool_slots, size), dtype),) * 2
        paged = [paged_attention(q, k, v, pool, slots=slots, table=t, **shared) for t in tables]
        # As few tiles as in decoding, which a GPU shares out among programs of which some are idle.
        *few, at, own = (x[:, picked] for x in (q, k, v, positions, slots))
        table = jax.tree.map(lambda x: x[:, picked[::tile] // tile], tables[0])
        attend = partial(paged_attention, pool=paged[0][1], window=window, mesh=mesh)
        decoded, _ = attend(*few, positions=at, slots=own, table=table)
        ours = decoded, *(mixed for mixed, _ in paged), out, *pull_back(d_out)

        *wide, d_wide = (x[0].astype(jnp.float32) for x in (q, k, v, d_out))
        out, pull_back = jax.vjp(partial(_dense, positions[0], ends[0], window), *wide)
        wanted = out[picked], *[out] * (len(paged) + 1), *pull_back(d_wide)
        pairs = zip(ours, wanted, strict=True)
        return jnp.stack([jnp.linalg.norm(a[0] - b) / jnp.linalg.norm(b) for a, b in pairs])

    arrays = (
        rng.standard_normal((1, len(tree.ends), count, size), np.float32).astype(dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    indices = tree.positions[None], tree.ends[None], tree.slots[None]
    errors = run(*arrays, indices, [tree.table(tile) for tile in QUERY_TILES[platform]])
    return float(np.max(np.asarray(errors)))  # NumPy's, which is sure to pass a NaN on


def _dense(positions: Any, ends: Any, window: int | None, q: Any, k: Any, v: Any) -> jax.Array:
    """A head at a time, so that it takes little memory beside a model."""
    index = jnp.arange(len(q))
    visible = (index <= index[:, None]) & (index[:, None] < ends)
    if window:
        visible &= positions[:, None] - positions < window

    @jax.checkpoint
    def one_head(arrays: Any) -> jax.Array:
        q, k, v = arrays
        return matmul("qk,kd->qd", jax.nn.softmax(masked_scores(q, k, visible)), v)

    by_head = [jnp.repeat(x, q.shape[1] // x.shape[1], 1).swapaxes(0, 1) for x in (q, k, v)]
    return jax.lax.map(one_head, by_head).swapaxes(0, 1)


class _Tree(NamedTuple):
    """A prompt and two responses, packed, and in a pool where each starts a block of its own."""

    positions: np.ndarray
    ends: np.ndarray
    slots: np.ndarray
    block: int

    @classmethod
    def across(cls, tile: int, block: int) -> _Tree:
        """Segments end inside tiles and blocks, and the last tile sees nothing of the second."""
        tokens, prompt, reply = 4 * tile, tile * 3 // 4 - 3, tile * 3 // 2 + 1
        lengths = prompt, reply, tokens - prompt - reply
        offsets = np.concatenate([np.arange(length) for length in lengths])
        blocks = np.cumsum(offsets % block == 0)
        columns = (
            offsets + np.repeat([0, prompt, prompt], lengths),
            np.repeat([tokens, prompt + reply, tokens], lengths),
            (blocks[-1] - blocks) * block + offsets % block,
        )
        positions, ends, slots = np.array(columns, np.int32)
        return cls(positions, ends, slots, block)

    @property
    def pool_slots(self) -> int:
        return int(self.slots[0]) + self.block

    def table(self, tile: int) -> Table:
        openers = np.flatnonzero(self.slots % self.block == 0)
        sizes = np.diff(openers, append=len(self.slots))
        width = rung(len(openers), BLOCKS_AT_ONCE)
        entries = np.zeros((1, len(self.slots) // tile, width, len(Table._fields)), np.int32)
        for listed, origin in zip(entries[0], range(0, len(self.slots), tile), strict=True):
            block, start = self.slots[openers] // self.block, self.positions[openers]
            first, last = np.clip([openers - origin, self.ends[openers] - origin], 0, tile)
            seen = np.stack([block, start, start + sizes, first, last], 1)[first < last]
            listed[: len(seen)] = seen
        return Table(*np.moveaxis(entries, -1, 0))
