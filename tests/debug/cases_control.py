"""Faults behind nested control flow and custom rules, most of them beside a harmless NaN."""

from unittest.mock import ANY

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax

from tests.debug.cases import Cases

CONTROL = case = Cases()


def ones_but(length, changes):
    return jnp.ones(length).at[jnp.array(list(changes))].set(jnp.array(list(changes.values())))


@case("forward", (700,))
def decoy_in_another_lane_of_a_rotating_carry():
    def fn(gain, xs):
        def step(carry, x):
            return jnp.roll(carry, 1).at[0].add(jnp.log(gain * x)), None  # origin

        return lax.scan(step, jnp.zeros(3), xs)[0][(2000 - 701) % 3]

    return fn, (jnp.array(1.0), ones_but(2000, {5: -1.0, 700: -2.0, 1502: -3.0}))


@case("forward", (40,))
def nan_replaced_by_another_at_a_reset():
    def fn(gain, xs, resets):
        def step(total, inputs):
            x, reset = inputs
            return jnp.where(reset, 0.0, total) + jnp.log(gain * x), None  # origin

        return lax.scan(step, 0.0, (xs, resets))[0]

    return fn, (jnp.array(1.0), ones_but(300, {3: -1.0, 40: -2.0}), jnp.arange(300) == 40)


@case("forward", (17,))
def buffer_that_starts_as_nan():
    def fn(xs):
        def step(i, buffer):
            return buffer.at[i].set(jnp.sqrt(xs[i]))  # origin

        return lax.fori_loop(0, 500, step, jnp.full(600, jnp.nan))[10:500].sum()

    return fn, (ones_but(500, {2: -1.0, 17: -2.0}),)


@case("forward", (7,))
def reversed_scan():
    def fn(xs):
        def step(total, x):
            return total + jnp.log(x), None  # origin

        return lax.scan(step, 0.0, xs, reverse=True, unroll=3)[0]

    return fn, (ones_but(10, {2: -1.0, 7: -1.0}),)


@case("backward", (2, 1))
def cond_in_checkpoint_in_nested_scans():
    def fn(gain, xs):
        @jax.jit
        def root(x):
            return jnp.sqrt(gain * x)  # origin

        @jax.checkpoint
        def inner(total, x):
            return lax.cond(x < 0.5, lambda: total + root(x), lambda: total * gain), None

        return lax.scan(lambda total, row: lax.scan(inner, total, row), 1.0, xs)[0]

    return fn, (jnp.array(0.9), jnp.ones((5, 4)).at[2, 1].set(0.0).at[0, 3].set(0.25))


@case("forward", (1, 2))
def while_in_scan_through_a_switch():
    def fn(gain, starts):
        def body(state):
            i, level = state
            branches = [jnp.abs, lambda x: x - 1.0, lambda x: jnp.log(x)]  # origin
            return i + 1, lax.switch(i % 3, branches, level)

        def step(total, start):
            return total + lax.while_loop(lambda s: s[0] < 5, body, (0, start))[1], None

        return gain * lax.scan(step, 0.0, starts)[0]

    return fn, (jnp.array(1.0), jnp.array([3.0, 0.5, 3.0]))


@case("backward", (ANY,))
def fault_that_is_the_same_at_every_step():
    """Which step is named depends on whether JAX moves the root out of the loop."""

    def fn(scale, xs):
        def step(total, x):
            size = jnp.sqrt(scale)  # origin
            return total + size * x, None

        return lax.scan(step, 0.0, xs)[0]

    return fn, (jnp.array(0.0), jnp.ones(4))


@case("backward", (11,))
def gradient_explodes_through_time():
    """Each step back multiplies the gradient by 2**10, and 2**130 does not fit."""

    def fn(state):
        def step(state, _):
            return state * 1024.0, None  # origin

        return lax.scan(step, state, length=24)[0].sum()

    return fn, (jnp.zeros(2),)


@case("backward")
def helper_used_twice():
    @jax.jit
    def length(x):
        return jnp.linalg.norm(x)  # origin

    def fn(x):
        first = jnp.linalg.norm(x[0]) + length(x[0])
        return first + length(x[1])

    return fn, (jnp.array([[1.0, 2.0], [0.0, 0.0]]),)


@case("backward")
def library_function_used_twice():
    def fn(x):
        first = jnp.linalg.norm(x[0])
        second = jnp.linalg.norm(x[1])  # origin
        return first + second + jnp.linalg.norm(x[2])

    return fn, (jnp.array([[1.0, 2.0], [0.0, 0.0], [1.0, 1.0]]),)


@case("backward")
def masked_division_of_zero_by_zero():
    def fn(total, count):
        mean = total / count  # origin
        return jnp.where(count > 0, mean, 0.0).sum()

    return fn, (jnp.array([0.0, 2.0]), jnp.array([0.0, 1.0]))


@case("forward")
def overflow_that_only_the_gradient_sees():
    def fn(x):
        growth = jnp.exp(-x)  # origin
        return jnp.sum(1 / (1 + growth))

    return fn, (jnp.array([1.0, -200.0]),)


