"""The update's device programs, each of which takes one micro-batch.

The backward pass is spelt out in stages, so that each adds to the mini-batch's gradient in place
and no second gradient is ever held. On an accelerator the stages are one program. A single CPU
runs them one by one, with small buffers that it can use again, where one program's gigabyte of
scratch would be fetched from the kernel page by page for every micro-batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from geopo import sharding
from geopo.compiler_options import COMPILER_OPTIONS
from geopo.models.decoder import Decoder, Params, Places, outside_layers
from geopo.models.logits import Scores
from geopo.models.lora import Base
from geopo.models.scoring import Scorer, trained_tokens
from geopo.models.weights import layer_views
from geopo.objectives import Objective, Tokens
from geopo.packing import Packed


class UnitInputs(NamedTuple):
    """What the loss needs beside the model's scores. The leading axes run over units."""

    shares: Any
    constants: dict[str, Any]
    sampled_logp: Any
    old_logp: Any
    ref_logp: Any


@partial(jax.jit, static_argnums=(0, 3), compiler_options=COMPILER_OPTIONS)
def score(scorer: Scorer, params: Params, packed: Packed, width: int) -> dict[str, jax.Array]:
    """Scores with no gradient, whole on every host."""
    return scorer.decoder.constrain(scorer(params, packed, width), PartitionSpec())


@partial(jax.jit, static_argnums=1)
def zero_gradient(params: Params, mesh: Mesh) -> Params:
    return sharding.constrain_weights(jax.tree.map(jnp.zeros_like, params), mesh)


def add_gradient(scorer: Scorer, *arguments: Any) -> tuple[Params, Any]:
    """Takes what `_add_gradient` does."""
    if sharding.is_one_cpu(scorer.decoder.mesh):
        return _add_gradient(scorer, *arguments, fused=False)
    return fused_add_gradient(scorer, *arguments)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3, compiler_options=COMPILER_OPTIONS)
def fused_add_gradient(scorer: Scorer, *arguments: Any) -> tuple[Params, Any]:
    gradient, outputs = _add_gradient(scorer, *arguments, fused=True)
    return sharding.constrain_weights(gradient, scorer.decoder.mesh), outputs


def _add_gradient(
    scorer: Scorer,
    objective: Objective,
    params: Params,
    gradient: Params,
    packed: Packed,
    inputs: UnitInputs,
    is_old_policy: Any,
    base: Base | None = None,
    *,
    fused: bool,
) -> tuple[Params, Any]:
    """Returns the new sum, the loss, and the objective's metrics as (numerator, denominator).

    With `is_old_policy`, these weights are π_old, so this very pass gives its log-probabilities.
    With a `base`, they are its adapters.
    """
    decoder = scorer.decoder
    scan: Any = jax.lax.scan
    weights: Any = _layers(params), base and Base(_layers(base.weights), base.settings)
    if not fused:
        scan, weights = _scan_in_python, layer_views(weights, decoder.mesh)
    outer = outside_layers((base.weights if base else {}) | params)
    numbers = np.arange(decoder.architecture.layers, dtype=np.int32)

    x, places = _embed(decoder, outer["embedding"], packed)
    x, pullbacks = scan(partial(_forward, decoder, scorer.remat, places), x, weights)
    outputs, d_x, others = _loss(
        scorer, objective, outer, outside_layers(gradient), x, packed, inputs, is_old_policy
    )
    (d_x, layers), _ = scan(
        partial(_backward, places),
        (d_x, _layers(gradient)),
        (numbers, weights, pullbacks),
        reverse=True,
    )
    if "embedding" in others:
        others["embedding"] = _add_rows(decoder, others["embedding"], packed.tokens, d_x)
    return layers | others, outputs


@partial(jax.jit, static_argnums=0)
def _embed(decoder: Decoder, embedding: jax.Array, packed: Packed) -> tuple[jax.Array, Places]:
    return decoder.embed(embedding, packed.tokens), decoder.places(packed.positions, packed.ends)


