"""Stored states of `stabilize` open, are diagnosed, and train on."""

import pickle
import shutil

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_gradguard as gg
from tests import test_checkpoints as checkpoints
from tests.stabilize.runs import PARAMS
from tests.stabilize.stored_runs import RUNS, fresh, train
from tests.support import ROOT, assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

FIXTURES = ROOT / "tests" / "fixtures"
READERS = {
    "msgpack": lambda path, like: flax.serialization.from_bytes(like, path.read_bytes()),
    "eqx": eqx.tree_deserialise_leaves,
    "pickle": lambda path, like: pickle.loads(path.read_bytes()),
}


def stored(name, form="msgpack"):
    like = gg.state_as_of(fresh(name), "0.2.0")
    return READERS[form](FIXTURES / "stabilize_0_2_0" / f"{name}.{form}", like)


def by_path(tree):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


@pytest.mark.parametrize("form", READERS)
@pytest.mark.parametrize("name", RUNS)
def test_nothing_of_a_state_of_0_2_0_is_lost(name, form):
    old = stored(name, form)
    new = gg.upgrade_state(old, fresh(name))
    assert jax.eval_shape(lambda: new) == jax.eval_shape(lambda: fresh(name))
    kept = by_path(new)
    for path, value in by_path(old).items():
        if ".memory.limit" not in path and "restart_moments" not in path:
            assert_same_bits(kept[path], value)
    before, after = gg.read_report(old), gg.read_report(new)
    assert (before.step, before.rate_factor) == (RUNS[name][2], 1)
    assert before == after
    assert gg.diagnose(old).verdict == gg.diagnose(new).verdict


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_on(name):
    steps = RUNS[name][2]
    params, state = train(name, gg.upgrade_state(stored(name), fresh(name)), steps, 240)
    np.testing.assert_allclose(params["w"], 2, atol=0.25)
    report = gg.read_report(state)
    assert (report.step, report.rollbacks) == (240, name in ("probe", "rolled_back"))
    assert (report.rate_factor < 1) == bool(report.rollbacks)


def test_an_orbax_checkpoint_is_diagnosed_as_it_is_and_finishes_its_rollback(tmp_path):
    path = shutil.copytree(FIXTURES / "stabilize_v1", tmp_path / "stored")
    assert gg.diagnose(path).verdict == "failing"
    # The devices that it was saved from have other names under another JAX.
    shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, fresh("probe"))
    stored = checkpoints.restore(path, gg.state_as_of(shapes, "0.2.0"))
    carry = gg.upgrade_state(stored, fresh("probe"))
    report = gg.read_report(carry)
    assert (report.step, report.diverged, report.rollbacks) == (115, True, 0)
    params, state = train("probe", carry, 115, 240)
    assert gg.read_report(state).rollbacks == 1
    np.testing.assert_allclose(params["w"], 2, atol=0.25)


@pytest.mark.parametrize("form", READERS)
def test_version_2_opens_as_it_is(form):
    carry = READERS[form](FIXTURES / "stabilize_v2" / f"rolled_back.{form}", fresh("rolled_back"))
    assert jax.eval_shape(lambda: carry) == jax.eval_shape(lambda: fresh("rolled_back"))
    report = gg.read_report(carry)
    assert (report.step, report.rollbacks, report.rate_factor) == (140, 1, pytest.approx(0.2))
    assert_same_bits(gg.upgrade_state(carry, fresh("rolled_back")), carry)


def test_a_batch_of_states_is_upgraded_and_shares_no_buffer():
    new = jax.vmap(lambda _: fresh("probe"))(np.arange(3))
    upgraded = gg.upgrade_state(gg.state_as_of(new, "0.2.0"), new)
    assert jax.eval_shape(lambda: upgraded) == jax.eval_shape(lambda: new)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(upgraded[1])]
    assert len(set(buffers)) == len(buffers)


def test_other_states_are_left_alone():
    tree = {"guard": gg.guard_anomalous_norms(optax.adam(0.1)).init(PARAMS), "epoch": 3}
    assert_same_bits(gg.state_as_of(tree, "0.2.0"), tree)
    assert_same_bits(gg.upgrade_state(tree, tree), tree)


def test_bad_input():
    old, tx = stored("default")[1], RUNS["default"][0]()
    with pytest.raises(TypeError, match=r"(?s)state_as_of\(fresh, .0.2.0.\).*upgrade_state"):
        tx.update(PARAMS, old, PARAMS)
    with pytest.raises(TypeError, match=r"(?s)`restored_opt_state`.*upgrade_state"):
        gg.resume_gently(old, tx.init(PARAMS))
    with pytest.raises(ValueError, match=r"`release` must be one of.*'0.2'"):
        gg.state_as_of(old, "0.2")
    with pytest.raises(ValueError, match=r"`stored` holds 0 state.*keeps its types"):
        gg.upgrade_state(flax.serialization.to_state_dict(old), tx.init(PARAMS))
    with pytest.raises(ValueError, match="`history` and `rollback`"):
        gg.upgrade_state(old, fresh("probe"))
