"""Where the adaptive bound draws the line between a level that keeps coming back and spikes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import arrays, scan_updates

STEPS, SEEDS = 10_000, 20
STEP = np.arange(STEPS)[:, None] + np.zeros(SEEDS, int)
TX = gg.guard_anomalous_norms(optax.sgd(0.1), action="skip_step", stacked="*")


@jax.jit
def _run(norms):
    return scan_updates(TX, {"w": norms[0]}, {"w": norms}, look=lambda s: s.exploding_mask)[2]


def exploding(levels, noise=0.2):
    """The verdicts by step and seed. Each seed is a row of its own."""
    noisy = levels * np.exp(noise * np.random.default_rng(0).normal(size=STEP.shape))
    return np.asarray(_run(jnp.float32(noisy)))


def at_random(share):
    return (np.random.default_rng(1).random(STEP.shape) < share) & (STEP > 50)


@pytest.mark.parametrize(
    ("high", "low", "level"),
    [
        pytest.param(STEP % 26 >= 6, 1e-7, 1, id="an expert"),
        pytest.param(STEP % 220 >= 200, 1e-7, 1, id="a seldom busy expert"),
        pytest.param(STEP % 10 == 9, 1, 50, id="a second task"),
        pytest.param(STEP % 25 == 24, 1, 50, id="a rare second task"),
        pytest.param(at_random(0.1), 1, 50, id="a task drawn at random"),
        pytest.param(STEP % 400 >= 300, 1, 1000, id="a curriculum"),
        pytest.param(STEP % 10 == 9, np.where(STEP % 10 == 4, 50, 1), 2500, id="three tasks"),
    ],
)
def test_a_level_is_learned_within_20_recurrences(high, low, level):
    recurrence = np.cumsum(high & ~np.roll(high, 1, axis=0), axis=0)
    found = exploding(np.where(high, level, low))
    assert found[high & (recurrence == 2)].any()
    assert (recurrence[-1] > 20).all() and not found[recurrence > 20].any()


@pytest.mark.parametrize(
    ("spikes", "size", "usual"),
    [
        pytest.param(at_random(0.01), 50, 1, id="1%, of one size"),
        pytest.param(STEP % 50 == 49, 100, 1, id="every 50th step"),
        pytest.param(STEP % 2000 >= 1980, 100, 1, id="rare bursts"),
        pytest.param(
            at_random(0.05), 10 ** np.random.default_rng(2).uniform(2, 6, STEP.shape), 1, id="wild"
        ),
        pytest.param(at_random(0.01), 5000, np.where(STEP % 10 == 9, 50, 1), id="above a task"),
    ],
)
def test_spikes_are_still_caught_after_10_000_steps(spikes, size, usual):
    assert exploding(np.where(spikes, size, usual))[spikes].all()


def test_a_level_that_stays_away_is_forgotten():
    high = ((STEP % 10 == 9) & (STEP < 1000)) | np.isin(STEP, [1500, 3000])
    found = exploding(np.where(high, 50, 1))
    assert not found[1500].any() and found[3000].all()


def test_a_burst_does_not_keep_a_later_level_from_being_learned():
    burst, task = (STEP >= 100) & (STEP < 120), (STEP > 120) & (STEP % 10 == 9)
    found = exploding(np.where(burst, 1e4, np.where(task, 50, 1)))
    assert found[burst].all() and not found[320:].any()


def test_what_0_1_0_learned_means_the_same():
    tx = gg.track_grad_norms(max_norm=gg.adaptive())
    state = tx.init(1.0)
    # A level of 1 and a deviation of 0.2 after many steps, within a run of three at e^9.
    learned = state.ledger.baselines.at[1, :, 0].set(jnp.array([0, 0.2, 123_456, 3, 9]))
    state = state._replace(ledger=state.ledger._replace(baselines=learned))
    assert gg.read_report(tx.update(1.0, state)[1]).bounds[""] == pytest.approx(4 * np.exp(0.35))
    found = scan_updates(tx, 1.0, jnp.full(24, np.exp(9)), state, lambda s: s.exploding_mask[0])[2]
    assert found.tolist() == [True] * 22 + [False] * 2


@functools.partial(jax.jit, static_argnums=0)
def _masks_of_a(action, grads):
    tx = gg.guard_anomalous_norms(optax.sgd(0.1), action=action)
    return scan_updates(tx, arrays(a=0, b=0), grads, look=lambda s: s.exploding_mask[0])[2]


def verdicts_of_a(action, **grads):
    # Runs of one length share their compiled code.
    padded = {name: np.pad(np.float32(x), (0, 150 - len(x))) for name, x in grads.items()}
    return np.flatnonzero(_masks_of_a(action, padded)[: len(grads["a"])]).tolist()


@pytest.mark.parametrize("action", ["clip", "flag", "skip_leaf"])
def test_a_nonfinite_step_teaches_no_bound(action):
    assert verdicts_of_a(action, a=[1e6, 1, 1, 1, 1e6], b=[np.inf, 1, 1, 1, 1]) == [4]


def test_nonfinite_steps_use_up_no_patience():
    found = verdicts_of_a("clip", a=[1] * 5 + [1e3] * 130, b=[1] * 5 + [np.nan] * 100 + [1] * 30)
    assert found == list(range(5, 130))


def test_a_nonfinite_loss_teaches_no_bound():
    tx = gg.guard_anomalous_norms(optax.sgd(0.1))
    _, state = jax.jit(tx.update)(1e6, tx.init(1.0), value=np.nan)
    assert not state.ledger.baselines.any()


def test_a_leaf_that_is_always_nan_does_not_keep_the_others_from_learning():
    assert verdicts_of_a("skip_leaf", a=[1] * 39 + [100], b=[np.nan] * 40) == [39]


def test_rounding_noise_is_excused_but_nothing_else_is():
    assert verdicts_of_a("clip", a=[1e-9] * 30 + [8e-8, 1e-2], b=[1] * 32) == [31]
    assert verdicts_of_a("clip", a=[1e-9] * 30 + [1e-3], b=[1] * 30 + [1e4]) == []
    assert verdicts_of_a("clip", a=[1] * 30 + [1e3], b=[1] * 30 + [1e15]) == [30]
