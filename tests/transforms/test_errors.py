import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import arrays

PARAMS = arrays(bias=1, kernel=[1, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"action": "skip"}, "`action` must be one of .*'skip_step'"),
        ({"on_nonfinite": "raise"}, "`on_nonfinite` must be one of"),
        ({"action": "skip_step"}, r"needs `inner`.*guard_anomalous_norms\(optax.adam"),
        ({"on_nonfinite": "skip_leaf"}, "on_nonfinite='skip_leaf' needs `inner`"),
        ({"inner": optax.adam}, "`inner` must have `init` and `update`"),
        ({"max_norm": -1}, "`max_norm` must be 0 or more"),
        ({"min_norm": np.nan}, "`min_norm` must be 0 or more, and not NaN"),
        ({"max_norm": {"*": np.float32(-1)}}, r"max_norm\['\*'\]"),
        ({"max_norm": {3: 1.0}}, "each key of max_norm"),
        ({"max_norm": "1"}, "`max_norm` must be None, a number"),
        ({"max_norm": True}, "`max_norm` must be None, a number"),
        ({"max_norm": np.ones(2)}, "`max_norm` must be None, a number"),
        ({"max_norm": gg.adaptive}, r"Call it: `gg.adaptive\(\)`"),
        ({"min_norm": 2, "max_norm": 1}, r"`min_norm` \(2\) is above `max_norm` \(1\)"),
        ({"max_global_norm": -1.0}, "`max_global_norm` must be 0 or more"),
        ({"max_global_norm": gg.adaptive()}, "`max_global_norm` must be None, a number or a"),
        ({"max_global_norm": 1, "ord": 1}, "needs ord=2"),
        *(({"ord": ord}, "`ord` must be") for ord in (0.5, -np.inf, np.nan, "nuc", None, True)),
        ({"history": -1}, "`history` must be 0 or more"),
        ({"history": 1.5}, "`history` must be a whole number"),
        ({"stacked": True}, "`stacked` takes a glob"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gg.guard_anomalous_norms(**arguments)


@pytest.mark.parametrize("arguments", [{"factor": 0.5}, {"factor": np.nan}, {"patience": 0}])
def test_bad_adaptive_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        gg.adaptive(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_norm": {"*kernal*": 1}}, r"`max_norm` matches no leaf.*are \['kernel'\]"),
        ({"min_norm": {"bias": 1}}, r"`min_norm` matches no leaf.*are \['bias'\]"),
        ({"mask": ["*bias*", "*typo*"]}, r"'\*typo\*' in `mask` matches no leaf"),
        ({"stacked": "*blocks*"}, "`stacked` matches no leaf"),
        ({"stacked": "*"}, r"\['bias'\], a scalar"),
        ({"mask": {"bias": True}}, r"no entry for \['kernel'\]"),
        ({"mask": {"bias": True, "kernel": 0.5}}, r"0.5 for \['kernel'\]"),
        ({"min_norm": 2, "max_norm": {"*bias*": 1}}, r"above `max_norm` \(1\) for \['bias'\]"),
    ],
)
def test_what_depends_on_the_tree_is_refused_at_init(arguments, message):
    tx = gg.guard_anomalous_norms(**arguments)
    tx.init({})
    with pytest.raises((ValueError, TypeError), match=message):
        tx.init(PARAMS)


def test_inject_hyperparams_is_told_its_static_args():
    with pytest.raises(TypeError, match=r"static_args=\('ord', 'history'\)"):
        optax.inject_hyperparams(gg.track_grad_norms)().init(PARAMS)


def test_a_frozen_leaf_is_named_where_it_can_be_known():
    tx = gg.track_grad_norms()
    state, grads = tx.init(PARAMS), PARAMS | {"bias": None}
    named = r"saw 2 leaves.* have 1\. Missing from the gradients: \['bias'\].*frozen"
    with pytest.raises(ValueError, match=named):
        tx.update(grads, state)
    with pytest.raises(ValueError, match=named):
        jax.jit(tx.update)(grads, state, PARAMS)
    with pytest.raises(ValueError, match=r"saw 2 leaves.* have 1\. The usual cause"):
        jax.jit(tx.update)(grads, state)


@pytest.mark.parametrize(("params", "grads"), [([], [1.0]), ([1.0], [])])
def test_no_leaves_are_told_from_one(params, grads):
    tx = gg.track_grad_norms()
    with pytest.raises(ValueError, match=f"saw {len(params)} leaves"):
        jax.jit(tx.update)(grads, tx.init(params))


def test_the_wrong_state_is_refused():
    tx = gg.guard_anomalous_norms(optax.adam(0.1))
    for state in (optax.adam(0.1).init(PARAMS), gg.track_grad_norms().init(PARAMS)):
        with pytest.raises(TypeError, match="inner_state=state"):
            tx.update(PARAMS, state)
    with pytest.raises(ValueError, match="made with history=3"):
        tx.update(PARAMS, gg.guard_anomalous_norms(optax.adam(0.1), history=3).init(PARAMS))


def test_the_tracker_refuses_another_optimizers_state():
    for other in (optax.adam(0.1), gg.guard_anomalous_norms(optax.adam(0.1))):
        with pytest.raises(TypeError, match="not what the `init` of `track_grad_norms` made"):
            gg.track_grad_norms().update(PARAMS, other.init(PARAMS))


def test_axis_name_needs_shard_map():
    tx = gg.track_grad_norms(axis_name="x")
    state = tx.init(jnp.ones(2))
    with pytest.raises(ValueError, match="no enclosing `shard_map`"):
        tx.update(jnp.ones(2), state)
    with pytest.raises(ValueError, match="pmean"):
        jax.vmap(lambda g: tx.update(g, state), axis_name="x")(jnp.ones((3, 2)))
