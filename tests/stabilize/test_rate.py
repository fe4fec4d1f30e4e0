"""The factor on the rate: it saves a run that is too fast, and leaves a healthy one alone."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.support import all_finite, arrays, first_update, scan_updates

pytestmark = pytest.mark.usefixtures("standard_promotion", "quick_compiles")

STEPS, TUNED = 300, 0.02
RNG = np.random.default_rng(0)
X = RNG.normal(size=(STEPS + 1, 32, 16)).astype(np.float32)
Y = (X @ RNG.normal(size=(16, 4)) + RNG.normal(size=(STEPS + 1, 32, 4))).argmax(-1)
PARAMS = [jnp.asarray(RNG.normal(size=(m, n)) / m**0.5) for m, n in ((16, 48), (48, 48), (48, 4))]
SHAPE = np.minimum(np.arange(1, STEPS + 1) / 20, 1) * np.cos(np.linspace(0, np.pi / 2, STEPS)) ** 2


def loss_fn(params, x, y):
    logits = jax.nn.relu(jax.nn.relu(x @ params[0]) @ params[1]) @ params[2]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


@functools.cache
def compiled(with_loss, bare):
    def run(rates, offsets, scales):
        tx = optax.inject_hyperparams(optax.adam)(lambda count: rates[count])
        tx = tx if bare else gg.stabilize(tx, history=STEPS)

        def step(carry, now):
            loss, grads = jax.value_and_grad(loss_fn)(carry[0], *now[:2])
            extra = {"value": now[3] * loss + now[2]} if with_loss else {}
            updates, state = tx.update(optax.tree.scale(now[3], grads), *carry[::-1], **extra)
            return (optax.apply_updates(carry[0], updates), state), None

        batches = X[:STEPS], Y[:STEPS], offsets, scales
        params, state = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), batches)[0]
        return loss_fn(params, X[-30:], Y[-30:]), state

    return jax.jit(run)


def train(times=1.0, offsets=0.0, scales=1.0, with_loss=True, bare=False, shape=SHAPE):
    """Returns the loss at the end, and the state."""
    plan = (
        np.broadcast_to(x, STEPS).astype("f4") for x in (TUNED * times * shape, offsets, scales)
    )
    loss, state = compiled(with_loss, bare)(*plan)
    return float(loss), state


def lost(loss):
    """The share of the tuned run's progress that a run with this loss has lost."""
    tuned = train(bare=True)[0]
    return (loss - tuned) / (float(loss_fn(PARAMS, X[-30:], Y[-30:])) - tuned)


def factors(state):
    return gg.read_history(state).scalars["update/rate_factor"]


def at(steps, value, elsewhere=1.0):
    values = np.full(STEPS, elsewhere)
    values[steps] = value
    return values


