import jax
import pytest
import torch
from engine_support import save_random_model
from torch.utils.flop_counter import FlopCounterMode

import geopo
from geopo.forest import Forest
from geopo.models.pretrained import Pretrained
from geopo.training.profiling import forward_flops


def test_flops_are_torch_s_count_less_the_masked_half_of_attention(tmp_path):
    model, length = save_random_model(tmp_path, "llama"), 40
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, length, dtype=torch.long))
    shape, forest = Pretrained.open(str(tmp_path)).architecture, Forest()
    forest.add(forest.add(None, [0] * 11), [0] * (length - 10))
    masked = 2 * shape.layers * shape.heads * shape.head_size * length * (length - 1)
    wanted = counter.get_total_flops() - masked
    assert forward_flops(shape, forest.nodes, length) == pytest.approx(wanted, rel=1e-3)


def test_a_chosen_step_is_traced(tmp_path):
    overrides = {"steps": 2, "log.profile": 2, "eval.every": 0, "checkpoint.every": 0}
    row = geopo.train(geopo.load_config("tiny", overrides), tmp_path)[-1]
    assert row["time/tokens_per_second"] == pytest.approx(row["tokens/sampled"] / row["step_time"])
    assert row["time/mfu"] > 0
    (file,) = tmp_path.glob("profile/plugins/profile/*/*.xplane.pb")
    assert file.parent.name == "000002"
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    assert any("fusion" in e.name for plane in planes for line in plane.lines for e in line.events)
