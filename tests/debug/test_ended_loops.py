"""A NaN in the test of a loop ends it early. What fails next is then only a symptom."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import optax_gradguard as gg

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

RATE, ONES, TIMES = np.float32(1), np.ones(2, np.float32), np.float32([0, 1])


def decay(y, t, rate):
    return -rate * jnp.sqrt(y)


def drag(y, t, rate):
    return -rate * jnp.linalg.norm(y) * y


def loss_fn(rate, dynamics, start):
    return odeint(dynamics, start, TIMES, rate).sum()


def test_odeint_gives_the_line_in_the_dynamics_for_the_member_that_failed():
    solve = jax.vmap(lambda start: loss_fn(RATE, decay, start))
    origin = gg.find_step_origin(solve, np.float32([[9, 9], [9, -4], [-1, 9]]))
    assert origin.source == "return -rate * jnp.sqrt(y)"
    assert (origin.member, origin.index, origin.operands) == ((1,), (1, 1), (-4,))


@pytest.mark.sweep
def test_odeint_gives_a_bad_argument():
    origin = gg.find_nan_origin(loss_fn, np.float32("nan"), drag, ONES)
    assert (origin.phase, origin.argument) == ("input", "rate")


@pytest.mark.sweep
def test_odeint_gives_the_line_whose_derivative_failed():
    origin = gg.find_nan_origin(loss_fn, RATE, drag, 0 * ONES)
    assert (origin.phase, origin.primitive, origin.operands) == ("backward", "sqrt", (0,))
    assert "linalg.norm" in origin.source


def test_the_users_own_division_is_not_put_down_to_a_loop_before_it():
    def step(x):
        count, _ = lax.while_loop(
            lambda c: c[1] > 0.1, lambda c: (c[0] + 1, c[1] / 2), (0.0, jnp.sqrt(x))
        )
        return 1 / count

    assert gg.find_step_origin(step, np.float32(-1)).source == "return 1 / count"
