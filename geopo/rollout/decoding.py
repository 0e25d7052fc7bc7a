"""The sampler's device programs: prefill, and a chunk of decoding."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from geopo import sharding
from geopo.attention.paged import Pool, Table, paged_attention
from geopo.compiler_options import COMPILER_OPTIONS
from geopo.models.decoder import Decoder, Params, outside_layers
from geopo.models.rope import Rotation
from geopo.rollout.tokens import Drawn, draw


class Queries(NamedTuple):
    """Input tokens, [replicas, tokens]."""

    tokens: Any
    positions: Any
    slots: Any


class Rows(NamedTuple):
    """The rows of a chunk as it starts, [replicas, rows, ...]."""

    token: Any
    position: Any
    slots: Any  # [..., chunk]
    room: Any  # how many tokens the row may take in this chunk; 0 for padding
    stream: Any  # [..., 2], its random key
    offset: Any  # how many tokens it has had


class Progress(NamedTuple):
    step: jax.Array
    token: jax.Array
    active: jax.Array
    taken: jax.Array
    drawn: Drawn  # [replicas, rows, chunk]


@dataclass(frozen=True)
class Decoding:
    """Its weights have a list of layers, since slicing a stack would copy them at every token.

    On an accelerator a chunk is one program, so the host never waits for a token. On a CPU, where
    a call costs next to nothing, one compiled layer serves all layers and compiles far sooner.
    """

    decoder: Decoder
    stop_tokens: tuple[int, ...]
    top_k: int = 0
    top_p: float = 1.0

    @property
    def fused(self) -> bool:
        return sharding.platform(self.decoder.mesh) != "cpu"

    def prefill(self, weights: Params, pools: list[Pool], queries: Queries, table: Table) -> Any:
        run = _fused_prefill if self.fused else _prefill
        return run(self.decoder, weights, pools, queries, table)

    def decode(
        self, weights: Params, pools: list[Pool], rows: Rows, table: Table, temperature: float
    ) -> tuple[list[Pool], Progress]:
        if self.fused:
            return fused_decode(self, weights, pools, rows, table, temperature)
        state = pools, _start(self.decoder, rows)
        while jax.device_get(state[1].active).any():
            state = _step(self, weights, rows, table, temperature, state)
        return state


@partial(jax.jit, static_argnums=0, donate_argnums=2, compiler_options=COMPILER_OPTIONS)
def fused_decode(
    decoding: Decoding,
    weights: Params,
    pools: list[Pool],
    rows: Rows,
    table: Table,
    temperature: Any,
) -> tuple[list[Pool], Progress]:
    step = partial(_step, decoding, weights, rows, table, temperature)
    start = pools, _start(decoding.decoder, rows)
    return jax.lax.while_loop(lambda state: state[1].active.any(), step, start)


@partial(jax.jit, static_argnums=(0, 2))
def grown_pool(decoder: Decoder, old: Pool | None, size: tuple[int, ...]) -> Pool:
    pool = (jnp.zeros(size, decoder.dtype),) * 2
    if old:
        pool = jax.tree.map(lambda new, kept: new.at[:, :, : kept.shape[2]].set(kept), pool, old)
    return decoder.constrain(pool, sharding.CACHE)


def _prefill(decoder: Decoder, weights: Params, pools: Any, queries: Queries, table: Table) -> Any:
    return _forward(decoder, weights, pools, queries, table)[1]


_fused_prefill = jax.jit(
    _prefill, static_argnums=0, donate_argnums=2, compiler_options=COMPILER_OPTIONS
)


def _step(
    decoding: Decoding, weights: Params, rows: Rows, table: Table, temperature: Any, state: Any
) -> tuple[list[Pool], Progress]:
    pools, progress = state
    x, pools = _forward(decoding.decoder, weights, pools, _queries(rows, progress), table)
    return pools, _choose(decoding, outside_layers(weights), x, rows, progress, temperature)


def _forward(decoder: Decoder, weights: Params, pools: Any, queries: Queries, table: Table) -> Any:
    x, rotation = _embed(decoder, weights["embedding"], queries)
    written = []
    for layer, pool in zip(weights["layers"], pools, strict=True):
        x, pool = _layer(decoder, layer, pool, x, rotation, queries, table)
        written.append(pool)
    return x, written


@partial(jax.jit, static_argnums=0)
def _start(decoder: Decoder, rows: Rows) -> Progress:
    def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return decoder.constrain(jnp.zeros(shape, dtype), sharding.BY_ROW)

    drawn = Drawn(*(zeros(rows.slots.shape, t) for t in (jnp.int32, jnp.float32, jnp.float32)))
    return Progress(
        jnp.int32(0), rows.token, rows.room > 0, zeros(rows.room.shape, jnp.int32), drawn
    )


@jax.jit
def _queries(rows: Rows, progress: Progress) -> Queries:
    slots = jnp.where(progress.active, rows.slots[..., progress.step], 0)
    return Queries(progress.token, rows.position + progress.taken, slots)


@partial(jax.jit, static_argnums=0)
def _embed(decoder: Decoder, embedding: jax.Array, queries: Queries) -> tuple[jax.Array, Rotation]:
    return decoder.embed(embedding, queries.tokens), decoder.architecture.rope.at(queries.positions)


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _layer(
    decoder: Decoder,
    weights: Params,
    pool: Pool,
    x: jax.Array,
    rotation: Rotation,
    queries: Queries,
    table: Table,
) -> tuple[jax.Array, Pool]:
    attend = partial(
        paged_attention,
        pool=pool,
        positions=queries.positions,
        slots=queries.slots,
        table=table,
        window=decoder.architecture.window,
        mesh=decoder.mesh,
    )
    return decoder.layer(weights, x, rotation, attend)


@partial(jax.jit, static_argnums=0)
def _choose(
    decoding: Decoding,
    weights: Params,
    x: jax.Array,
    rows: Rows,
    progress: Progress,
    temperature: Any,
) -> Progress:
    def uniforms(stream: jax.Array, offset: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(stream, impl="threefry2x32")
        return jax.random.uniform(jax.random.fold_in(key, offset), (2,), jnp.float32)

    decoder, step = decoding.decoder, progress.step
    logits = decoder.logits(decoder.head(weights), decoder.final_norm(weights["norm"], x))
    noise = jax.vmap(jax.vmap(uniforms))(rows.stream, rows.offset + step)
    # With replicas and rows as one axis, a CPU's reductions take half as long.
    logits, noise = (array.reshape(-1, array.shape[-1]) for array in (logits, noise))
    new = draw(logits, noise, temperature, decoding.top_k, decoding.top_p)
    new = jax.tree.map(lambda array: array.reshape(x.shape[:2]), new)
    stopped = jnp.isin(new.token, jnp.array(decoding.stop_tokens, jnp.int32))
    drawn = jax.tree.map(
        lambda chunk, one: jax.lax.dynamic_update_index_in_dim(chunk, one, step, 2),
        progress.drawn,
        new,
    )
    active = progress.active & ~stopped & (step + 1 < rows.room)
    by_row = new.token, active, progress.taken + progress.active, drawn
    return Progress(step + 1, *decoder.constrain(by_row, sharding.BY_ROW))
