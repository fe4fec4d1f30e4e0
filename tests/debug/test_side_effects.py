"""A replay repeats an `io_callback` only if it needs its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import optax_gradguard as gg

pytestmark = pytest.mark.usefixtures("quick_compiles")
ONE, BATCH = np.float32(1), jnp.ones(8).at[2].set(-1)


def make_loss(calls):
    """A loss with a NaN from one example, and with callbacks in every kind of place."""

    def log(x, **options):
        return io_callback(lambda _: calls.append(x) or ONE, ONE, lax.stop_gradient(x), **options)

    def body(carry, x):
        total, receipts = carry
        lax.cond(x > 0, log, lambda x: x, x)
        return (total + jnp.sqrt(x), receipts + log(x)), log(x)

    def loss_fn(params, batch):
        io_callback(calls.append, None, batch, ordered=True)
        scale, _ = jax.jit(lambda x: (2 * x, log(x)))(params["w"])
        lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, log(c[1])), (0, batch[0]))
        (total, _), _ = lax.scan(body, (0.0, 0.0), batch)
        return scale * total + jnp.round(params["dead"])

    return loss_fn


def explained(loss_fn, params, calls, folder):
    step = gg.capture(jax.jit(jax.value_and_grad(loss_fn)), folder)
    step(params, BATCH)
    jax.effects_barrier()
    calls.clear()
    return step.explain().primitive == "sqrt"


FINDERS = {
    "step": lambda f, p, *_: gg.find_step_origin(jax.grad(f), p, BATCH).primitive == "sqrt",
    "nan": lambda f, p, *_: gg.find_nan_origin(f, p, BATCH).primitive == "sqrt",
    "zero": lambda f, p, *_: "round" in gg.find_zero_origin(f, p, BATCH**2)["['dead']"].hint,
    "examples": lambda f, p, *_: list(gg.find_bad_examples(f, p, BATCH)) == [2],
    "capture": explained,
}


@pytest.mark.parametrize("finder", FINDERS)
def test_a_callback_whose_result_is_not_needed_is_not_called(finder, tmp_path):
    calls = []
    assert FINDERS[finder](make_loss(calls), {"w": 1.0, "dead": 0.2}, calls, tmp_path)
    jax.effects_barrier()
    assert not calls


def test_a_result_that_only_a_later_turn_of_a_loop_reads_is_still_fetched():
    def step(x):
        def body(carry, _):
            return (jnp.sqrt(carry[1]), io_callback(lambda: -ONE, ONE)), None

        return lax.scan(body, (x, x), length=2)[0][0]

    origin = gg.find_step_origin(step, ONE)
    assert (origin.primitive, origin.operands) == ("sqrt", (-1.0,))
