"""The ways by which a NaN, an Inf or a hang could get past a skip."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from chex import assert_trees_all_close

import optax_gradguard as gg
from optax_gradguard._core.state import loss_was_nonfinite
from tests.support import (
    all_finite,
    arrays,
    assert_same_bits,
    finish,
    first_update,
    scan_updates,
    start_python,
)

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")
NAN, INF = np.nan, np.inf
PARAMS = arrays(a=[1, -2], b=3)

SVD_ON_AN_INF = """
import jax, jax.numpy as jnp, optax, optax_gradguard as gg

good = jnp.ones((16, 16))
bad = good.at[0, 0].set(jnp.inf)
svd = optax.stateless(lambda g, _: jnp.linalg.svd(g)[0] * g.sum())
inner = optax.contrib.galore(0.1, rank=4) if hasattr(optax.contrib, "galore") else svd
for arguments in [{"action": "skip_step"}, {"max_norm": None}]:
    tx = gg.guard_anomalous_norms(inner, **arguments)
    step = lambda g: tx.update(g, tx.init(good), good)
    assert jax.jit(step)(bad)[1].step_skipped
assert jax.vmap(step)(jnp.stack([bad, good]))[1].step_skipped.tolist() == [True, False]

tx = gg.guard_anomalous_norms(optax.contrib.sam(inner, optax.sgd(0.1), opaque_mode=True))
updates, state = tx.update(good, tx.init(good), good, grad_fn=lambda *_: bad)
assert state.step_skipped and not updates.any()
"""


def test_an_inf_does_not_reach_an_svd():
    # In a process of its own, since nothing can interrupt LAPACK.
    finish(start_python("-c", SVD_ON_AN_INF), timeout=300)


@pytest.mark.parametrize(
    ("action", "batched"), [("clip", False), ("clip", True), ("zero", True), ("skip_step", True)]
)
def test_a_callback_gets_nothing_bad(action, batched):
    seen = []

    def note(x):
        seen.append(x)
        return x

    def update(grads, state, params, *, value):
        both = grads + value
        return jax.pure_callback(note, both, both, vmap_method="sequential"), state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    tx = gg.guard_anomalous_norms(inner, action=action)

    def step(grads, value):
        return tx.update(grads, tx.init(grads), value=value)[0]

    steps = jnp.array([NAN, 1, INF, 1]), jnp.array([1, NAN, 1, 1])
    updates = jax.vmap(step)(*steps) if batched else jax.lax.map(lambda x: step(*x), steps)
    assert updates[1::2].tolist() == [0, 2]
    assert seen and all_finite(seen)


def test_a_loop_that_is_hidden_in_another_primitive_is_not_run_on_a_skipped_step():
    def root(grads, params):
        def solve(f, x):
            return jax.lax.while_loop(lambda x: f(x) < 0, lambda x: x + 1, x)

        return jax.lax.custom_root(lambda x: x - grads, 0.0, solve, lambda g, y: y / g(1.0))

    tx = gg.guard_anomalous_norms(optax.stateless(root))
    jaxpr = jax.make_jaxpr(tx.update)(1.0, tx.init(1.0))
    assert "cond" in {eqn.primitive.name for eqn in jaxpr.eqns}
    assert scan_updates(tx, jnp.zeros(()), jnp.array([INF, 3]))[0] == 3


@pytest.mark.parametrize(
    ("optimizer", "skipped", "derivative"),
    [(optax.sgd, 1, jax.grad), (optax.adam, 0, jax.grad), (optax.adam, 1, jax.jacfwd)],
)
def test_a_skipped_step_adds_nothing_to_a_meta_gradient(optimizer, skipped, derivative):
    def final_loss(start_and_rate, wrap, faults):
        params, rate = start_and_rate
        tx = wrap(optimizer(rate))

        def step(carry, fault):
            params, state = carry
            updates, state = tx.update(jnp.sinh(params) + fault, state, params)
            return (params + updates, state), None

        return jnp.sum(jax.lax.scan(step, (params, tx.init(params)), faults)[0][0] ** 2)

    at = jnp.array([1.0, -2.0]), 0.1
    differentiated = jax.jit(derivative(final_loss), static_argnums=1)
    found = differentiated(at, gg.guard_anomalous_norms, jnp.zeros(3).at[skipped].set(NAN))
    expected = differentiated(at, lambda inner: inner, jnp.zeros(2))
    assert all_finite(expected)
    assert_trees_all_close(found, expected, rtol=1e-4)


def test_a_gradient_of_zero_gives_no_nan_in_a_derivative_that_does_not_pass_through_it():
    def moved(rate):
        tx = gg.guard_anomalous_norms(optax.adam(rate))
        return scan_updates(tx, jnp.zeros(2), jnp.array([[0.0, 1.0], [0.0, 1.0]]))[0]

    np.testing.assert_allclose(jax.jacfwd(moved)(0.1), [0, -2], rtol=1e-4)


def with_losses(tx, losses):
    def step(carry, value):
        params, state = carry
        updates, state = tx.update(PARAMS, state, params, value=value)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), jnp.array(losses, jnp.float32))[0]


@pytest.mark.parametrize(
    ("action", "optimizer"),
    [
        ("clip", optax.polyak_sgd),
        ("zero", optax.contrib.momo),
        ("skip_leaf", optax.contrib.momo),
        ("skip_step", optax.adam),
    ],
)
def test_a_nonfinite_loss_is_a_nonfinite_step(action, optimizer):
    tx = gg.guard_anomalous_norms(optimizer(0.1), action=action, history=5)
    params, state = with_losses(tx, [1, NAN, 2, -INF, INF])
    expected = with_losses(optimizer(0.1), [1, 2])
    assert_trees_all_close((params, state.inner_state), expected, rtol=1e-5)
    bad = [False, True, False, True, True]
    assert loss_was_nonfinite(np.asarray(state.ring.global_norm)).tolist() == bad
    assert state.ring.skipped.tolist() == bad
    assert loss_was_nonfinite(state.global_norm) and not state.ring.verdicts.any()
    assert gg.read_report(state).total_skips == 3


def test_only_flag_lets_a_nonfinite_loss_through_and_it_is_still_recorded():
    params, state = with_losses(gg.guard_anomalous_norms(optax.polyak_sgd(), action="flag"), [NAN])
    assert np.isnan(params["b"])
    assert loss_was_nonfinite(state.global_norm) and not state.step_skipped


def test_with_no_inner_a_nonfinite_loss_zeroes_the_gradient():
    params, state = with_losses(gg.guard_anomalous_norms(), [NAN, NAN])
    assert_same_bits(params, PARAMS)
    with pytest.raises(gg.StuckError):
        gg.read_report(state).raise_if_stuck(2)


@pytest.mark.parametrize(
    ("value", "skipped"),
    [(None, False), (1, False), (2.0, False), (NAN, True), (np.float16([1, INF]), True)],
)
def test_a_loss_may_be_of_any_type(value, skipped):
    tx = gg.guard_anomalous_norms(optax.sgd(0.1))
    assert tx.update(PARAMS, tx.init(PARAMS), value=value)[1].step_skipped == skipped


def test_a_nan_gradient_is_not_taken_for_a_nan_loss():
    tx = gg.guard_anomalous_norms(optax.sgd(0.1))
    for bad in (NAN, INF, -INF):
        _, state = tx.update(jnp.float32(bad), tx.init(1.0), value=jnp.float32(1))
        assert not loss_was_nonfinite(state.global_norm)


@pytest.mark.parametrize("action", ["flag", "clip", "zero"])
def test_a_bad_gradient_from_grad_fn_skips_the_step(action):
    sam = optax.contrib.sam(optax.adam(0.1), optax.sgd(0.1), opaque_mode=True)
    tx = gg.guard_anomalous_norms(sam, action=action)

    @jax.jit
    def step(fault):
        def grad_fn(params, _):
            return params | {"b": params["b"] * fault}

        return tx.update(PARAMS, tx.init(PARAMS), PARAMS, grad_fn=grad_fn)

    updates, state = step(1.0)
    assert_trees_all_close(updates, arrays(a=[-0.1, 0.1], b=-0.1), rtol=1e-4)
    assert not state.step_skipped
    for fault in (NAN, INF, 1e30):
        updates, state = step(fault)
        assert state.step_skipped == (action != "flag") == all_finite((updates, state.inner_state))
        if action != "flag":
            assert_same_bits(updates, arrays(a=[0, 0], b=0))
            assert_trees_all_close(state.inner_state, sam.init(PARAMS))


def test_a_nan_in_another_argument_skips_the_step_only_if_it_does_harm():
    def update(grads, state, params, *, weights, **_):
        return grads * weights[0], state

    tx = gg.guard_anomalous_norms(optax.GradientTransformationExtraArgs(lambda _: (), update))
    for step in (tx.update, jax.jit(tx.update)):
        for weights, expected in [([2, NAN], (2, False)), ([NAN, 2], (0, True))]:
            updates, state = step(1.0, tx.init(1.0), weights=jnp.array(weights))
            assert (updates, state.step_skipped) == expected


@pytest.mark.parametrize(
    ("dtype", "before", "spike", "arguments"),
    [
        (jnp.float32, [], 1e21, {}),
        (jnp.float32, [0] * 10, 1e21, {}),
        (jnp.float32, [1], 1e21, {"max_norm": None}),
        (jnp.bfloat16, [], 1e30, {"action": "skip_step"}),
        (jnp.complex64, [], 1e21j, {"max_norm": 1e25}),
        (jnp.float16, [100], 300, {}),
    ],
)
def test_a_square_that_overflows_does_not_freeze_its_leaf(dtype, before, spike, arguments):
    after = before[-1] if any(before) else 1
    tx = gg.guard_anomalous_norms(optax.adam(0.1, b2=0.9, eps=1e-4), **arguments)
    _, state, _ = scan_updates(tx, jnp.zeros((), dtype), jnp.array([*before, spike, after], dtype))
    assert gg.read_report(state).counts[""]["exploding"] == 1
    assert all_finite(state.inner_state)
    assert abs(jax.jit(tx.update)(jnp.array(after, dtype), state)[0]) > 0.03


def test_float16_is_judged_by_its_elements_and_not_by_its_norm():
    grads = {"wide": jnp.full(4, 1e4), "w": jnp.float16([[250] * 4, [0, 0, 100, 400]])}
    for make in (gg.track_grad_norms, gg.guard_anomalous_norms):
        tx = make(stacked="['w']", max_norm=gg.adaptive())
        updates, state = first_update(tx, grads)
        assert list(gg.read_report(state).flagged) == ["['w'][1]"]
    np.testing.assert_allclose(updates["w"], [[250] * 4, [0, 0, 32, 128]], rtol=1e-2)


@pytest.mark.usefixtures("x64")
def test_float64_has_room_for_larger_squares():
    grads = {"fits": jnp.float64(1e100), "overflows": jnp.float64(1e160), "w": jnp.float32(1e21)}
    report = gg.read_report(first_update(gg.guard_anomalous_norms(), grads)[1])
    assert list(report.exploding) == ["['overflows']", "['w']"]
