import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from chex import assert_trees_all_close

import optax_gradguard as gg
from tests.support import all_finite, arrays, assert_same_bits, first_update, scan_updates

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.1, momentum=0.9),
    "adamw": lambda: optax.adamw(optax.linear_schedule(0.1, 0.01, 10)),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "lion": lambda: optax.lion(0.01),
    "muon": lambda: optax.contrib.muon(0.02),
    "lbfgs": lambda: optax.lbfgs(),
    "multi_steps": lambda: optax.MultiSteps(optax.adam(0.1), 4),
    "noisy": lambda: optax.chain(optax.add_noise(0.1, 0.5, 0), optax.adam(0.1)),
}
PARAMS = arrays(b=[1, -1, 0.5], w=np.linspace(-1, 2, 12).reshape(4, 3))
FAULTS = [1, np.nan, 1, 1, 1e9, np.inf, 1, 1, 1, 1, np.nan, 1, 1]


def loss(params):
    return jnp.sum(jnp.cosh(params["w"] + params["b"])) + jnp.sum(params["b"] ** 4)


def train(tx, faults):
    """Trains on `loss`, with the gradient of `w` multiplied by each fault in turn."""

    @jax.jit
    def step(params, state, fault):
        value, grads = jax.value_and_grad(loss)(params)
        grads["w"] *= fault
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return optax.apply_updates(params, updates), state

    run = [(PARAMS, tx.init(PARAMS))]
    for fault in faults:
        run.append(step(*run[-1], float(fault)))
    return run


def numbers(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def optimizers(*quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.sweep) for x in OPTIMIZERS]


@pytest.mark.parametrize("name", optimizers("adamw", "lbfgs", "multi_steps", "noisy"))
def test_skipped_steps_might_never_have_come(name):
    inner = OPTIMIZERS[name]()
    run = numbers(train(gg.guard_anomalous_norms(inner, action="skip_step", max_norm=1e4), FAULTS))
    params, _ = train(inner, [1] * FAULTS.count(1))[-1]
    assert_trees_all_close(run[-1][0], params, rtol=1e-4, atol=1e-5)
    for fault, (params, state), (new_params, new_state) in zip(FAULTS, run, run[1:], strict=False):
        assert bool(new_state.step_skipped) == (fault != 1)
        if fault != 1:
            assert_same_bits((new_params, new_state.inner_state), (params, state.inner_state))


@pytest.mark.parametrize("name", optimizers("adafactor", "muon"))
def test_skip_leaf_lets_no_nan_in(name):
    tx = gg.guard_anomalous_norms(OPTIMIZERS[name](), action="skip_leaf", max_norm=1e4)
    run = numbers(train(tx, FAULTS))
    for fault, (params, _), (new_params, state) in zip(FAULTS, run, run[1:], strict=False):
        assert all_finite(new_params)
        assert not any(np.isnan(x).any() for x in jax.tree.leaves(state.inner_state))
        if fault != 1:
            assert_same_bits(new_params["w"], params["w"])
    assert loss(run[-1][0]) < loss(PARAMS)


def test_skip_leaf_holds_only_that_leafs_moments():
    # `['w']` is also the ending of `['a']['w']`, and both have the shape of Adam's count.
    grads = {"a": arrays(w=[1, 1]), **arrays(w=[1, np.nan])}
    tx = gg.guard_anomalous_norms(optax.adam(0.1), action="skip_leaf")
    _, state, _ = scan_updates(tx, jax.tree.map(lambda x: x[0], grads), grads)
    adam = state.inner_state[0]
    assert adam.count == 2
    assert_trees_all_close(adam.mu, {"a": arrays(w=0.19), **arrays(w=0.1)})


Pair = collections.namedtuple("Pair", "weight mu")
Layer = collections.namedtuple("Layer", "weight")