@case("backward", (1,))
def custom_jvp_with_an_unguarded_rule():
    @jax.custom_jvp
    def length(x):
        return jnp.sqrt(jnp.sum(x * x))

    @length.defjvp
    def rule(primals, tangents):
        (x,), (t,) = primals, tangents
        direction = x / length(x)  # origin
        return length(x), direction @ t

    return lambda xs: lax.map(length, xs).sum(), (jnp.ones((3, 2)).at[1].set(0.0),)


@case("forward")
def inside_the_function_of_a_custom_vjp():
    @jax.custom_vjp
    def root(x):
        return jnp.sqrt(x)  # origin

    root.defvjp(lambda x: (root(x), root(x)), lambda y, ct: (ct / (2 * y),))

    def fn(x):
        return jnp.where(x > 0, root(x), 0.0).sum()

    return fn, (jnp.array([4.0, -1.0]),)


@case("backward")
def custom_vjp_that_closes_over_an_argument():
    def fn(x, counts):
        @jax.custom_vjp
        def rescale_gradient(x):
            return x

        rescale_gradient.defvjp(lambda x: (x, None), lambda _, ct: (ct / counts,))  # origin
        return rescale_gradient(x).sum()  # origin

    return fn, (jnp.ones(2), jnp.array([1.0, 0.0]))


@case(None)
def clean_custom_vjp_that_mends_its_gradient():
    @jax.custom_vjp
    def mend(x):
        return x

    mend.defvjp(lambda x: (x, None), lambda _, ct: (jnp.nan_to_num(ct),))
    return lambda x: jnp.linalg.norm(mend(x)), (jnp.zeros(2),)


@case("forward", (3,))
def differentiable_while_loop():
    def fn(level):
        def body(state):
            i, level, total = state
            return i + 1, level - 1.0, total + jnp.log(level)  # origin

        start = (0, level, 0.0)
        return eqxi.while_loop(lambda s: s[0] < 6, body, start, max_steps=8, kind="checkpointed")[2]

    return fn, (jnp.array(2.5),)


@case("forward")
def gradient_inside_the_loss():
    def fn(stiffness, positions):
        def energy(positions):
            return stiffness * jnp.linalg.norm(positions[0] - positions[1])  # origin

        return jnp.sum(jax.grad(energy)(positions) ** 2)

    return fn, (jnp.array(1.0), jnp.ones((2, 3)))


@case("forward")
def decoy_in_another_matrix_of_a_batch():
    def fn(matrices, scales):
        scaled = matrices * jnp.sqrt(scales)[:, None, None]
        factors = jnp.linalg.cholesky(scaled)  # origin
        return factors[1:, 1, 0].sum()

    matrices = jnp.stack([jnp.eye(2), jnp.eye(2), -jnp.eye(2)])
    return fn, (matrices, jnp.array([-1.0, 1.0, 1.0]))


@case("forward")
def decoy_in_another_row_of_a_product():
    def fn(w, x):
        decoy = jnp.log(x[0])
        fault = jnp.arccosh(x[1])  # origin
        rows = jnp.pad(jnp.stack([decoy, x[2], fault]), ((1, 0), (0, 0)))[::-1]
        return (rows @ w).T.reshape(-1)[jnp.array([0, 1, 4])].sum()

    return fn, (jnp.ones((2, 2)), jnp.array([[-1.0, 1.0], [2.0, 0.0], [1.0, 1.0]]))


@case("forward")
def complex_log_of_zero():
    def fn(x):
        spectrum = jnp.fft.fft(x.astype(jnp.complex64))
        cepstrum = jnp.fft.ifft(jnp.log(spectrum))  # origin
        return jnp.abs(cepstrum).sum()

    return fn, (jnp.ones(4),)


@case("backward", (3,))
def blocked_gradient_at_other_steps_of_the_same_line():
    def fn(gain, xs, trains):
        def step(total, inputs):
            x, train = inputs
            x = jnp.where(train, gain * x, lax.stop_gradient(gain * x))
            return total + jnp.sqrt(x), None  # origin

        return lax.scan(step, 0.0, (xs, trains))[0]

    return fn, (jnp.array(1.0), jnp.array([1.0, 0.0, 1.0, 0.0, 1.0, 0.0]), jnp.arange(6) % 4 != 1)


@case("forward")
def mask_that_is_held_by_the_model():
    def fn(model, x):
        scores = model["gain"] * x + model["mask"]
        return jax.nn.softmax(scores)[:, 0].sum()  # origin

    mask = jnp.array([[0.0, -jnp.inf], [-jnp.inf, -jnp.inf]])
    return fn, ({"gain": jnp.ones(2), "mask": mask}, jnp.ones((2, 2)))


@case("forward")
def label_on_a_masked_class():
    def fn(logits, allowed):
        logits = jnp.where(allowed, logits, -jnp.inf)  # origin
        return -jax.nn.log_softmax(logits)[2]

    return fn, (jnp.zeros(3), jnp.array([True, True, False]))
