"""A run's mesh, and the bytes on its fullest device in each phase."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from geopo import sharding
from geopo.ladder import rung
from geopo.models import meshes
from geopo.models.architecture import Architecture
from geopo.models.decoder import Decoder, Params
from geopo.models.lora import Base, adapter_shapes
from geopo.models.scoring import needs_remat, row_lengths
from geopo.objectives import Objective
from geopo.planning import PROMPT_TOKENS, working
from geopo.planning.devices import StandIn, stand_ins
from geopo.planning.lengths import Lengths, longest_row
from geopo.planning.models import Consulted, Models
from geopo.planning.topology import Topology
from geopo.rollout.layout import joined, joins
from geopo.rollout.sampler import CACHE_SHARE, Sampler
from geopo.settings import LoraSettings, MeshSettings, Settings

Others = list[tuple[Consulted, Sampler]]


@dataclass(frozen=True)
class Run:
    settings: Settings
    objective: Objective
    models: Models
    topology: Topology
    prompt_tokens: int = PROMPT_TOKENS


class Cache(NamedTuple):
    tokens: int  # that it grows to
    path: int  # the least that it needs
    token_bytes: int

    @property
    def size(self) -> int:
        return max(self.tokens, self.path) * self.token_bytes


@dataclass(frozen=True)
class Plan:
    run: Run
    sampler: Sampler
    lengths: Lengths
    row_tokens: int
    remat: bool
    caches: dict[str, Cache]  # by whose it is
    held: dict[str, int]  # throughout the run
    phases: dict[str, dict[str, int]]  # beside that

    def total(self, phase: str) -> int:
        return sum(self.held.values()) + sum(self.phases[phase].values())

    @property
    def shortfall(self) -> int:
        """The bytes that a device lacks, summed over the phases and the caches."""
        over: list[float] = [self.total(phase) - self.run.topology.memory for phase in self.phases]
        over += [(c.path - c.tokens) * c.token_bytes / CACHE_SHARE for c in self.caches.values()]
        return math.ceil(sum(max(excess, 0) for excess in over))


def make_plan(run: Run) -> Plan:
    settings = run.settings
    sampler = _sampler(run, run.models.policy, settings.mesh, stand_ins(run.topology))
    decoder = _sharded(sampler)
    lengths = Lengths.of(settings, run.models.policy.context, run.prompt_tokens)
    others = [(model, _consulted_sampler(run, model)) for model in run.models.consulted]
    trained, held = _held(run, decoder, others)

    row_tokens = longest_row(lengths.packed, row_lengths(settings.train, decoder.mesh)[0])
    free = run.topology.memory - sum(held.values())
    remat = needs_remat(settings.train, decoder, row_tokens, free)
    backward = working.update(decoder, row_tokens, remat, frozen=bool(settings.lora.rank))
    update = {
        "gradient": trained,  # each micro-batch adds to it in place
        "activations": max(backward, working.scoring(decoder, row_tokens)),
    }

    sampling, caches = _sampling(run, sampler, others, lengths, sum(held.values()))
    phases = {"sampling": sampling, "update": update}
    return Plan(run, sampler, lengths, row_tokens, remat, caches, held, phases)


def _sampling(
    run: Run, sampler: Sampler, others: Others, lengths: Lengths, held: int
) -> tuple[dict[str, int], dict[str, Cache]]:
    settings, policy = run.settings, run.models.policy
    parts = {"decode copy": _decode_copy(sampler.decoder, settings.lora)}
    if lengths.evaluated and _has_win_rate(run):
        parts["starting model"] = _bytes(_weights(policy), _sharded(sampler))
    path, demand = max(lengths.path, lengths.evaluated), _demand(settings, sampler, lengths)
    caches = {"policy": _cache(run, sampler, held + sum(parts.values()), path, demand)}
    parts["cache"] = caches["policy"].size

    # The conversion is over before there is a cache. The other models take turns beside it.
    work = [working.sampling(sampler), working.conversion(_sharded(sampler)) - parts["cache"]]
    if settings.rollout.kind == "graph" and settings.graph.summariser == "policy":
        others = [
            *others,
            (Consulted("summariser", policy, settings.graph.summary_tokens), sampler),
        ]
    for model, own in others:
        if not model.reply_tokens:
            work.append(_reading(run, model, _sharded(own), path))
            continue
        # A judge reads two responses to compare them.
        text = path + settings.response_tokens * (model.role == "judge") + model.reply_tokens
        text = min(text, model.architecture.context)
        caches[model.role] = _cache(run, own, held + sum(parts.values()), text, own.max_rows * text)
        work.append(caches[model.role].size + working.sampling(own))
    if run.models.encoder:
        work.append(working.encoding(run.models.encoder))
    return parts | {"activations": max(work)}, caches


def _sharded(sampler: Sampler) -> Decoder:
    """The decoder on the mesh that holds the weights."""
    return replace(sampler.decoder, mesh=sampler.trained_on)


def _sampler(run: Run, shape: Architecture, mesh: MeshSettings, devices: list[StandIn]) -> Sampler:
    name = run.settings.model.dtype
    if name == "auto":
        name = "bfloat16" if run.topology.chip.bfloat16 else "float32"
    dtype = getattr(jnp, name)
    mesh = meshes.with_decode_tensor(mesh, shape, dtype, devices)
    grid = np.reshape(np.array(devices), meshes.mesh_shape(mesh, shape, devices))
    decoder = Decoder(shape, Mesh(grid, sharding.AXES), dtype)
    return Sampler(decoder, (), run.settings.sampler, mesh.decode_tensor)


def _consulted_sampler(run: Run, model: Consulted) -> Sampler:
    mesh = meshes.consulted_mesh(run.settings.mesh, model.architecture)
    return _sampler(run, model.architecture, mesh, stand_ins(run.topology)[: run.topology.per_host])


def _held(run: Run, decoder: Decoder, others: Others) -> tuple[int, dict[str, int]]:
    """The size of what is trained, and all that stays on a device."""
    settings, weights = run.settings, _weights(decoder.architecture)
    if settings.lora.rank:
        trained = _bytes(_adapters(decoder.architecture, settings.lora), decoder, jnp.float32)
        held = Counter({"frozen base": _bytes(weights, decoder), "adapters": trained})
    else:
        trained = _bytes(weights, decoder, jnp.float32)
        held = Counter({"weights": trained})
    held["optimizer"] = 2 * trained
    if (run.objective.needs_reference or settings.train.log_kl) and not settings.lora.rank:
        held["reference"] = _bytes(weights, decoder)
    for model, sampler in others:
        if model.reply_tokens:
            held[model.role] += _decode_copy(sampler.decoder, LoraSettings())
        else:
            body = {k: v for k, v in _weights(model.architecture).items() if k != "head"}
            held[model.role] += _bytes(body, _sharded(sampler))
    if config := run.models.encoder:
        tables = config.vocab_size + config.max_position_embeddings
        layer = 4 * config.hidden_size + 2 * config.intermediate_size
        rows = tables + config.num_hidden_layers * layer
        held["embedder"] = rows * config.hidden_size * working.FLOAT
    return trained, dict(held)


def _decode_copy(decoder: Decoder, lora: LoraSettings) -> int:
    shape = decoder.architecture
    return _bytes(_adapted(shape, lora, joins(decoder)) if lora.rank else _weights(shape), decoder)


def _has_win_rate(run: Run) -> bool:
    """Then evaluation loads the starting model once, to have its responses."""
    own = run.settings.eval
    asked = own.win_rate or any(own.for_set(name).win_rate for name in own.sets)
    rewarded = any(model.role == "reward model" for model in run.models.consulted)
    return asked or rewarded or bool(run.settings.judge.model)


def _demand(settings: Settings, sampler: Sampler, lengths: Lengths) -> int:
    """The most tokens that one replica would cache if it had room."""
    if settings.environment.name:
        return sampler.max_rows * sampler.sizes.cache_growth * lengths.path
    replicas = sampler.trained_on.size // sampler.decoder.mesh.shape["tensor"]
    rollout = -(-settings.rollout.prompts // replicas) * lengths.tree
    if settings.rollout.kind == "chain":
        rollout = min(rollout, sampler.max_rows * lengths.path)
    return max(rollout, sampler.max_rows * lengths.evaluated)


def _cache(run: Run, sampler: Sampler, used: int, path: int, demand: int) -> Cache:
    block = sampler.block
    stand_ins(run.topology)[0].memory["bytes_in_use"] = min(used, run.topology.memory)
    # Each segment of a path may end in a part-filled block, and one block is for padding.
    segments = (1 + bool(run.settings.environment.name)) * len(run.settings.branching) + 2
    least = -(-path // block) + segments
    wanted = rung(max(demand // block + 1, least), 64, halves=True)
    return Cache(min(wanted, sampler.most_blocks()) * block, least * block, sampler.token_bytes)


def _reading(run: Run, model: Consulted, decoder: Decoder, path: int) -> int:
    limit = run.settings.graph.embedder_tokens if model.role == "embedder" else path
    tokens = min(path, limit, model.architecture.context)
    usual = row_lengths(run.settings.train, decoder.mesh)[0]
    return working.reading(decoder, longest_row(tokens, usual))


def _bytes(shapes: Any, decoder: Decoder, dtype: Any = None) -> int:
    """One device's share of these weights, by default in the type that the decoder computes in."""
    shards = jax.tree.leaves(sharding.sharded_shapes(shapes, decoder.mesh, dtype or decoder.dtype))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in shards)


@cache
def _weights(shape: Architecture) -> Params:
    return Decoder.on_one_device(shape).weight_shapes()


@cache
def _adapters(shape: Architecture, lora: LoraSettings) -> Params:
    return adapter_shapes(Decoder.on_one_device(shape), lora)


@cache
def _adapted(shape: Architecture, lora: LoraSettings, is_joined: bool) -> Params:
    weights = jax.eval_shape(Base.adapted, Base(_weights(shape), lora), _adapters(shape, lora))
    if is_joined:  # which pads the adapters with zeros
        weights["layers"] = jax.eval_shape(jax.vmap(joined), weights["layers"])
    return weights
