"""Runs the decoder on a packed micro-batch, and gives each unit's per-token scores."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from geopo import sharding
from geopo.models.decoder import Decoder, Params
from geopo.models.logits import Head, Scores, Trained
from geopo.packing import Packed
from geopo.settings import TrainSettings

# The usual length first. A CPU's is so short that each row might repeat a long shared prompt.
# Its steps are fine, since there a row's padding soon costs more than compiling another shape.
ROW_TOKENS = {
    "cpu": (*range(1024, 4096, 256), *range(4096, 8193, 1024)),
    "gpu": (8192,),
    "tpu": (4096,),
}
# The share of free memory that a micro-batch's saved matmuls may take.
ACTIVATION_SHARE = 0.3


def row_lengths(settings: TrainSettings, mesh: Mesh) -> tuple[int, ...]:
    return (settings.row_tokens,) if settings.row_tokens else ROW_TOKENS[sharding.platform(mesh)]


def needs_remat(settings: TrainSettings, decoder: Decoder, tokens: int, free_bytes: int) -> bool:
    """Whether the backward pass of such a row recomputes whole layers."""
    if settings.remat != "auto":
        return settings.remat == "full"
    return saved_bytes(decoder, tokens, remat=False) > ACTIVATION_SHARE * free_bytes


def saved_bytes(decoder: Decoder, tokens: int, remat: bool) -> int:
    """What the layers keep on one device for the backward pass."""
    shape = decoder.architecture
    split = 2 * ((shape.heads + decoder.kv_heads) * shape.head_size + shape.mlp_width)
    kept = shape.width if remat else 2 * shape.width + split // decoder.mesh.shape["tensor"]
    return tokens * shape.layers * kept * jnp.dtype(decoder.dtype).itemsize


@dataclass(frozen=True)
class Scorer:
    decoder: Decoder
    temperature: float = 1.0
    entropy: bool = False
    remat: bool = False

    @property
    def head(self) -> Head:
        return Head(self.decoder, self.temperature, self.entropy)

    def __call__(self, params: Params, packed: Packed, width: int) -> dict[str, jax.Array]:
        states = self.trained_states(params, packed)
        scores = self.head.scores(params[self.head.name], trained_tokens(states, packed))
        return self.by_units(scores, states, params.get("value"), packed, width)

    def by_units(
        self, scores: Scores, states: jax.Array, value_head: Any, packed: Packed, width: int
    ) -> dict[str, jax.Array]:
        """`logp`, and `entropy` and `values` where there are any, as [rows × units, width]."""
        wanted = {"logp": scores.logp}
        if self.entropy:
            wanted["entropy"] = scores.entropy
        if value_head is not None:
            wanted["values"] = (states * value_head).sum(-1)

        def by_unit(row: jax.Array, starts: jax.Array, lengths: jax.Array) -> jax.Array:
            offsets = jnp.arange(width)
            index = jnp.where(offsets < lengths[:, None], starts[:, None] + offsets, len(row))
            return row.at[index].get(mode="fill", fill_value=0)

        return {
            name: jax.vmap(by_unit)(rows, packed.starts, packed.lengths).reshape(-1, width)
            for name, rows in wanted.items()
        }

    def trained_states(self, params: Params, packed: Packed) -> jax.Array:
        """The last hidden state of the input before each trained token."""
        hidden = self.decoder.hidden_states(params, packed.tokens, packed.positions, packed.ends)
        return self.at_sources(hidden, packed)

    def at_sources(self, hidden: jax.Array, packed: Packed) -> jax.Array:
        trained = jax.vmap(lambda row, sources: row[sources])(hidden, packed.sources)
        return self.decoder.constrain(trained, sharding.RESIDUAL)


def trained_tokens(states: jax.Array, packed: Packed) -> Trained:
    return Trained(states, packed.targets, packed.lengths.sum(1).max())
