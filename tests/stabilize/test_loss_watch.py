"""When a series of losses counts as diverged."""

import jax
import numpy as np
import pytest

import optax_gradguard as gg
from optax_gradguard._transforms.stabilize.loss_watch import fresh_watch, watch
from tests.stabilize.runs import healthy, jump, train

pytestmark = pytest.mark.usefixtures("quick_compiles")

RUNS, STEPS = 50, 2000
STEP = np.arange(STEPS)
LEARNING = 1 + 3 * np.exp(-STEP / 100)


@jax.jit
@jax.vmap
def diverged(losses):
    def step(memory, loss):
        memory, _ = watch(memory, loss)
        return memory, memory.diverged

    return jax.lax.scan(step, fresh_watch(), losses)[1]


def judge(make):
    rng = np.random.default_rng(0)
    losses = make(rng.standard_normal((RUNS, STEPS)), rng.random((RUNS, STEPS)))
    return np.asarray(diverged(np.broadcast_to(losses, (RUNS, STEPS)).astype(np.float32)))


HEALTHY = {
    "learning": lambda noise, chance: LEARNING + 0.1 * noise,
    "flat": lambda noise, chance: noise,
    "negative": lambda noise, chance: -1000 - STEP / 100 + noise,
    "constant": lambda noise, chance: 0.0,
    "rounding": lambda noise, chance: 1 + 1e-7 * (STEP > 500),
    "heavy tails": lambda noise, chance: np.exp(noise),
    "spikes": lambda noise, chance: np.where(chance < 0.02, 1e12, LEARNING + 0.1 * noise),
    "NaN batches": lambda noise, chance: np.where(chance < 0.02, np.nan, LEARNING + 0.1 * noise),
    "empty batches": lambda noise, chance: np.where(chance < 0.02, 0, 5 + LEARNING + 0.1 * noise),
    "two tasks": lambda noise, chance: LEARNING + 5 * (STEP % 3 == 0) + 0.1 * noise,
    "a short bump": lambda noise, chance: LEARNING + 9 * (abs(STEP - 900) < 3) + 0.1 * noise,
}
FAILING = {
    "a jump": (lambda noise, chance: LEARNING + 2 * (STEP >= 1000) + 0.1 * noise, 1012),
    "tiny units": (
        lambda noise, chance: 1e-9 * (LEARNING + 2 * (STEP >= 1000) + 0.1 * noise),
        1012,
    ),
    "below zero": (lambda noise, chance: LEARNING - 99 + 2 * (STEP >= 1000) + 0.1 * noise, 1012),
    "a drift": (
        lambda noise, chance: LEARNING + np.maximum(STEP - 1000, 0) / 500 + 0.1 * noise,
        1300,
    ),
    "a blow-up": (lambda noise, chance: LEARNING + 2.0 ** np.clip(STEP - 1000, -99, 200), 1012),
    "NaN for good": (lambda noise, chance: np.where(STEP >= 1000, np.nan, LEARNING), 1012),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_alarm_on_a_healthy_run(name):
    assert not judge(HEALTHY[name]).any()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", FAILING)
def test_a_lasting_rise_is_seen_soon_and_stays_seen(name):
    make, by = FAILING[name]
    found = judge(make)
    assert not found[:, :1000].any()
    assert found[:, by:].all()


def test_tasks_drawn_at_random_seldom_raise_an_alarm():
    """A long run of the harder task, by chance, looks like a rise for as long as it lasts."""
    assert judge(lambda noise, chance: LEARNING + 5 * (chance < 0.5) + 0.1 * noise).mean() < 0.002


def test_a_run_that_fails_from_its_first_step():
    assert judge(lambda noise, chance: np.where(STEP < 1, 4, 9) + 0.1 * noise)[:, 20:].all()


def test_it_ends_when_the_loss_comes_back():
    found = judge(lambda noise, chance: LEARNING + 2 * (abs(STEP - 1000) < 50) + 0.1 * noise)
    assert found[:, 1000].all()
    assert not found[:, 1100:].any()


def test_the_report_and_the_ring_show_the_loss_and_its_divergence():
    state, _, records = train(jump(), history=4)
    assert gg.read_report(state).diverged
    assert 105 < state.totals.diverged_since == records.step[records.diverged][0] < 120
    state, _, records = train(healthy(), history=4)
    assert not records.diverged.any()
    np.testing.assert_array_equal(gg.read_history(state).losses, records.loss[-4:])
