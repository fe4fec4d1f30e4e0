import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from chex import assert_trees_all_close

import optax_gradguard as gg
from tests.support import ACTIONS, arrays, assert_same_bits, first_update, scan_updates

pytestmark = pytest.mark.usefixtures("quick_compiles")

NAN, INF = np.nan, np.inf
PASS = optax.identity()


def guarded(grads, inner=None, **arguments):
    updates, state = first_update(gg.guard_anomalous_norms(inner, **arguments), grads)
    return updates, gg.read_report(state)


@pytest.mark.parametrize(
    ("action", "a", "b"),
    [
        ("flag", [3, 4], [0.5]),
        ("clip", [0.6, 0.8], [0.5]),
        ("zero", [0, 0], [0.5]),
        ("skip_leaf", [0, 0], [0.5]),
        ("skip_step", [0, 0], [0]),
    ],
)
def test_an_exploding_leaf(action, a, b):
    updates, report = guarded(arrays(a=[3, 4], b=[0.5]), PASS, action=action, max_norm=1)
    assert_trees_all_close(updates, arrays(a=a, b=b))
    assert report.flagged == report.exploding == {"['a']": 5}
    assert report.skipped == (action == "skip_step")


@pytest.mark.parametrize(
    ("inner", "arguments", "a", "b"),
    [
        (None, {}, [0, 0], [2]),
        (PASS, {}, [0, 0], [0]),
        (PASS, {"action": "flag"}, [NAN, 1], [2]),
        (PASS, {"action": "zero"}, [0, 0], [2]),
        (PASS, {"action": "flag", "on_nonfinite": "clip"}, [0, 0], [0]),
        (PASS, {"on_nonfinite": "skip_leaf", "max_norm": 1}, [0, 0], [1]),
        (PASS, {"on_nonfinite": "flag", "max_norm": 1}, [NAN, 1], [1]),
        (PASS, {"action": "skip_leaf", "on_nonfinite": "skip_step", "max_norm": 9}, [0, 0], [0]),
        (PASS, {"action": "zero", "mask": "*b*"}, [0, 0], [2]),
    ],
)
def test_a_nonfinite_leaf(inner, arguments, a, b):
    updates, report = guarded(arrays(a=[NAN, 1], b=[2]), inner, **arguments)
    assert_trees_all_close(updates, arrays(a=a, b=b))
    assert list(report.nonfinite) == ["['a']"]


@pytest.mark.parametrize("action", ACTIONS)
def test_a_step_that_is_not_acted_on_keeps_every_bit(action):
    grads = [np.float32([1e-42, -0.0, 1]), np.float16([1e-7, 3]), np.complex64([1e-42j, 1])]
    grads.append(np.zeros(2, np.float32))
    # On its way to an `inner`, a clip may flush denormal numbers, as any optimizer does.
    inner, global_bound = (PASS, None) if action.startswith("skip") else (None, 10)
    updates, report = guarded(
        grads, inner, action=action, max_norm=10, max_global_norm=global_bound
    )
    assert_same_bits(updates, grads)
    assert list(report.flagged) == list(report.vanishing) == ["[3]"]


