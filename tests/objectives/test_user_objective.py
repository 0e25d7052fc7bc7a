"""A user's own loss, named as file.py:function."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_losses import random_batch

from geopo.errors import GeopoError
from geopo.objectives import Tokens, make_objective

CLIPPED = """
import jax.numpy as jnp

def loss(logp: NotImported, old_logp, advantages, step, width=0.2, floor=0, label="a", span=(1, 2)):
    ratio, a = jnp.exp(logp - old_logp), advantages[:, None]
    losses = -jnp.minimum(ratio * a, jnp.clip(ratio, 1 - width, 1 + width) * a)
    return losses, {"seen_step": step, "ones": jnp.ones_like(logp)}
"""


@pytest.fixture
def write(tmp_path):
    def write(source):
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path}/mine.py:loss"

    return write


def run(objective, batch):
    def loss(logp, batch):
        return objective(**batch | {"logp": logp})

    return jax.jit(jax.value_and_grad(loss, has_aux=True))(batch["logp"], batch)


@pytest.mark.parametrize(("average", "twin"), [("units", "grpo"), ("tokens", "dapo")])
def test_a_users_clipped_loss_equals_the_built_in_one(write, average, twin):
    batch = random_batch(2, 0.3)
    mine = make_objective(write(CLIPPED), width=0.1, average=average, kl=0.1)
    (loss, metrics), gradient = run(mine, batch)
    (expected, _), expected_gradient = run(make_objective(twin, clip=0.1, kl=0.1), batch)
    assert_allclose(loss, expected, atol=1e-6)
    assert_allclose(gradient, expected_gradient, atol=1e-6)
    assert metrics["seen_step"] == 3 and metrics["ones"] == 1


def test_a_loss_per_unit_may_divide_by_an_empty_units_length(write):
    name = write("def loss(logp, mask, rewards): return -rewards * logp.sum(-1) / mask.sum(-1)")
    batch = {"logp": -np.ones((1, 3, 2)), "mask": np.array([[[1, 1], [0, 0], [1, 0]]])}
    batch |= {"old_logp": batch["logp"], "rewards": np.array([[2, 5, np.nan]])}
    (loss, _), gradient = run(make_objective(name), batch)
    assert loss == 2 and gradient.ravel().tolist() == [-1, -1, 0, 0, 0, 0]


def test_the_step_is_not_read_from_padding(write):
    tokens = Tokens(np.zeros((2, 1)), np.zeros((2, 1)), np.array([[False], [True]]))
    constants = {"advantages": np.ones(2), "present": np.ones(2, bool), "step": np.array([99, 4])}
    _, fractions = make_objective(write(CLIPPED)).unit_losses(tokens, constants)
    assert fractions["seen_step"] == (4, 1)


def test_keyword_arguments_are_parameters(write):
    objective = make_objective(write(CLIPPED), floor=0.5, span=[3, 4])
    parameters = json.loads(json.dumps(objective.parameters()))
    assert parameters["width"] == 0.2 and parameters["floor"] == 0.5
    again = make_objective(objective.name, **parameters)
    assert again == objective and hash(again) == hash(objective)
    for bad in ({"widht": 1}, {"width": "wide"}, {"label": 1}, {"span": 1}, {"average": "sum"}):
        with pytest.raises(GeopoError, match=next(iter(bad))):
            make_objective(objective.name, **bad)


def test_an_edited_file_is_another_objective(write):
    first = make_objective(write("def loss(logp): return -logp"))
    second = make_objective(write("def loss(logp, ref_logp, entropy): return ref_logp - logp"))
    second.check()
    assert first != second
    assert second.needs_reference and second.needs_entropy and not first.needs_reference
    assert not first.silent({"present": np.ones(2, bool), "advantages": np.zeros(2)}, True).any()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def loss(logp): return 1 / 0", r"ZeroDivisionError.*mine.py, line 1"),
        ("def loss(logp): return logp.sum()", r"\[units, tokens\] or \[units\].*shape \(\)"),
        ("def loss(logp): pass", "NoneType"),
        ("def loss(logp): return logp, 3", "metrics as a dict"),
        ("def loss(logp): return logp, {'note': 'text'}", "the metric 'note'"),
        ("def loss(logp, advantage): return logp", "Did you mean 'advantages'"),
        ("def loss(logp, kl=0.1): return logp", "argument 'kl'"),
        ("def los(logp): return logp", "Did you mean 'los'"),
    ],
)
def test_a_faulty_function_gives_one_line(write, source, message):
    with pytest.raises(GeopoError, match=message) as caught:
        make_objective(write(source)).check()
    assert "\n" not in str(caught.value)
