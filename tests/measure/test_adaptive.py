import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import scan_updates

pytestmark = pytest.mark.usefixtures("quick_compiles")
LONGEST = 1000


def noisy(steps, spread=0.1, seed=0):
    return np.exp(spread * np.random.default_rng(seed).normal(size=steps))


@functools.partial(jax.jit, static_argnames=("action", "min_norm", "max_norm"))
def last_state(norms, **arguments):
    tx = gg.guard_anomalous_norms(optax.sgd(0.1), history=LONGEST, **arguments)
    return scan_updates(tx, jnp.zeros(()), norms)[1]


def flagged_steps(norms, field="exploding", **arguments):
    """The indices of `norms` at which one leaf gets a verdict."""
    # Runs of one length share their compiled code.
    state = last_state(np.pad(np.float32(norms), (0, LONGEST - len(norms))), **arguments)
    return np.flatnonzero(getattr(gg.read_history(state), field)[: len(norms)]).tolist()


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_one_spike_does_not_hide_the_next(scale):
    norms = scale * noisy(200)
    norms[100] *= 1000
    norms[120] *= 100
    assert flagged_steps(norms) == [100, 120]


def test_a_nan_does_not_disable_the_bound():
    norms = noisy(200)
    norms[[80, 81]] = np.nan, np.inf
    norms[150] *= 100
    assert flagged_steps(norms, "verdicts") == [80, 81, 150]


@pytest.mark.parametrize("patience", [1, 7, 25])
def test_a_lasting_rise_is_accepted_after_patience_steps(patience):
    norms = noisy(200)
    norms[100:] *= 30
    bound = gg.adaptive(patience=patience)
    skipped = flagged_steps(norms, "skipped", action="skip_step", max_norm=bound)
    assert skipped == list(range(100, 100 + patience))


def test_a_burst_is_flagged_to_its_end_and_teaches_nothing():
    norms = noisy(200)
    norms[100:120] *= 1000
    norms[121] *= 100
    assert flagged_steps(norms) == [*range(100, 120), 121]


def test_the_bound_follows_a_lasting_fall_quickly():
    norms = noisy(200)
    norms[100:] /= 1e4
    norms[108] *= 100
    assert flagged_steps(norms) == [108]


def test_there_is_no_bound_before_the_first_nonzero_norm():
    assert flagged_steps([0, np.nan, 0, 1e6, 1e8]) == [4]


def test_long_stretches_of_zeros_change_nothing():
    norms = noisy(1000) * (np.arange(1000) % 90 == 0)
    norms[900] *= 100
    assert flagged_steps(norms) == [900]


def test_growth_under_warm_up_is_not_flagged():
    # Behind a zero-initialised layer, a gradient grows with the sum of the learning rates.
    assert flagged_steps(1e-7 * np.cumsum(np.arange(500)) * noisy(500)) == []


def test_a_lower_bound_is_the_mirror_image():
    norms = noisy(200)
    norms[60] *= 100
    norms[100:] *= 1000
    bound = gg.adaptive(patience=9)
    expected = [60, *range(100, 109)]
    assert flagged_steps(norms, max_norm=bound) == expected
    assert flagged_steps(1 / norms, "vanishing", min_norm=bound, max_norm=None) == expected


def test_each_pattern_has_its_own_headroom():
    bounds = {"*tight*": gg.adaptive(factor=2), "*fixed*": 50.0, "*": gg.adaptive(factor=50)}
    norms = jnp.ones(100).at[-1].set(20.0)
    grads = {"tight": norms, "loose": norms, "fixed": norms}
    tx = gg.track_grad_norms(max_norm=bounds)
    params = dict.fromkeys(grads, jnp.zeros(()))
    report = gg.read_report(scan_updates(tx, params, grads)[1])
    assert list(report.exploding) == ["['tight']"]
    assert report.bounds["['fixed']"] == 50
    calm = gg.read_report(scan_updates(tx, params, dict.fromkeys(grads, norms[:-1]))[1]).bounds
    assert calm["['loose']"] == pytest.approx(25 * calm["['tight']"], rel=1e-4)


def test_the_further_out_a_spike_is_the_nearer_to_the_usual_range_it_is_clipped():
    tx = gg.guard_anomalous_norms()
    _, state, _ = scan_updates(tx, jnp.zeros(()), jnp.asarray(noisy(300), jnp.float32))

    def after(norm):
        clipped, new_state = tx.update(jnp.float32(norm), state)
        (bound,) = gg.read_report(new_state).bounds.values()
        return float(clipped), bound

    _, limit = after(1)
    assert 4 < limit < 8
    assert after(1.01 * limit) == pytest.approx((limit, limit), rel=0.03)
    clipped, bound = after(1000)
    assert clipped == pytest.approx(bound, rel=1e-5)
    assert 1 < clipped < 1.5


def test_rare_tiny_norms_do_not_widen_the_bound():
    norms = noisy(300)
    norms[:290:5] /= 1000
    norms[295] *= 10
    assert flagged_steps(norms[1:]) == [294]


def test_a_healthy_eager_run_does_not_trip_jax_debug_nans():
    grads = {"learned": jnp.ones(2), "unbounded": jnp.ones(2), "learned_zero": jnp.zeros(2)}
    tx = gg.guard_anomalous_norms(max_norm={"*learned*": gg.adaptive()})
    with jax.debug_nans(True):
        _, state = tx.update(grads, tx.update(grads, tx.init(grads))[1])
    assert list(gg.read_report(state).bounds) == ["['learned']"]
