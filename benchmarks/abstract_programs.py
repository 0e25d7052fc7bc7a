"""A planned run's device programs, traced from shapes alone on devices that hold no array."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import geopo
from geopo import sharding
from geopo.attention.kernels import VERDICTS
from geopo.attention.paged import BLOCKS_AT_ONCE, Table
from geopo.experiment import resolve
from geopo.ladder import rung
from geopo.models.decoder import Decoder
from geopo.models.lora import Base, adapter_shapes
from geopo.models.scoring import Scorer
from geopo.objectives import Rollout
from geopo.packing import UNIT_SPACE, Packed
from geopo.planning.memory import Plan, Run, make_plan
from geopo.planning.models import Models
from geopo.planning.topology import Topology
from geopo.rollout import decoding, layout
from geopo.training.gradient import UnitInputs, fused_add_gradient
from geopo.training.optimizer import Optimizer, TrainState


def plan_of(config: str, topology: str = "", overrides: Mapping[str, Any] | None = None) -> Plan:
    settings, objective = resolve(geopo.load_config(config, overrides))
    machine = Topology.parse(topology or settings.mesh.topology)
    return make_plan(Run(settings, objective, Models.read(settings), machine))


def total_bytes(compiled: Any) -> int:
    """All that one device holds while the program runs, by the compiler's own analysis."""
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes


def planned_update_bytes(plan: Plan) -> int:
    """The part of the plan that the update's program sees. Other arrays only lie beside it."""
    weights = sum(plan.held.get(name, 0) for name in ("weights", "frozen base", "adapters"))
    return weights + sum(plan.phases["update"].values())


@dataclass
class Programs:
    plan: Plan
    devices: list[Any]

    @contextmanager
    def as_planned(self, kernels: str | None) -> Iterator[None]:
        """Traces with the planned chip's tiles and chunks, and "tpu" or "gpu" kernels or none."""
        window = self.decoder.architecture.window
        verdicts = {(d.heads_on_a_device, window): kernels for d in (self.decoder, self.replica)}
        platform = self.plan.run.topology.chip.platform
        jax.clear_caches()  # neither choice is part of a trace's key
        with (
            mock.patch.object(sharding, "platform", lambda _: platform),
            mock.patch.dict(VERDICTS, verdicts),
        ):
            yield

    @cached_property
    def decoder(self) -> Decoder:
        planned = self.plan.sampler.trained_on
        grid = np.reshape(self.devices[: planned.size], planned.devices.shape)
        return replace(self.plan.sampler.decoder, mesh=Mesh(grid, sharding.AXES))

    @cached_property
    def replica(self) -> Decoder:
        """The decoder of the first host's sampler."""
        planned = self.plan.sampler.decoder.mesh
        mesh = sharding.replica_mesh(self.devices[: planned.size], planned.shape["tensor"])
        return replace(self.decoder, mesh=mesh)

    @cached_property
    def base(self) -> Base | None:
        decoder, lora = self.decoder, self.plan.run.settings.lora
        weights = sharding.sharded_shapes(decoder.weight_shapes(), decoder.mesh, decoder.dtype)
        return Base(weights, lora) if lora.rank else None

    @cached_property
    def trained(self) -> Any:
        if self.base:
            return adapter_shapes(self.decoder, self.base.settings)
        return sharding.sharded_shapes(self.decoder.weight_shapes(), self.decoder.mesh)

    def update(self) -> Any:
        plan, mesh = self.plan, self.decoder.mesh
        settings, objective, tokens = plan.run.settings, plan.run.objective, plan.row_tokens
        width = rung(plan.lengths.unit, settings.segment_tokens)
        units = min(tokens, max(UNIT_SPACE * tokens // width, 1))
        packed = Packed(*[_rows(mesh, tokens)] * 5, *[_rows(mesh, units)] * 3)

        def inputs() -> UnitInputs:
            credit, logp = jnp.zeros(units), jnp.zeros((units, width))
            reference = logp if objective.needs_reference or settings.train.log_kl else None
            rollout = Rollout(credit, credit.astype(int), logp == 0, logp, 1, ref_logp=reference)
            return UnitInputs(credit, objective.prepare(rollout)[0], logp, logp, reference)

        given = jax.tree.map(lambda x: _rows(mesh, *x.shape, dtype=x.dtype), jax.eval_shape(inputs))
        temperature = settings.rollout.temperature
        scorer = Scorer(self.decoder, temperature, objective.needs_entropy, plan.remat)
        weights = self.trained, self.trained
        return fused_add_gradient.trace(scorer, objective, *weights, packed, given, True, self.base)

    def optimizer(self) -> Any:
        optimizer = Optimizer(self.plan.run.settings.optimizer, self.decoder.mesh, 1)
        state = TrainState(self.trained, optimizer.moment_shapes(self.trained))
        return Optimizer.apply.trace(optimizer, state, self.trained, 1e-6)

    def conversion(self) -> Any:
        weights = self.trained
        if self.base:
            weights = jax.eval_shape(Base.adapted, self.base, weights)
            weights = sharding.sharded_shapes(weights, self.decoder.mesh)
        return layout.converter(weights, self.decoder.mesh, self.replica).trace(
            self.replica, weights
        )

    def decode(self) -> Any:
        sampler, mesh = self.plan.sampler, self.replica.mesh
        count, rollout = sampler.max_rows, self.plan.run.settings.rollout
        one = _rows(mesh, count)
        slots, stream = _rows(mesh, count, sampler.sizes.chunk), _rows(mesh, count, 2, dtype="u4")
        rows = decoding.Rows(one, one, slots, one, stream, one)
        program = decoding.Decoding(self.replica, (0,), rollout.top_k, rollout.top_p)
        table = self._table(count // sampler.sizes.decode_tile)
        return decoding.fused_decode.trace(program, *self._decode_state(), rows, table, 1.0)

    def prefill(self) -> Any:
        sizes = self.plan.sampler.sizes
        queries = decoding.Queries(*[_rows(self.replica.mesh, sizes.max_prefill)] * 3)
        table = self._table(sizes.max_prefill // sizes.prefill_tile)
        return decoding._fused_prefill.trace(self.replica, *self._decode_state(), queries, table)

    def _decode_state(self) -> tuple[Any, Any]:
        decoder, shape = self.replica, self.replica.architecture
        weights = sharding.sharded_shapes(self.conversion().out_info, decoder.mesh)
        slots = self.plan.caches["policy"].tokens
        size = self.plan.sampler.replicas, decoder.kv_heads, slots, shape.head_size
        by_head = NamedSharding(decoder.mesh, sharding.CACHE)
        half = jax.ShapeDtypeStruct(size, decoder.dtype, sharding=by_head)
        return weights, [(half, half)] * shape.layers

    def _table(self, tiles: int) -> Table:
        sampler = self.plan.sampler
        blocks = rung(self.plan.caches["policy"].path // sampler.block, 4 * BLOCKS_AT_ONCE)
        column = _rows(self.replica.mesh, tiles, sampler.sizes.decode_tile * blocks)
        return Table(*[column] * len(Table._fields))


def _rows(mesh: Mesh, *sizes: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
    shape = sharding.row_count(mesh), *sizes
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, sharding.BY_ROW))