@partial(jax.jit, static_argnums=(0, 1))
def _forward(
    decoder: Decoder, remat: bool, places: Places, x: jax.Array, weights: Any
) -> tuple[jax.Array, Any]:
    """One layer. Its pullback keeps only the input with `remat`, and else the matmuls too."""
    kept = () if remat else ("matmul", "attention")
    policy = jax.checkpoint_policies.save_only_these_names(*kept)

    @partial(jax.checkpoint, policy=policy, prevent_cse=False)
    def layer(given: Any, x: jax.Array) -> jax.Array:
        (params, base), places = given
        return decoder.packed_layer((base.adapted(params) if base else params)["layers"], x, places)

    pullback: Any
    x, pullback = jax.vjp(layer, (weights, places), x)
    pullback.args_res[0] = None  # `_backward` has them too, so they need no copy for each layer
    return x, pullback


@partial(jax.jit, donate_argnums=1)
def _backward(places: Places, carried: Any, step: Any) -> tuple[Any, None]:
    (d_x, sums), (number, weights, pullback) = carried, step
    pullback.args_res[0] = weights, places
    ((d_params, _), _), d_x = pullback(d_x)

    def add(stack: jax.Array, new: jax.Array) -> jax.Array:
        total = jax.lax.dynamic_index_in_dim(stack, number, keepdims=False) + new
        return jax.lax.dynamic_update_index_in_dim(stack, total, number, 0)

    return (d_x, jax.tree.map(add, sums, d_params)), None


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _loss(
    scorer: Scorer,
    objective: Objective,
    params: Params,
    sums: Params,
    x: jax.Array,
    packed: Packed,
    inputs: UnitInputs,
    is_old_policy: Any,
) -> tuple[Any, jax.Array, Params]:
    """All above the layers, there and back. Returns the outputs, x's gradient and the new sums."""
    inputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), inputs)
    decoder, head, width = scorer.decoder, scorer.head, inputs.old_logp.shape[1]
    mask = jnp.arange(width) < packed.lengths.reshape(-1, 1)

    # Saving nothing, it compiles alike, and so rounds alike, with and without a gradient.
    @jax.checkpoint
    def trained_states(norm: Params, x: jax.Array) -> jax.Array:
        return scorer.at_sources(decoder.final_norm(norm, x), packed)

    def loss(scores: Scores, states: jax.Array, value_head: Any) -> tuple[jax.Array, Any]:
        own = scorer.by_units(scores, states, value_head, packed, width)
        old_logp = jnp.where(is_old_policy, own["logp"], inputs.old_logp)
        tokens = Tokens(old_logp=old_logp, mask=mask, ref_logp=inputs.ref_logp, **own)
        losses, metrics = objective.unit_losses(tokens, inputs.constants)
        metrics["sampler_gap"] = tokens.fraction(jnp.abs(tokens.logp - inputs.sampled_logp))
        return jnp.sum(inputs.shares * losses), metrics

    states, pullback = jax.vjp(trained_states, params["norm"], x)
    matrix, trained = params[head.name], trained_tokens(states, packed)
    scores = head.scores(matrix, trained)
    outputs, (d_scores, d_valued, d_value) = jax.value_and_grad(loss, (0, 1, 2), has_aux=True)(
        scores, states, params.get("value")
    )
    total, d_states = head.pull_back(matrix, trained, scores, d_scores, sums.get(head.name))
    d_norm, d_x = pullback(d_states + d_valued)
    new = {"norm": d_norm, "value": d_value}
    added = {name: optax.tree.add(sums[name], new[name]) for name in new if name in sums}
    sums = sums | added | ({} if total is None else {head.name: total})
    return decoder.constrain(outputs, PartitionSpec()), d_x, sums


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _add_rows(decoder: Decoder, total: jax.Array, tokens: jax.Array, d_x: jax.Array) -> jax.Array:
    # The lookup is linear, so any point serves. XLA scatters straight into the total.
    return total + jax.vjp(partial(decoder.embed, tokens=tokens), total)[1](d_x)[0]


def _layers(params: Params) -> Params:
    return {"layers": params["layers"]}


def _scan_in_python(body: Callable, carry: Any, steps: Any, reverse: bool = False) -> Any:
    """Like `jax.lax.scan`, with lists for stacks. It waits, so that no buffer is taken early."""
    order = list(zip(*steps, strict=True) if isinstance(steps, tuple) else steps)
    outputs = []
    for step in reversed(order) if reverse else order:
        carry, output = jax.block_until_ready(body(carry, step))
        outputs.append(output)
    return carry, outputs
