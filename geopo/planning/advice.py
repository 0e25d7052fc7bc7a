"""What to change where a run does not fit. Every answer has itself been planned, and fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from geopo.errors import GeopoError
from geopo.ladder import rung
from geopo.models import meshes
from geopo.planning.devices import stand_ins
from geopo.planning.memory import Plan, Run, make_plan
from geopo.planning.topology import CHIPS, GPU_SHARE_VARIABLE, Topology

# By config key, or else TOPOLOGY or GPU_SHARE_VARIABLE.
Changes = dict[str, Any]
TOPOLOGY = "topology"

LORA_RANK = 16
LARGER_GPU_SHARE = 0.9
SHORTEST = 256  # rows or responses


def remedies(run: Run) -> dict[str, Changes]:
    """Ways to fit, each under a few words on what it costs."""
    found = {}
    if same := _tuned(run, {}):
        found["With the same results"] = same
    if other := _other_machine(run):
        found["On another machine"] = other
    if not same:
        if not run.settings.lora.rank and (lora := _tuned(run, {"lora.rank": LORA_RANK})):
            found["Training only adapters"] = lora
        if shorter := next(filter(None, (_tuned(run, c) for c in _shorter(run))), None):
            found["With shorter responses"] = shorter
    return found


def smallest(run: Run, kind: str) -> Topology | None:
    """The smallest slice or cluster of a kind of chip that the run fits as it is."""
    sizes = run.topology.of_kind(kind)
    return next((size for size in sizes if not _shortfall(run, {TOPOLOGY: size})), None)


def changed(run: Run, changes: Changes) -> Run:
    settings, topology = run.settings, changes.get(TOPOLOGY, run.topology)
    for key, value in changes.items():
        if key == GPU_SHARE_VARIABLE:
            topology = replace(topology, gpu_share=value)
        elif key != TOPOLOGY:
            section, name = key.split(".")
            edited = replace(getattr(settings, section), **{name: value})
            settings = replace(settings, **{section: edited})
    return replace(run, settings=settings, topology=topology)


def _shortfall(run: Run, changes: Changes) -> float:
    try:
        return make_plan(changed(run, changes)).shortfall
    except GeopoError:  # that mesh does not divide those devices
        return math.inf


def _tuned(run: Run, given: Changes) -> Changes | None:
    """Adds whichever harmless change helps most until the run fits, and then drops idle ones."""
    changes, shortfall = given, _shortfall(run, given)
    while 0 < shortfall < math.inf:
        trials = [changes | step for step in _harmless(make_plan(changed(run, changes)))]
        shortfalls = [_shortfall(run, trial) for trial in trials]
        if min(shortfalls) >= shortfall:
            break
        shortfall = min(shortfalls)
        changes = trials[shortfalls.index(shortfall)]
    if shortfall:
        return None
    for key in [key for key in changes if key not in given]:
        fewer = {other: value for other, value in changes.items() if other != key}
        changes = changes if _shortfall(run, fewer) else fewer
    return changes


def _harmless(plan: Plan) -> Iterator[Changes]:
    """Changes that cost only speed, the cheapest first."""
    topology, shape = plan.run.topology, plan.run.models.policy
    if topology.chip.platform == "gpu" and topology.gpu_share < LARGER_GPU_SHARE:
        yield {GPU_SHARE_VARIABLE: LARGER_GPU_SHARE}
    yield {"train.remat": "full"}
    yield from ({"train.row_tokens": size} for size in _halves(rung(plan.row_tokens, 1), SHORTEST))
    yield {"sampler.cache_tokens": 0}
    least = max(cache.path for cache in plan.caches.values())
    for size in (*_halves(plan.caches["policy"].tokens, least), least):
        yield {"sampler.cache_tokens": size}
    rows = _halves(plan.sampler.max_rows, plan.sampler.sizes.min_rows)
    yield from ({"sampler.max_rows": size} for size in rows)
    sizes = meshes.tensor_sizes(shape, stand_ins(topology))
    yield from ({"mesh.decode_tensor": size} for size in sizes)
    for size in sizes:
        yield {"mesh.tensor": size, "mesh.fsdp": 0}
    for size in sizes:  # across slices too
        yield {"mesh.tensor": size, "mesh.fsdp": math.gcd(topology.devices // size, shape.width)}


def _other_machine(run: Run) -> Changes | None:
    """More of the same chips if that does it, and else another kind."""
    own = run.topology
    kinds = [kind for kind, chip in CHIPS.items() if chip.platform == own.chip.platform]
    roomier = [kind for kind in kinds if CHIPS[kind].memory > own.chip.memory]
    for kind in (own.kind, *roomier):
        if fitting := smallest(run, kind):
            return {TOPOLOGY: fitting}
    roomiest = max(kinds, key=lambda kind: CHIPS[kind].memory)
    tuned = (_tuned(run, {TOPOLOGY: size}) for size in own.of_kind(roomiest) if size != own)
    return next(filter(None, tuned), None)


def _shorter(run: Run) -> Iterator[Changes]:
    settings, lengths = run.settings, make_plan(run).lengths
    if settings.environment.name:
        key, now = "environment.context", lengths.path
    elif settings.response_tokens == settings.rollout.max_new_tokens:
        key, now = "rollout.max_new_tokens", min(settings.response_tokens, lengths.path)
    else:
        key, now = "graph.segment_tokens", settings.segment_tokens
    return ({key: size} for size in _halves(now, SHORTEST))


def _halves(size: int, least: int) -> Iterator[int]:
    while (size := size // 2) >= least:
        yield size
