"""Every transformation and action, in every place where optax users put one."""

import functools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import ACTIONS, all_finite, assert_same_bits, scan_updates

pytestmark = pytest.mark.usefixtures("quick_compiles")

STATIC = ("ord", "history")
SGD = optax.sgd(0.5, momentum=0.5)
SUBJECTS = {
    "track": lambda wrap: wrap(gg.track_grad_norms)(max_norm=10.0, history=2),
    "bare_guard": lambda wrap: wrap(gg.guard_anomalous_norms)(max_norm=10.0),
    **{
        action: lambda wrap, action=action: wrap(gg.guard_anomalous_norms)(
            SGD, action=action, history=2, max_global_norm=1e6
        )
        for action in ACTIONS
    },
}
PARAMS = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones((2, 2))}
# A spike in `b` at the third step.
GRADS = {"a": jnp.ones((4, 2), jnp.bfloat16), "b": jnp.ones((4, 2, 2)).at[2].set(512.0)}


def at(step):
    return jax.tree.map(lambda x: x[step], GRADS)


# These take every path through the code. The plain skip's tests add `skip_step`.
QUICK = "track", "clip", "skip_leaf"


@pytest.fixture(
    params=[pytest.param(x, marks=() if x in QUICK else pytest.mark.sweep) for x in SUBJECTS]
)
def make(request):
    return functools.partial(SUBJECTS[request.param], wrap=lambda factory: factory)


@functools.cache
def _alone(subject):
    return scan_updates(subject(wrap=lambda factory: factory), PARAMS, GRADS)[:2]


def assert_as_alone(make, params, state, **reading):
    expected_params, expected_state = _alone(make.func)
    chex.assert_trees_all_equal_dtypes(params, PARAMS)
    chex.assert_trees_all_close(params, expected_params, rtol=1e-5)
    report = gg.read_report(state, **reading)
    assert report.norms == pytest.approx({"['a']": 2**0.5, "['b']": 2})
    assert report.counts == gg.read_report(expected_state).counts
    assert (report.step, report.counts["['b']"]["exploding"]) == (4, 1)


def test_donation_compiles_once_and_never_syncs(make):
    tx, traces = make(), []
    assert isinstance(tx, optax.GradientTransformationExtraArgs)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        traces.append(None)
        updates, state = tx.update(grads, state, params, unknown_extra=1.0)
        chex.assert_trees_all_equal_dtypes(updates, grads)
        return optax.apply_updates(params, updates), state

    params, state = jax.tree.map(jnp.copy, PARAMS), tx.init(PARAMS)
    for grads in map(at, range(4)):
        with warnings.catch_warnings(action="error"), jax.transfer_guard_device_to_host("disallow"):
            params, state = step(params, state, grads)
    assert len(traces) == 1
    assert "callback" not in step.lower(params, state, grads).as_text()
    assert_as_alone(make, params, state)


def test_eager(make):
    tx = make()
    params, state = PARAMS, tx.init(PARAMS)
    for grads in map(at, range(4)):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    assert_as_alone(make, params, state)


def test_vmap_keeps_members_apart(make):
    batch = jax.tree.map(lambda x: jnp.stack([x * np.nan, x]), GRADS)
    params, state, _ = jax.vmap(lambda grads: scan_updates(make(), PARAMS, grads))(batch)
    assert_as_alone(make, jax.tree.map(lambda x: x[1], params), state, index=1)
    assert len(gg.read_report(state, index=0).nonfinite) == 2


WRAPPERS = {
    "masked_in_chains": lambda make: optax.named_chain(
        ("first", optax.identity()),
        ("ours", optax.chain(optax.identity(), optax.masked(make(), {"a": True, "b": True}))),
    ),
    "inject_hyperparams": lambda make: make(
        wrap=lambda f: optax.inject_hyperparams(f, STATIC, hyperparam_dtype=jnp.float32)
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers(make, wrapper):
    assert_as_alone(make, *scan_updates(WRAPPERS[wrapper](make), PARAMS, GRADS)[:2])


def test_partition_with_an_empty_group(make):
    groups = {"used": make(), "empty": make(), "other": optax.set_to_zero()}
    tx = optax.partition(groups, {"a": "other", "b": "used"})
    params, state, _ = scan_updates(tx, PARAMS, GRADS)
    chex.assert_trees_all_close(params, {"a": PARAMS["a"], "b": _alone(make.func)[0]["b"]})
    empty, used = gg.read_reports(state).values()
    assert (empty.step, empty.norms, empty.flagged) == (4, {}, {})
    assert used.norms == {"['b']": 2}
    assert all(x.size for x in jax.tree.leaves(state))


@pytest.mark.usefixtures("standard_promotion")  # MultiSteps itself mixes types.
def test_inside_multi_steps(make):
    _, state, _ = scan_updates(optax.MultiSteps(make(), 2), PARAMS["b"], GRADS["b"])
    report = gg.read_report(state)
    assert (report.step, report.exploding) == (2, {"": 513})


def test_zeros_are_a_fresh_state(make):
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(make().init, PARAMS))
    assert gg.read_report(zeros).flagged == {}
    assert_same_bits(scan_updates(make(), PARAMS, GRADS, zeros)[:2], _alone(make.func))


def test_optax_tree_tools_see_only_the_inner_state(make):
    tx = optax.chain(make(), optax.scale_by_adam())
    state = tx.init(PARAMS)
    assert optax.tree.get(state, "count") == 0
    mapped = optax.tree_map_params(tx, lambda x: x + np.nan, state)
    assert not all_finite(mapped[1].mu)
    assert gg.read_report(mapped) == gg.read_report(state)


def test_the_state_has_one_structure_for_every_action_and_bound():
    variants = [{"action": action} for action in ACTIONS]
    variants += [{"max_norm": None}, {"max_norm": 2, "min_norm": gg.adaptive()}, {"ord": 1}]
    states = [gg.guard_anomalous_norms(SGD, **variant).init(PARAMS) for variant in variants]
    chex.assert_trees_all_equal_shapes_and_dtypes(*states)
