"""`guard_model_state`."""

import functools
import runpy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg
from tests import test_checkpoints as checkpoints
from tests.support import ROOT, arrays, assert_same_bits, import_nnx

pytestmark = pytest.mark.usefixtures("quick_compiles")

GUARD = gg.guard_model_state(history=4, stacked="['var']")
STATS = {"count": jnp.zeros((), jnp.int32), "mean": jnp.zeros(2), "var": jnp.ones((2, 2))}


@jax.jit
def follow(carry, batches):
    """Running means of each batch and of its square. Returns the carry, and which were skipped."""

    def step(carry, x):
        old, state = carry
        new = {
            "count": old["count"] + 1,
            "mean": 0.9 * old["mean"] + 0.1 * x[0],
            "var": 0.9 * old["var"] + 0.1 * x * x,
        }
        stats, state = GUARD.update(new, state, old)
        return (stats, state), state.step_skipped

    return jax.lax.scan(step, carry, batches)


def batches(seed=0):
    return np.random.default_rng(seed).standard_normal((200, 2, 2), np.float32)


def with_faults():
    x = batches()
    x[49, 1, 0], x[198, 1, 0] = np.nan, 1e6
    return x


def fresh():
    return STATS, GUARD.init(STATS)


def test_healthy_statistics_pass_unchanged():
    (stats, _), skipped = follow(fresh(), batches())
    assert not skipped.any()
    expected = functools.reduce(lambda mean, x: 0.9 * mean + 0.1 * x, batches()[:, 0], 0)
    np.testing.assert_allclose(stats["mean"], expected, rtol=1e-4)


def test_a_nan_or_a_jump_in_one_layer_holds_all_values_but_the_integers():
    (stats, state), skipped = follow(fresh(), with_faults())
    assert np.flatnonzero(skipped).tolist() == [49, 198]
    clean = np.delete(batches(), [49, 198], 0)
    expected = functools.reduce(lambda mean, x: 0.9 * mean + 0.1 * x, clean[:, 0], 0)
    np.testing.assert_allclose(stats["mean"], expected, rtol=1e-4)
    assert stats["count"] == 200
    report, history = gg.read_report(state), gg.read_history(state)
    assert (report.signal, report.first_nonfinite) == ("model_state", {"['var'][1]": 50})
    assert np.argwhere(history.exploding).tolist() == [[2, 2]]
    assert history.norms[2, 2] == pytest.approx(1e11, rel=1e-4)


def test_a_lasting_shift_is_not_locked_out():
    x = batches()
    x[50:] += 1000
    (stats, _), skipped = follow(fresh(), x)
    assert 1 <= skipped.sum() <= 25
    np.testing.assert_allclose(stats["mean"], 1000, rtol=0.01)


@pytest.mark.parametrize("spikes", [[0], [0, 1], [0, 3]])
def test_a_spike_in_the_first_batches_leaves_no_mark(spikes):
    x = batches()
    x[spikes, 1, 0] = 1e6
    (stats, _), skipped = follow(fresh(), x)
    assert np.flatnonzero(skipped).tolist() == spikes
    expected = functools.reduce(lambda var, x: 0.9 * var + 0.1 * x * x, np.delete(x, spikes, 0), 1)
    np.testing.assert_allclose(stats["var"], expected, rtol=1e-4)


def test_statistics_that_are_huge_from_the_start_lose_two_batches():
    (stats, _), skipped = follow(fresh(), batches() + 1e6)
    assert np.flatnonzero(skipped).tolist() == [0, 1]
    np.testing.assert_allclose(stats["var"], 1e12, rtol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_value_is_kept_out_of_a_running_minimum_that_is_still_inf(bad):
    guard, stats = gg.guard_model_state(), jnp.float32(np.inf)
    state, update = guard.init(stats), jax.jit(guard.update)
    for x in [bad, 1, 2, 0.5]:
        stats, state = update(jnp.minimum(stats, x), state, stats)
    report = gg.read_report(state)
    assert (stats, report.total_skips, report.first_nonfinite) == (0.5, 1, {"": 1})


def test_members_of_a_vmap_are_judged_apart():
    _, skipped = jax.vmap(lambda x: follow(fresh(), x))(np.stack([batches(), with_faults()]))
    assert skipped.sum(1).tolist() == [0, 2]


def test_keys_pass_and_an_old_value_that_is_not_finite_is_replaced_under_donation():
    guard = gg.guard_model_state()
    old = {"key": jax.random.key(0), "least": jnp.full(2, jnp.inf, jnp.float16)}
    new = {"key": jax.random.key(1), "least": jnp.array([3, jnp.inf], jnp.float16)}
    stats, state = jax.jit(guard.update, donate_argnums=1)(new, guard.init(old), old)
    assert stats["key"] == new["key"]
    assert_same_bits(stats["least"], new["least"])
    assert not state.step_skipped


def test_a_run_resumes_bit_for_bit(tmp_path):
    saved = follow(fresh(), with_faults())[0]
    restored = checkpoints.through_orbax(tmp_path / "saved", saved, fresh())
    assert_same_bits(follow(restored, batches(1)), follow(saved, batches(1)))


def test_a_stored_state_opens_and_still_knows_its_bounds(tmp_path):
    path = shutil.copytree(ROOT / "tests" / "fixtures" / "model_state_v1", tmp_path / "stored")
    assert gg.diagnose(path).verdict == "rescued"
    carry = checkpoints.restore(path, fresh())
    report = gg.read_report(carry)
    assert (report.step, report.total_skips, report.signal) == (200, 2, "model_state")
    x = batches(1)
    x[0] *= 1e4
    assert np.flatnonzero(follow(carry, x)[1]).tolist() == [0]


def test_bad_input():
    guard, stats = gg.guard_model_state(), arrays(mean=[0, 0])
    with pytest.raises(TypeError, match=r"The order is `update\(new_stats, guard_state"):
        guard.update(stats, stats, guard.init(stats))
    with pytest.raises(ValueError, match=r"`old_stats` has no leaf.*\['mean'\]"):
        guard.update(stats, guard.init(stats), arrays(mean=[0]))
    with pytest.raises(ValueError, match="max_norm"):
        gg.guard_model_state(max_norm=-1)


def test_statistics_that_nnx_changed_in_place_are_refused():
    nnx = import_nnx()
    guard = gg.guard_model_state()
    live = {"mean": nnx.BatchStat(jnp.zeros(2))}
    with pytest.raises(ValueError, match=r"same nnx variables.*nnx\.clone"):
        guard.update(live, guard.init(live), dict(live))


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "framework", ["nnx", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("linen", "equinox"))]
)
def test_bad_batches_spoil_evaluation_only_without_the_guard(framework):
    if framework == "nnx":
        import_nnx()
    names = runpy.run_path(str(ROOT / "examples" / f"batch_norm_{framework}.py"))
    assert gg.read_report(names["guard_state"]).total_skips == 2
    assert names["accuracy"] > 0.9
    if framework == "nnx":
        assert names["unguarded_accuracy"] < 0.2