def test_clipping_keeps_complex_and_half_precision_leaves_right():
    grads = [jnp.array([3 + 4j]), jnp.array([3e4, 4e4], jnp.float16), jnp.array([3e30, 4e30])]
    updates, _ = guarded(grads, max_norm={"[1]": 0.001, "*": 1})
    assert [x.dtype for x in updates] == [x.dtype for x in grads]
    np.testing.assert_allclose(updates[0], [0.6 + 0.8j], rtol=1e-6)
    np.testing.assert_allclose(updates[1], [0.0006, 0.0008], rtol=1e-3)
    np.testing.assert_allclose(updates[2], [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize("bound", ["max_norm", "max_global_norm"])
def test_a_bound_of_zero_gives_zeros(bound):
    for values in ([0, 0], [3, 4]):
        updates, _ = guarded(arrays(a=values), min_norm=None, **{bound: 0})
        assert_same_bits(updates, arrays(a=[0, 0]))


@pytest.mark.parametrize(
    ("arguments", "a", "c"),
    [
        ({"max_norm": None}, [0, 0], [0]),
        ({"max_norm": None, "action": "flag"}, [INF, 1], [0]),
    ],
)
def test_global_clipping_ignores_nonfinite_leaves(arguments, a, c):
    updates, _ = guarded(arrays(a=[INF, 1], b=[3, 4], c=[0]), max_global_norm=1, **arguments)
    assert_trees_all_close(updates, arrays(a=a, b=[0.6, 0.8], c=c))


@pytest.mark.parametrize(
    ("action", "a", "b"), [("clip", 0.8, 0.6), ("zero", 0, 1), ("skip_leaf", 0, 1)]
)
def test_global_clipping_takes_what_the_action_leaves(action, a, b):
    grads = arrays(a=100, b=3)
    updates, report = guarded(grads, PASS, action=action, max_norm=4, max_global_norm=1)
    assert_trees_all_close(updates, arrays(a=a, b=b))
    assert "global norm clipped" in str(report)


def test_bounds_are_strict_and_the_first_pattern_wins():
    grads = arrays(at=2, over=2.5, free=99, low=0.5, unmatched=99)
    bounds = {"['free']": None, ("['at']", "['over']", "['free']"): 2}
    _, report = guarded(grads, min_norm={"['at']": 2, "['low']": 1}, max_norm=bounds)
    assert (report.exploding, report.vanishing) == ({"['over']": 2.5}, {"['low']": 0.5})
    assert report.bounds == {"['at']": 2, "['over']": 2}


def test_schedules_get_the_count_of_earlier_updates_and_exploding_wins():
    tx = gg.guard_anomalous_norms(min_norm=5, max_norm=lambda count: count, history=3)
    history = gg.read_history(scan_updates(tx, jnp.zeros(()), jnp.full(3, 1.5))[1])
    assert history.bounds.ravel().tolist() == [0, 1, 2]
    assert history.exploding.ravel().tolist() == [True, True, False]
    assert history.vanishing.ravel().tolist() == [False, False, True]


def test_traced_bounds_sweep_under_vmap():
    def clip(bound):
        tx = gg.guard_anomalous_norms(max_norm=bound, max_global_norm=2 * bound)
        return first_update(tx, jnp.array([3.0, 4.0]))[0]

    np.testing.assert_allclose(jax.vmap(clip)(jnp.array([1.0, 10.0])), [[0.6, 0.8], [3, 4]], 1e-6)


@pytest.mark.parametrize(
    "mask",
    [
        "['a']*",
        ["*['x']", "*['y']"],
        {"a": True, "b": False},
        {"a": {"x": True, "y": True}, "b": False},
        lambda tree: jax.tree.map(lambda x: x.ndim == 1, tree),
    ],
)
def test_mask_limits_the_action_but_not_the_flags(mask):
    updates, report = guarded({"a": arrays(x=[5], y=[5]), **arrays(b=5)}, max_norm=1, mask=mask)
    assert_trees_all_close(updates, {"a": arrays(x=[1], y=[1]), **arrays(b=5)})
    assert len(report.exploding) == 3


def test_an_equinox_module_of_booleans_is_a_mask():
    grads = jax.tree.map(jnp.ones_like, eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    mask = jax.tree.map(lambda x: x.ndim == 2, grads)
    updates, _ = guarded(grads, action="zero", max_norm=1, mask=mask)
    assert (updates.weight.sum(), updates.bias.sum()) == (0, 2)


@pytest.mark.parametrize(
    "action",
    [
        pytest.param(x, marks=() if x in ("clip", "skip_leaf") else pytest.mark.sweep)
        for x in ACTIONS
    ],
)
@pytest.mark.usefixtures("standard_promotion")
def test_stacked_layers_behave_like_separate_leaves(action):
    grads = np.random.default_rng(0).normal(size=(40, 3, 2, 4)).astype(np.float32)
    grads[20, 1] *= 1000
    grads[30, 2, 0, 0] = NAN

    def run(tree, **arguments):
        tx = gg.guard_anomalous_norms(optax.adam(0.1), action=action, **arguments)
        params, state, _ = scan_updates(tx, jax.tree.map(lambda x: x[0], tree), tree)
        return params, gg.read_report(state)

    stacked, report = run({"a": grads[:, 0], "w": grads}, stacked="['w']")
    separate, expected = run({"a": grads[:, 0], "w": list(grads.swapaxes(0, 1))})
    np.testing.assert_allclose(stacked["w"], np.stack(separate["w"]), atol=1e-5)
    assert report.counts == expected.counts
    assert report.first_nonfinite == {"['w'][2]": 31}
    assert report.counts["['w'][1]"]["exploding"] == 1


def test_a_stacked_row_matches_by_its_own_path_or_its_leafs():
    grads = arrays(v=[5, 5], w=[[5], [5]])
    bounds = {"['w'][1]": 2, "['w']": 3}
    updates, report = guarded(grads, stacked="*", max_norm=bounds)
    assert_trees_all_close(updates, arrays(v=[5, 5], w=[[3], [2]]))
    assert list(report.select("['v']").norms) == ["['v'][0]", "['v'][1]"]


def test_a_gradient_can_be_taken_through_the_guard():
    tx = gg.guard_anomalous_norms(optax.sgd(1.0))

    def total(grads):
        return tx.update(grads, tx.init(grads))[0].sum()

    assert jax.jit(jax.grad(total))(jnp.zeros(2)).tolist() == [-1, -1]


def test_a_finite_run_gives_jax_debug_nans_no_false_alarm():
    tx = gg.guard_anomalous_norms(PASS, min_norm=gg.adaptive(), max_global_norm=1.0)
    state = tx.init(arrays(a=[0]))
    with jax.debug_nans(True), jax.disable_jit():
        for value in [0, 1, 0, 1e4]:
            _, state = tx.update(arrays(a=[value]), state)
    assert gg.read_report(state).exploding == {"['a']": 1e4}
