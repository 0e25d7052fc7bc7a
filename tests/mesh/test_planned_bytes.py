"""The plan against the arrays that the engine really makes."""

import jax
import pytest
from engine_support import sample_forest, small_setup

from geopo.models.lora import Base, new_adapters
from geopo.planning.memory import Run, make_plan
from geopo.planning.models import Models
from geopo.planning.topology import Topology
from geopo.rollout.sampler import Sampling
from geopo.training.optimizer import Optimizer


def on_a_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree) if x.ndim)


@pytest.mark.parametrize(
    "mesh", [{}, {"mesh__fsdp": 2, "mesh__tensor": 2, "mesh__decode_tensor": 4}], ids=str
)
def test_the_plan_has_the_engines_meshes_and_bytes(mesh):
    settings, objective, policy, params = small_setup(**mesh)
    plan = make_plan(Run(settings, objective, Models.read(settings), Topology.parse("h100x8")))
    assert plan.sampler.trained_on.shape == policy.decoder.mesh.shape
    assert plan.sampler.decoder.mesh.shape == policy.sampler.decoder.mesh.shape

    state = Optimizer(settings.optimizer, policy.decoder.mesh, 1).start(params)
    assert plan.held == {"weights": on_a_device(params), "optimizer": on_a_device(state.moments)}
    forest, _ = sample_forest(policy, params, ())
    with policy.sampler.session(params, forest, Sampling()) as session:
        session.sample([forest.branch(1, 2)])
        assert plan.phases["sampling"]["decode copy"] == on_a_device(session.weights)
        slots = session.pools[0][0].shape[2]
        assert plan.caches["policy"].token_bytes * slots == on_a_device(session.pools)


@pytest.mark.parametrize("decode_tensor", [1, 2])
def test_the_plan_has_the_bytes_of_a_decode_copy_with_adapters(decode_tensor):
    settings, objective, policy, params = small_setup(
        lora__rank=4, lora__targets=("q", "v", "up"), mesh__decode_tensor=decode_tensor
    )
    plan = make_plan(Run(settings, objective, Models.read(settings), Topology.parse("h100x8")))
    adapted = Base(params, settings.lora).adapted(new_adapters(policy.decoder, settings.lora, 0))
    copy = policy.sampler.decode_weights(adapted)
    assert plan.phases["sampling"]["decode copy"] == on_a_device(copy)
