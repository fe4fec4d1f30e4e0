"""The limits on single leaves, the record, and what `inner` may not do to the params."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import all_finite, arrays, assert_same_bits, first_update, scan_updates

pytestmark = pytest.mark.usefixtures("standard_promotion")


def fit(tx, loss_fn, params, steps):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(params), state, params)
        return (optax.apply_updates(params, updates), state), state.latest

    (params, state), records = jax.lax.scan(step, (params, tx.init(params)), length=steps)
    return params, state, records


def test_a_leaf_over_the_limit_is_scaled_and_the_others_are_left_alone():
    params = arrays(far=[3, 4], near=[3, 4], small=[0.02] * 4, zero=[0] * 16)
    grads = arrays(far=[0, 10], near=[0.03, 0], small=[1, -1, 1, -1], zero=[1] * 16)
    updates, state = first_update(gg.stabilize(optax.sgd(1.0), max_ratio=0.01), grads, params)
    assert_same_bits(updates["near"], -grads["near"])
    np.testing.assert_allclose(updates["far"], [0, -0.05], rtol=1e-5)
    np.testing.assert_allclose(updates["small"], -0.0002 * grads["small"], rtol=1e-5)
    # 16 zeros count as a fresh matrix of 4 by 4, whose weights are 0.5.
    np.testing.assert_allclose(updates["zero"], [-0.005] * 16, rtol=1e-5)
    report = gg.read_report(state)
    assert list(report.limited) == ["['far']", "['small']", "['zero']"]
    assert report.limited["['far']"] == pytest.approx(2)
    assert [*report.weight_norms.values()] == pytest.approx([5, 5, 0.04, 0])
    assert [*report.update_ratios.values()] == pytest.approx([0.01, 0.006, 0.01, 0.01])


def test_the_limit_is_a_number_a_schedule_or_none_for_each_pattern_and_layer():
    params = {name: jnp.ones(4) for name in "abcd"} | {"layers": jnp.array([[1.0], [5.0]])}
    bounds = {"['a']": 0.1, "['b']": lambda count: 0.2 * (count + 1), "['c']": None}
    tx = gg.stabilize(optax.sgd(1.0), max_ratio=bounds | {"*layers*": 0.5}, stacked="*layers*")
    moved, _, _ = scan_updates(
        tx, params, jax.tree.map(lambda x: 1 + 0 * jnp.stack([x, x]), params)
    )
    expected = [0.9 * 0.9, 0.8 * 0.6, -1, -1]
    assert [float(moved[name][0]) for name in "abcd"] == pytest.approx(expected, rel=1e-5)
    assert moved["layers"][:, 0].tolist() == pytest.approx([0.25, 3])


def test_a_healthy_run_is_the_inner_optimizers_own_and_raises_no_nan_alarm():
    rng = np.random.default_rng(0)
    params = arrays(w=rng.normal(size=(3, 3)), b=[0, 0, 0])
    grads = arrays(w=rng.normal(size=(20, 3, 3)), b=rng.normal(size=(20, 3)))
    tx, adamw = gg.stabilize(optax.adamw(1e-3), rollback=True), optax.adamw(1e-3)
    step = jax.jit(lambda grads, state, params: tx.update(grads, state, params, value=-1.0))
    ours, state = params, tx.init(params)
    with jax.debug_nans():
        for i in range(20):
            updates, state = step(jax.tree.map(lambda x, i=i: x[i], grads), state, ours)
            ours = optax.apply_updates(ours, updates)
    for name, expected in scan_updates(adamw, params, grads)[0].items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-5, atol=1e-8)
    assert not state.totals.limited.any()


def test_weights_that_have_far_to_go_get_there():
    targets = arrays(zero=[500, -300, 20], random=[50, 80, -200], large=[0, -1, 0])

    def loss_fn(params):
        return sum(jnp.sum((params[name] - targets[name]) ** 2) for name in targets)

    tx = gg.stabilize(optax.adam(optax.cosine_decay_schedule(10.0, 600)))
    params, _, _ = fit(
        tx, loss_fn, arrays(zero=[0, 0, 0], random=[-0.3, 0.1, 0.2], large=[300, 200, 100]), 600
    )
    assert loss_fn(params) < 1e-5 * loss_fn(optax.tree.zeros_like(params))


def test_a_number_is_a_hard_limit_even_on_a_leaf_that_has_far_to_go():
    tx = gg.stabilize(optax.sgd(1.0), max_ratio=0.01)
    params, _, _ = fit(tx, lambda w: jnp.sum((w - 1e4) ** 2), jnp.ones(2), 100)
    np.testing.assert_allclose(params, 1.01**100, rtol=1e-4)


def test_the_record_shows_updates_that_go_uphill_or_are_rounded_away():
    params = {"down": jnp.ones(2), "lost": jnp.ones(4, jnp.bfloat16), "up": jnp.ones(2)}
    grads = {"down": jnp.ones(2), "lost": jnp.array([1, 1, 50, 0], jnp.bfloat16), "up": jnp.ones(2)}
    inner = optax.chain(
        optax.sgd(2e-4), optax.masked(optax.scale(-1), {"down": 0, "lost": 0, "up": 1})
    )
    updates, state = first_update(gg.stabilize(inner), grads, params)
    assert state.latest.uphill.tolist() == pytest.approx([-1, -1, 1], abs=1e-3)
    assert optax.apply_updates(params, updates)["lost"].tolist()[:2] == [1, 1]
    assert state.latest.unmoved.tolist() == pytest.approx([0, 2 / 3, 0])


@pytest.mark.parametrize("stacked", [None, "*"], ids=["whole", "stacked"])
def test_one_element_of_a_large_leaf_is_not_missed(stacked):
    def update(grads, state, params, *, extra, moment):
        return {"w": extra - jnp.sqrt(grads["w"])}, {"w": state["w"] + moment}

    inner = optax.GradientTransformationExtraArgs(optax.tree.zeros_like, update)
    tx, shape = (
        gg.stabilize(inner, max_ratio=0.01, stacked=stacked, on_nonfinite="flag"),
        (2, 128, 256),
    )
    params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)}
    zeros, step = jnp.zeros(shape), jax.jit(tx.update)
    size = np.linalg.norm(params["w"][-1] if stacked else params["w"])

    def run(extra=0.0, moment=0.0):
        faults = {"extra": extra, "moment": moment}
        faults = {name: zeros.at[-1, -1, -1].set(x) for name, x in faults.items()}
        updates, state = step({"w": zeros + 1e-6}, tx.init(params), params, **faults)
        return updates["w"], state

    updates, state = run()
    np.testing.assert_allclose(updates, -1e-3, rtol=1e-5)
    assert state.latest.weight_norms[-1] == pytest.approx(size, rel=1e-4)
    assert state.latest.update_ratios[-1] == pytest.approx(1e-3, rel=0.02)
    assert state.latest.uphill[-1] == pytest.approx(-1, abs=1e-3)
    assert not (state.latest.limited | state.latest.nonfinite).any()

    only_last = [False, True] if stacked else [True]
    for extra in (1e3, 1e30):
        updates, state = run(extra)
        assert np.linalg.norm(updates[-1]) == pytest.approx(0.01 * size, rel=1e-3)
        assert state.latest.limited[-1]
    for fault in ({"extra": np.nan}, {"extra": -np.inf}, {"moment": np.inf}):
        updates, state = run(**fault)
        assert all_finite(updates)
        assert updates[0, 0, 0] == pytest.approx(-1e-3)
        assert state.latest.nonfinite.tolist() == only_last
        assert state.memory.rows.restart.tolist() == [x and "moment" in fault for x in only_last]


def test_sam_at_a_gradient_of_zero_leaves_the_params_finite():
    adversary = optax.chain(optax.contrib.normalize(), optax.sgd(0.01))
    tx = gg.stabilize(optax.contrib.sam(optax.adam(0.01), adversary))
    params, state, _ = fit(tx, lambda w: jnp.maximum(0, 1 - w).sum(), jnp.array([0.9, 0.95]), 80)
    assert (params >= 1).all()
    assert (params < 2).all()
    assert state.totals.nonfinite[0] > 0


def test_an_unused_row_in_float16_stays_put_while_the_others_train():
    def like_old_adam(grads, state, params=None):
        # Its epsilon is zero in float16.
        return jax.tree.map(lambda g: -0.01 * g / (jnp.abs(g) + 1e-8), grads), state

    tx = gg.stabilize(optax.GradientTransformation(lambda _: (), like_old_adam))
    table = {"table": jnp.ones((2, 2), jnp.float16)}
    params, state, _ = fit(tx, lambda p: p["table"][0].sum(), table, 5)
    np.testing.assert_allclose(params["table"], [[0.95] * 2, [1] * 2], atol=2e-3)
    assert gg.read_report(state).nonfinite_updates == {"['table']": 5}


@pytest.mark.parametrize(
    "inner",
    [optax.adam(0.01), optax.adafactor(0.01, min_dim_size_to_factor=2)],
    ids=["adam", "factored"],
)
def test_an_infinite_moment_is_reported_and_does_not_freeze_its_leaf(inner):
    grads = {"a": jnp.ones((6, 2, 2)), "b": jnp.ones((6, 2, 2)).at[1, 0, 0].set(1e25)}
    tx = gg.stabilize(inner, action="flag")
    params, state, seen = scan_updates(
        tx, jax.tree.map(lambda x: x[0], grads), grads, look=lambda state: state.latest
    )
    assert np.argwhere(seen.nonfinite).tolist() == [[1, 1]]
    assert state.totals.first_nonfinite.tolist() == [0, 2]
    assert all_finite((params, state.guard_state.inner_state))
    assert params["b"][0, 0] < 0.97
    assert {int(x) for _, x in optax.tree.get_all_with_path(state, "count")} == {6}


def test_fresh_moments_late_in_a_run_touch_one_leaf_and_make_no_step_jump():
    grads = arrays(
        **dict(zip("ab", np.random.default_rng(0).normal(size=(2, 2300, 50)), strict=True))
    )
    tx, params = gg.stabilize(optax.adam(1e-3)), arrays(a=[0] * 50, b=[0] * 50)
    params, state, _ = scan_updates(tx, params, jax.tree.map(lambda x: x[:2000], grads))
    nu = optax.tree.get(state, "nu")
    spoiled = optax.tree.set(state, nu=nu | {"b": nu["b"].at[0].set(jnp.inf)})

    def steps_from(state):
        rest = jax.tree.map(lambda x: x[2000:], grads)
        _, state, seen = scan_updates(tx, params, rest, state, lambda state: state.latest)
        assert all_finite(state.guard_state.inner_state)
        return np.asarray(seen.update_ratios * seen.weight_norms)

    clean, mended = steps_from(state), steps_from(spoiled)
    np.testing.assert_allclose(mended[:, 0], clean[:, 0], rtol=1e-5)
    assert mended[:, 1].max() < 1.1 * clean[:, 1].max()
    assert mended[:, 1].mean() > 0.8 * clean[:, 1].mean()


def test_a_learned_scalar_that_turns_nan_is_mended():
    def update(grads, rate, params=None):
        rate = rate * jnp.sqrt(grads["w"][0])
        return {"w": -rate * grads["w"]}, rate

    tx = gg.stabilize(optax.GradientTransformation(lambda _: jnp.float32(1e-3), update))
    params, state, _ = scan_updates(tx, arrays(w=[1]), arrays(w=[[1], [-1], [1], [1]]))
    assert params["w"][0] == pytest.approx(0.997)
    assert state.totals.nonfinite.tolist() == [1]


def test_a_dry_run_records_everything_and_changes_nothing():
    params, grads = arrays(a=[1], b=[1]), arrays(a=[[1], [1e6], [1]], b=[[1], [1], [np.nan]])
    sgd = optax.sgd(1.0, momentum=0.5)
    tx = gg.stabilize(
        sgd, max_ratio=0.01, dry_run=True, rollback=True, max_global_norm=0.1, history=3
    )
    ours, state, _ = scan_updates(tx, params, grads)
    for name, expected in scan_updates(sgd, params, grads)[0].items():
        np.testing.assert_array_equal(ours[name], expected)
    history = gg.read_history(state)
    assert np.argwhere(history.exploding).tolist() == [[1, 0]]
    assert history.signals["update/limited"][0].all()
    assert np.argwhere(history.signals["update/nonfinite"]).tolist() == [[2, 1]]
    assert not history.skipped.any()


@pytest.mark.sweep
def test_leaves_of_every_kind(x64):
    params = {
        "complex": jnp.array([3 + 4j], jnp.complex64),
        "empty": jnp.zeros((0, 2), jnp.float32),
        "frozen": None,
        "integer": jnp.arange(2),
        "scalar": jnp.float64(2),
    }
    tx = gg.stabilize(optax.scale(1), max_ratio=0.01, rollback=True)
    updates, state = first_update(tx, params)
    assert updates["complex"][0] == pytest.approx(0.03 + 0.04j)
    assert updates["scalar"] == pytest.approx(0.02)
    assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, params)
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, tx.init(params))
