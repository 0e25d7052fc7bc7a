"""Log-probabilities and entropies from hidden states, with only a tile of logits at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from geopo import sharding
from geopo.attention.softmax import HIDDEN, matmul
from geopo.models.decoder import Decoder

LOGIT_CHUNK = {"cpu": 256, "gpu": 2048, "tpu": 1024}  # tokens
# A CPU takes the vocabulary in tiles of at least this size too, so that logits stay in its cache.
CPU_TILE = 2048


class Trained(NamedTuple):
    """The tokens to score, as [rows, tokens, ...]. Only the first `most` of a row can be real."""

    states: jax.Array
    targets: jax.Array
    most: jax.Array


class Scores(NamedTuple):
    logp: jax.Array
    entropy: jax.Array  # only where the head is asked for it
    peak: jax.Array  # the largest logit
    log_total: jax.Array  # log Σ exp(logit − peak)


@dataclass(frozen=True)
class Head:
    """Its matrix is the embedding, [vocabulary, width], or if untied is [width, vocabulary]."""

    decoder: Decoder
    temperature: float
    entropy: bool

    @property
    def name(self) -> str:
        """Of its matrix, among the weights."""
        return "head" if self.axis else "embedding"

    @property
    def axis(self) -> int:
        """The matrix's axis that runs over the vocabulary."""
        return 0 if self.decoder.architecture.tied else 1

    @property
    def tile(self) -> int:
        size = self.decoder.architecture.vocabulary
        if not sharding.is_one_cpu(self.decoder.mesh):
            return size
        return next(n for n in range(min(CPU_TILE, size), size + 1) if size % n == 0)

    def scores(self, matrix: jax.Array, trained: Trained) -> Scores:
        def score(take: Any, put: Any, scores: Scores) -> Scores:
            states, targets = take(trained[:2])

            def add(i: Any, sums: Any) -> Any:
                """`total` is Σ exp(z) and `moment` is Σ z exp(z), for z = logit − peak."""
                before, total, moment, chosen = sums
                _, logits, is_target = self._logits(matrix, states, targets, i)
                peak = jnp.maximum(before, logits.max(-1))
                z, decay = logits - peak[:, None], jnp.exp(before - peak)
                if self.entropy:
                    moment = decay * (moment + (before - peak) * total) + (z * jnp.exp(z)).sum(-1)
                chosen += jnp.where(is_target, logits, 0).sum(-1)
                return peak, decay * total + jnp.exp(z).sum(-1), moment, chosen

            zeros = jnp.zeros(targets.shape, jnp.float32)
            peak, total, moment, chosen = self._each_tile(add, (zeros + HIDDEN, *[zeros] * 3))
            log_total = jnp.log(total)
            new = Scores(chosen - peak - log_total, log_total - moment / total, peak, log_total)
            return put(scores, new)

        matrix = matrix.astype(self.decoder.dtype)
        empty = Scores(*[jnp.zeros(trained.targets.shape, jnp.float32)] * 4)
        return self._each_chunk(trained, score, empty)

    def pull_back(
        self, matrix: jax.Array, trained: Trained, scores: Scores, d_scores: Scores, total: Any
    ) -> tuple[Any, jax.Array]:
        """Adds the matrix's gradient to `total`, unless that is None, and gives the states'."""

        def add_chunk(take: Any, put: Any, sums: Any) -> Any:
            states, targets = take(trained[:2])
            own, d = jax.tree.map(lambda x: x[:, None], take((scores, d_scores)))

            def add(i: Any, sums: Any) -> Any:
                total, d_states = sums
                part, logits, is_target = self._logits(matrix, states, targets, i)
                logp = logits - own.peak - own.log_total
                d_logits = d.logp * (is_target - jnp.exp(logp))
                if self.entropy:
                    d_logits -= d.entropy * jnp.exp(logp) * (logp + own.entropy)
                d_logits = (d_logits / self.temperature).astype(part.dtype)
                if total is not None:
                    new = self._tile_of(total, i) + self._product("tv,tw->M", d_logits, states)
                    total = jax.lax.dynamic_update_slice_in_dim(
                        total, new, i * self.tile, self.axis
                    )
                return total, d_states + self._product("tv,M->tw", d_logits, part)

            total, d_states = self._each_tile(add, (sums[0], jnp.zeros(states.shape, jnp.float32)))
            return total, put(sums[1], d_states)

        matrix = matrix.astype(self.decoder.dtype)
        return self._each_chunk(trained, add_chunk, (total, jnp.zeros_like(trained.states)))

    def _product(self, equation: str, a: jax.Array, b: jax.Array, output: Any = None) -> jax.Array:
        """`M` in the equation stands for the matrix's axes, `v` and `w`."""
        return matmul(equation.replace("M", "wv" if self.axis else "vw"), a, b, output or b.dtype)

    def _tile_of(self, matrix: jax.Array, i: Any) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(matrix, i * self.tile, self.tile, self.axis)

    def _logits(self, matrix: jax.Array, states: jax.Array, targets: jax.Array, i: Any) -> Any:
        """Tile i of the matrix, its logits, and where the targets are in them."""
        part = self._tile_of(matrix, i)
        logits = self._product("tw,M->tv", states, part, jnp.float32) / self.temperature
        is_target = targets[:, None] == i * self.tile + jnp.arange(self.tile)
        return part, self.decoder.constrain(logits, sharding.LOGITS), is_target

    def _each_tile(self, body: Callable, start: Any) -> Any:
        tiles = self.decoder.architecture.vocabulary // self.tile
        return body(0, start) if tiles == 1 else jax.lax.fori_loop(0, tiles, body, start)

    def _each_chunk(self, trained: Trained, body: Callable, start: Any) -> Any:
        """Loops `body(take, put, carry)`, which read and write a chunk of [rows, tokens, ...]."""
        rows, length = trained.targets.shape
        size = math.gcd(length, LOGIT_CHUNK[sharding.platform(self.decoder.mesh)])

        def step(i: jax.Array, carry: Any) -> Any:
            def take(x: jax.Array) -> jax.Array:
                return jax.lax.dynamic_slice_in_dim(x, i * size, size, 1).reshape(-1, *x.shape[2:])

            def put(x: jax.Array, new: jax.Array) -> jax.Array:
                new = new.reshape(rows, size, *x.shape[2:]).astype(x.dtype)
                return jax.lax.dynamic_update_slice_in_dim(x, new, i * size, 1)

            return body(partial(jax.tree.map, take), partial(jax.tree.map, put), carry)

        return jax.lax.fori_loop(0, -(-trained.most // size), step, start)