@pytest.mark.parametrize("masked", [False, True])
def test_skip_leaf_tells_a_leaf_called_mu_from_adams_mu(masked):
    grads = Pair(jnp.array([1, np.nan]), Layer(jnp.ones(2)))
    adam = optax.masked(optax.adam(0.1), Pair(True, False)) if masked else optax.adam(0.1)
    tx = gg.guard_anomalous_norms(adam, action="skip_leaf")
    _, state, _ = scan_updates(tx, jax.tree.map(lambda x: x[0], grads), grads)
    chained = state.inner_state.inner_state if masked else state.inner_state
    moments = jax.tree.leaves(chained[0].mu)
    assert moments == pytest.approx([0.1] if masked else [0.1, 0.19])


def test_the_count_is_no_moment_of_a_bare_scalar():
    tx = gg.guard_anomalous_norms(optax.adam(0.1), action="skip_leaf")
    adam = scan_updates(tx, jnp.zeros(()), jnp.array([1, np.nan]))[1].inner_state[0]
    assert (adam.count, adam.mu) == (2, pytest.approx(0.1))


@pytest.mark.parametrize("action", ["clip", "zero", "skip_leaf", "skip_step"])
def test_the_guard_never_gives_up(action):
    grads = arrays(bad=np.full(1000, np.nan), good=np.ones(1000))
    tx = gg.guard_anomalous_norms(optax.adam(0.1), action=action)
    params, state, _ = scan_updates(tx, arrays(bad=1, good=1), grads)
    assert all_finite(params)
    gg.read_report(state).raise_if_stuck(1001)
    with pytest.raises(gg.StuckError, match=r"1000 steps in a row, because of \['bad'\]\. "):
        gg.read_report(state).raise_if_stuck(1000)


def test_state_that_is_a_constant_an_input_or_shared_is_held_too():
    def update(grads, state, params):
        total = state["one"] + grads
        return total, {"one": total, "two": total, "grads": grads, "fixed": 7.0, "p": params}

    start = arrays(one=1, two=2, grads=3, fixed=4, p=5)
    tx = gg.guard_anomalous_norms(optax.GradientTransformation(lambda _: start, update))
    _, state = first_update(tx, jnp.float32(np.nan), jnp.float32(9))
    assert_same_bits(state.inner_state, start)
    _, state = first_update(tx, jnp.float32(10), jnp.float32(9))
    assert_same_bits(state.inner_state, arrays(one=11, two=11, grads=10, fixed=7, p=9))


def test_a_skipped_step_has_no_effects():
    seen = []

    def spy(grads, params):
        jax.debug.callback(lambda x: seen.append(float(x)), grads, ordered=True)
        return grads

    tx = gg.guard_anomalous_norms(optax.stateless(spy))
    scan_updates(tx, jnp.zeros(()), jnp.array([1, np.nan, 2]))
    jax.effects_barrier()
    assert seen == [1, 2]


def test_an_inner_that_widens_its_state_can_be_skipped():
    tx = gg.guard_anomalous_norms(optax.adam(0.1))
    updates, state = first_update(tx, jnp.full(2, np.nan), jnp.ones(2, jnp.bfloat16))
    assert_same_bits((updates, state.inner_state[0].mu), (jnp.zeros(2), jnp.zeros(2)))


def test_integer_leaves_and_eager_calls_work():
    params = {"w": jnp.ones(2), "steps": jnp.arange(2)}
    tx = gg.guard_anomalous_norms(optax.identity())
    grads = jax.grad(lambda p: p["w"].sum() / 0, allow_int=True)(params)
    updates, _ = tx.update(grads, tx.init(params))
    assert updates["w"].tolist() == [0, 0]
    assert updates["steps"].dtype == jax.dtypes.float0


def test_an_inner_that_changes_its_structure_is_refused():
    inner = optax.GradientTransformation(lambda _: None, lambda g, s, p: (g, g))
    with pytest.raises(ValueError, match="structure of its state"):
        first_update(gg.guard_anomalous_norms(inner), jnp.ones(2))
