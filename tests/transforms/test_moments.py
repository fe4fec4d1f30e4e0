"""Which arrays of an optimizer's state are a leaf's moments, and how they start afresh."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from optax_gradguard._core.rows import Rows
from optax_gradguard._transforms.moments import moments_by_leaf, renew
from tests.support import arrays

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")


class Fields(NamedTuple):
    b1: jax.Array
    max_lr: jax.Array


def renewed_sevens(tx, params, restart, stacked=None):
    fresh = tx.init(params)
    old = jax.tree.map(lambda x: jnp.full_like(x, 7), fresh)
    return renew(old, fresh, Rows(params, stacked), jnp.array(restart), jnp.array(False))


def test_only_the_marked_leaves_and_layers_restart_and_the_count_is_kept():
    params = arrays(a=[1, 1], b=[1, 1], blocks=[[1], [1], [1]])
    adam, _ = renewed_sevens(optax.adam(1.0), params, [True, False, False, True, False], "*blocks*")
    for moment in (adam.mu, adam.nu):
        assert jax.tree.map(np.ndarray.tolist, jax.device_get(moment)) == {
            "a": [0, 0],
            "b": [7, 7],
            "blocks": [[7], [0], [7]],
        }
    assert adam.count == 7


@pytest.mark.parametrize("tx", [optax.adafactor(1.0, min_dim_size_to_factor=2), optax.sm3(1.0)])
def test_factors_restart_with_their_leaf(tx):
    params = {"a": jnp.ones((3, 4)), "b": jnp.ones((3, 4))}
    state = renewed_sevens(tx, params, [False, True])
    for path, value in jax.tree.leaves_with_path(state):
        assert (value == (0 if "['b']" in jax.tree_util.keystr(path) else 7)).all(), path


def test_the_factors_of_a_bare_array_restart():
    tx = optax.adafactor(1.0, min_dim_size_to_factor=2)
    factored = renewed_sevens(tx, jnp.ones((3, 4)), [True])[0]
    assert not factored.v_row.any()
    assert not factored.v_col.any()


@pytest.mark.parametrize(
    ("tx", "params", "count"),
    [
        (optax.inject_hyperparams(optax.adam)(0.1), arrays(b1=1, w=[1, 1]), 2),
        (optax.inject_hyperparams(optax.adam)(0.1), arrays(b1=[1, 1], eps=1), 2),
        (optax.inject_hyperparams(optax.sgd)(0.1), arrays(learning_rate=1), 0),
        (optax.inject_hyperparams(optax.adam)(0.1), jnp.ones(()), 2),
        (optax.contrib.schedule_free_adamw(0.1), Fields(jnp.ones(()), jnp.ones(())), 2),
    ],
)
def test_a_hyperparameter_with_the_name_of_a_leaf_is_no_moment(tx, params, count):
    assert {len(x) for x in moments_by_leaf(tx.init(params), Rows(params))} == {count}


def test_moments_are_found_beside_what_a_mask_leaves_out():
    params = {"frozen": optax.MaskedNode(), "w": jnp.ones(2)}
    assert [*map(len, moments_by_leaf(optax.adam(1.0).init(params), Rows(params)))] == [2]


def test_skipping_a_leaf_does_not_hold_the_hyperparameter_of_its_name():
    inner = optax.inject_hyperparams(optax.sgd)(lambda count: 1.0 + count)
    tx = gg.guard_anomalous_norms(inner, action="skip_leaf")
    params = arrays(learning_rate=1, w=1)
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(3):
        _, state = update(arrays(learning_rate=np.nan, w=1), state, params)
    assert state.inner_state.hyperparams["learning_rate"] == 3


def test_a_restart_adds_one_equation_for_each_leaf():
    def equations(leaves):
        params = [np.ones(2, np.float32)] * leaves
        state, rows = optax.adam(1.0).init(params), Rows(params)
        trace = jax.make_jaxpr(lambda state, restart: renew(state, state, rows, restart, None))
        return len(trace(state, np.zeros(leaves, bool)).eqns)

    assert equations(30) - equations(10) == 20
