"""Faults at the start of a run, before there is a bound, and faults that keep coming back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import optax_gradguard as gg
from tests.support import arrays, assert_same_bits, scan_updates

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")
ADAM, START, STEPS = optax.adam(0.01), arrays(a=[1, 1], b=1), 2000


def distance(params):
    return sum(jnp.sum((x - 3) ** 2) for x in params.values())


@functools.partial(jax.jit, static_argnums=(0, 2))
def train(tx, factors, loss=distance, noise=0.0):
    """The last loss, with each leaf's gradient multiplied by its factor for each step."""

    def step(carry, inputs):
        (params, state), (factor, offset) = carry, inputs
        value, grads = jax.value_and_grad(loss)(params)
        grads = {name: (grads[name] + offset) * factor[i] for i, name in enumerate(params)}
        extra = {"value": value, "grad": grads, "value_fn": loss} if loss is stiff else {}
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    offsets = noise * np.random.default_rng(0).standard_normal(len(factors), np.float32)
    return loss(jax.lax.scan(step, (START, tx.init(START)), (factors, offsets))[0][0])


def stiff(params):
    return jnp.sum((params["a"] - 3) ** 2 * jnp.array([1e4, 1])) + (params["b"] - 3) ** 2


def factors(*first):
    table = np.ones((STEPS, 2), np.float32)
    for step, row in enumerate(first):
        table[step] = row
    return table


SPIKES = [
    factors(1e6),
    factors(1e3),
    factors([1e6, 1]),
    factors(1e6, 1e6),
    factors(1e6, 1e3),
    factors(1e6, np.nan, 1, 1, 1, np.nan),
    factors(*[[1, 0]] * 50, [1, 1e6]),
]


@pytest.mark.parametrize(
    "tx",
    [
        gg.guard_anomalous_norms(ADAM),
        gg.guard_anomalous_norms(optax.adagrad(0.3), action="skip_step"),
        gg.stabilize(ADAM),
    ],
    ids=["adam", "adagrad", "stabilize"],
)
def test_a_spike_before_there_is_a_bound_leaves_no_mark(tx):
    assert np.max([train(tx, spike) for spike in SPIKES]) < 1e-6


def second_moments(**options):
    """Adam's, after a first gradient of a million in one layer and then five of 1."""
    tx = gg.guard_anomalous_norms(ADAM, stacked="*", **options)
    return scan_updates(tx, jnp.zeros(2), jnp.ones((6, 2)).at[0, 1].set(1e6))[1].inner_state[0].nu


def test_only_the_layer_with_the_spike_restarts():
    np.testing.assert_allclose(second_moments(), [1 - 0.999**6, 1 - 0.999**2], rtol=1e-4)


@pytest.mark.parametrize("options", [{"action": "flag"}, {"mask": "[0]"}])
def test_a_row_that_is_only_flagged_keeps_its_moments(options):
    assert second_moments(**options)[1] == pytest.approx(1e9 * 0.999**5, rel=1e-4)


def test_an_optimizer_that_divides_by_its_old_moments_does_not_jump_at_the_restart():
    tx = gg.guard_anomalous_norms(contrib.acprop(1e-3))
    params, _, _ = scan_updates(tx, jnp.zeros(()), jnp.ones(10).at[0].set(1e3))
    # Its first step is the rate times the gradient, and each later one is about the rate.
    assert params == pytest.approx(-1, abs=0.05)


def test_levels_that_take_turns_are_no_first_spike():
    grads = jnp.tile(jnp.repeat(jnp.array([1.0, 1e3]), 25), 3)
    tx = gg.guard_anomalous_norms(ADAM)
    nu = scan_updates(tx, jnp.zeros(()), grads, look=lambda state: state.inner_state[0].nu)[2]
    assert (np.diff(nu) > -0.002 * nu[:-1]).all()


@pytest.mark.parametrize(
    ("inner", "loss"),
    [
        (optax.adagrad(2.0), distance),
        (contrib.schedule_free_adamw(2.0), distance),
        (optax.lbfgs(), stiff),
    ],
    ids=["adagrad", "schedule_free", "lbfgs"],
)
def test_a_gradient_that_really_falls_at_once_ends_at_the_solution(inner, loss):
    assert train(gg.guard_anomalous_norms(inner), factors()[:100], loss) < 1e-8


@pytest.mark.parametrize("inner", [ADAM, optax.sgd(0.01)], ids=["adam", "sgd"])
def test_a_spike_at_every_20th_step_does_no_more_harm_than_under_clipping(inner):
    clipped = optax.chain(optax.clip_by_global_norm(1.0), inner)
    guarded = gg.guard_anomalous_norms(inner)
    for size in (1e4, -1e4):
        spikes = factors()
        spikes[19::20] = size
        assert train(guarded, spikes, noise=0.01) <= train(clipped, spikes, noise=0.01)


@pytest.mark.parametrize("action", ["clip", "skip_step"])
def test_a_recurring_level_trains_at_up_to_the_usual_size_of_the_whole_gradient(action):
    tx = gg.guard_anomalous_norms(optax.sgd(1.0), action=action)
    busy = np.arange(400) % 10 == 9

    @jax.jit
    def last_update(other, level):
        grads = arrays(expert=jnp.where(busy, level, 1e-7), other=jnp.full(400, other))
        _, state, _ = scan_updates(
            tx, arrays(expert=0, other=0), {k: x[:-1] for k, x in grads.items()}
        )
        return tx.update({k: x[-1] for k, x in grads.items()}, state)[0]

    assert_same_bits(last_update(10.0, 3.0), arrays(expert=-3, other=-10))
    assert last_update(1e-7, 3.0)["expert"] == pytest.approx(-0.5)
    assert 10 < -last_update(10.0, 1e4)["expert"] < 15


NEED_A_GRADIENT = {
    "prodigy": contrib.prodigy(),
    "dadapt_adamw": contrib.dadapt_adamw(),
    "acprop": contrib.acprop(0.01),
}
QUICK = {("prodigy", "zero", "guard"), ("acprop", "skip_leaf", "guard")}


@pytest.mark.parametrize(
    ("name", "action", "wrapper"),
    [
        pytest.param(
            name,
            action,
            wrapper,
            marks=() if (name, action, wrapper) in QUICK else pytest.mark.sweep,
        )
        for name in NEED_A_GRADIENT
        for action in ("clip", "zero", "skip_leaf", "skip_step")
        for wrapper in ("guard", "stabilize")
    ],
)
def test_an_optimizer_that_divides_by_its_first_gradient_survives_a_bad_one(name, action, wrapper):
    wrap = gg.stabilize if wrapper == "stabilize" else gg.guard_anomalous_norms
    tx = wrap(NEED_A_GRADIENT[name], action=action)
    for start in (factors(np.nan), factors(np.nan, np.inf), factors([np.nan, 1])):
        assert train(tx, start) < 1e-6