@pytest.mark.parametrize("with_loss", [True, False])
@pytest.mark.parametrize("times", [30, 1000])
def test_a_rate_far_too_high_is_lowered_to_about_the_tuned_one(times, with_loss):
    assert not lost(train(times, bare=True)[0]) < 0.3
    loss, state = train(times, with_loss=with_loss)
    assert lost(loss) < 0.03
    assert 1 / 4 < times * gg.read_report(state).rate_factor < 4
    # It stays put while the schedule decays, so that the decay gets through.
    assert np.ptp(np.log(factors(state)[STEPS // 2 :])) < 0.1


def test_the_advice_names_a_rate_that_works_without_stabilize():
    state = train(100)[1]
    diagnosis, factor = gg.diagnose(state), gg.read_report(state).rate_factor
    finding = diagnosis.findings[0]
    assert (diagnosis.verdict, finding.code) == ("rescued", "rate_too_high")
    advised, given = (float(x) for x in finding.advice[:-1].split("train at ")[1].split(", not "))
    assert (advised, given) == pytest.approx((2 * factor, 2), rel=0.1)
    assert lost(train(advised / TUNED, bare=True)[0]) < 0.05


@pytest.mark.parametrize("times", [30, 1000])
def test_a_jump_of_the_rate_is_met_at_its_first_step(times):
    loss, state = train(at(slice(150, None), times))
    assert lost(loss) < 0.05
    assert (factors(state)[:150] == 1).all()
    assert np.argmax(gg.read_history(state).signals["update/limited"].any(1)) == 150


HEALTHY = {
    "as it is": {},
    "no loss": {"with_loss": False},
    "a large constant": {"offsets": 1e4},
    "a negative loss": {"offsets": -10},
    "a first loss of about zero": {"offsets": 1e-6 - float(loss_fn(PARAMS, X[0], Y[0]))},
    "a huge first loss": {"offsets": at(0, 1e9, 0)},
    "tiny units": {"scales": 1e-4},
    "huge units": {"scales": 1e6},
    "bad batches": {"scales": at([40, 90, 200], 1e4)},
    "a burst of them": {"scales": at(slice(100, 120), 1e3)},
    "a bad first batch": {"scales": at(0, 1e6)},
    "NaN batches": {"scales": at([0, 5, 100], np.nan)},
    "warm restarts": {"shape": SHAPE * np.cos(np.arange(STEPS) % 75 / 75 * np.pi / 2) ** 2},
    "a rate that steps up": {"times": at(slice(60), 0.1)},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_keeps_its_rate_and_its_result(name):
    loss, state = train(**HEALTHY[name])
    assert lost(loss) < 0.03
    assert (factors(state)[STEPS // 2 :] == 1).all()
    assert "rate_too_high" not in [x.code for x in gg.diagnose(state).findings]


def test_the_factor_is_in_reports_logs_and_tensorboard(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    state = train(100)[1]
    report = gg.read_report(state)
    assert report.to_scalars()["update/rate_factor"] == report.rate_factor < 0.05
    assert f"the rate is multiplied by {report.rate_factor:.2g}" in str(report)
    with gg.writers.JsonlWriter(tmp_path / "log") as log:
        log.write(state)
    logged = gg.load_history(tmp_path / "log").scalars["update/rate_factor"]
    np.testing.assert_array_equal(logged, factors(state))
    assert gg.diagnose(tmp_path / "log").findings[0] == gg.diagnose(state).findings[0]
    with gg.writers.TensorBoardWriter(tmp_path / "board", prefix="actor") as board:
        board.write(report)
    events = accumulator.EventAccumulator(str(tmp_path / "board")).Reload()
    assert events.Scalars("actor/update/rate_factor")[0].value == report.rate_factor
    assert "actor/update/rate_factor" in report.to_scalars("actor")


def test_the_totals_keep_the_first_loss_and_the_best():
    state = train(offsets=at(slice(200, None), 5, 0))[1]
    losses, totals = gg.read_history(state).losses, state.totals
    medians = np.sort(np.lib.stride_tricks.sliding_window_view(losses, 16))[:, 7]
    assert (totals.first_loss, totals.first_loss_step) == (losses[0], 1)
    assert (totals.best_loss, totals.best_loss_step) == (medians.min(), medians.argmin() + 16)


def minimise(tx, loss_fn, params, steps, state=None):
    def step(carry, i):
        loss, grads = jax.value_and_grad(loss_fn)(carry[0], i)
        updates, state = tx.update(grads, carry[1], carry[0], value=loss)
        return (optax.apply_updates(carry[0], updates), state), None

    start = params, tx.init(params) if state is None else state
    return jax.lax.scan(step, start, jnp.arange(steps))[0]


def test_an_embedding_whose_rare_rows_take_large_steps_is_left_alone():
    targets, chances = RNG.normal(size=(2000, 8)), 1 / np.arange(1, 2001)
    rows = jnp.asarray(RNG.choice(2000, (300, 32), p=chances / chances.sum()))

    def loss_fn(table, i):
        return ((table - targets)[rows[i]] ** 2).sum(-1).mean()

    tx, table = optax.chain(optax.adagrad(3.0)), jnp.zeros((2000, 8))
    bare, ours = (minimise(x, loss_fn, table, 300)[0] for x in (tx, gg.stabilize(tx)))
    np.testing.assert_allclose(ours, bare, atol=1e-4)


def test_steps_whose_predictions_come_true_earn_the_rate_back():
    """The loss starts just above zero, so any step looks far too large for it."""
    tx = gg.stabilize(optax.sgd(0.1))
    params, state = minimise(tx, lambda w, _: jnp.sum((w - 30) ** 2) - 1799, jnp.zeros(2), 100)
    np.testing.assert_allclose(params, 30, rtol=1e-3)
    assert state.totals.limited.all()
    assert gg.read_report(state).rate_factor == 1


def test_a_lowered_rate_still_moves_weights_in_bfloat16():
    targets, tx = RNG.normal(size=(32, 32)), gg.stabilize(optax.adam(0.01))
    params = jnp.asarray(RNG.normal(size=(32, 32)), jnp.bfloat16)

    def loss_fn(w, i):
        return jnp.mean((w - targets) ** 2)

    state = gg.resume_gently(*[tx.init(params)] * 2)
    state = gg.resume_gently(state, state)
    assert loss_fn(minimise(tx, loss_fn, params, 450, state)[0], 0) < 0.1 * loss_fn(params, 0)


@pytest.mark.parametrize("options", [{}, {"max_ratio": 0.01, "rollback": True}])
def test_the_derivative_by_the_rate_is_the_true_one(options, x64):
    params = {"w": jnp.full((4, 4), 0.5), "unused": jnp.zeros(2)}

    def loss_fn(params, i):
        return jnp.sum((params["w"] - np.arange(4)) ** 2) * jnp.where(i == 1, jnp.nan, 1)

    def final_loss(rate):
        tx = gg.stabilize(optax.sgd(rate), max_norm=None, **options)

        def step(carry, i):
            loss, grads = jax.value_and_grad(loss_fn)(carry[0], 0)
            loss, grads = jax.tree.map(lambda x: jnp.where(i == 1, jnp.nan, x), (loss, grads))
            updates, state = tx.update(grads, carry[1], carry[0], value=loss)
            return (optax.apply_updates(carry[0], updates), state), None

        return loss_fn(jax.lax.scan(step, (params, tx.init(params)), jnp.arange(4))[0][0], 0)

    both = jax.jit(jax.value_and_grad(final_loss))
    for rate in (0.001, 3.0):
        difference = (both(1.01 * rate)[0] - both(0.99 * rate)[0]) / (0.02 * rate)
        assert float(both(rate)[1]) == pytest.approx(float(difference), rel=0.01, abs=1e-3)


def test_the_loss_can_be_given_beside_an_unfiltered_equinox_model():
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    loss, grads = eqx.filter_value_and_grad(lambda model: model(jnp.ones(2))[0])(model)
    adamw, params = optax.adamw(1e-3), eqx.filter(model, eqx.is_inexact_array)
    tx = gg.stabilize(adamw, rollback=True)
    updates, _ = eqx.filter_jit(tx.update)(grads, tx.init(params), model, value=loss)
    expected, _ = adamw.update(grads, adamw.init(params), params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), updates, expected)


def test_a_hyperparameter_with_a_parameters_name_outlives_its_fresh_moments():
    tx = gg.stabilize(optax.inject_hyperparams(optax.adam)(0.01), action="flag")
    state = tx.init(params := arrays(b1=1))
    state.guard_state.inner_state.hyperparams["b1"] = jnp.float32(0.5)
    params, state, _ = scan_updates(tx, params, arrays(b1=[1, 1e25, 1, 1]), state)
    assert state.totals.nonfinite.tolist() == [1]
    assert state.guard_state.inner_state.hyperparams["b1"] == 0.5
    assert all_finite(params)


def test_what_is_kept_of_each_leaf_is_forgotten_after_a_rename():
    tx = gg.stabilize(optax.sgd(1.0), max_ratio=0.01)
    state = first_update(tx, arrays(a=[1] * 4, b=[1] * 4), arrays(a=[0] * 4, b=[0.1] * 4))[1]
    renamed = arrays(b=[0.1] * 4, c=[0] * 4)
    updates, state = jax.jit(tx.update)(optax.tree.ones_like(renamed), state, renamed)
    np.testing.assert_allclose(updates["b"], -0.001, rtol=1e-5)
    assert state.totals.limited.tolist() == [1, 1]


@pytest.mark.parametrize(("depth", "is_lowered"), [(9, False), (2, True)])
def test_a_deep_model_may_predict_much_from_a_step_that_hardly_moves_it(depth, is_lowered):
    """As a pretrained ResNet does under tuned SGD, whose steps predict the whole of its loss."""
    params, grads = [np.eye(64, dtype="f4")] * depth, [np.ones((64, 64), "f4")] * depth
    tx = gg.stabilize(optax.sgd(1e-4))
    _, state = jax.jit(tx.update)(grads, tx.init(params), params, value=1e-4 * depth * 64**2)
    assert (gg.read_report(state).rate_factor < 0.1) == is_lowered


def test_a_loss_that_hovers_around_zero_is_no_measure_of_a_healthy_step():
    """As a policy gradient's surrogate does, whose first value may have either sign."""

    def factor(rate, first):
        tx, values = gg.stabilize(optax.sgd(rate)), jnp.tile(jnp.array([0.001, -0.001]), 20)

        def step(state, value):
            return tx.update(jnp.ones(1), state, jnp.ones(1), value=value)[1], None

        return jax.lax.scan(step, tx.init(jnp.ones(1)), first * values)[0].latest.rate_factor

    factors = jax.vmap(factor)(jnp.array([0.04, 0.04, 4, 4]), jnp.array([1, -1, 1, -1]))
    assert factors[:2].tolist() == [1, 1]
    assert (factors[2:] < 0.05).all()
