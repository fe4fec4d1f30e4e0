"""Going back to a snapshot, on the device and from the host."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from tests.stabilize.runs import STEPS, final_error, healthy, jump, train, trainer
from tests.support import all_finite, assert_same_bits, python_blocks

pytestmark = pytest.mark.usefixtures("quick_compiles")


def rollbacks(records):
    """The step at which each was decided, and the step that it went back to."""
    return [
        (int(i) + 1, int(records.rolled_back_to[i]) - 1)
        for i in records.rolled_back_to.nonzero()[0]
    ]


def test_a_healthy_run_is_left_alone():
    state, params, _ = train(healthy(), rollback=True)
    np.testing.assert_allclose(params["w"], train(healthy(), history=4)[1]["w"], rtol=1e-5)
    assert gg.read_report(state).rollbacks == 0


@pytest.mark.parametrize("rate", [2.0, 30.0])
def test_a_jump_in_the_rate_is_undone_and_the_rate_is_lowered(rate):
    assert not final_error(train(jump(rate=rate), history=4)[1]) < 1e3
    state, params, records = train(jump(rate=rate), rollback=True)
    [(decided, to)] = rollbacks(records)
    assert 60 < to <= 100 < decided < 130
    assert_same_bits(params["w"][decided], params["w"][to - 1])
    assert not records.rate_factor[: decided - 1].any()
    assert 0 < records.rate_factor[decided:].min() <= records.rate_factor[decided] <= 0.2001
    assert np.abs(params["w"][-20:].mean(0) - 2).max() < 0.1
    report = gg.read_report(state)
    assert (report.step, report.rollbacks, report.diverged) == (STEPS, 1, False)
    # The optimizer's count, which a schedule reads, has not gone back either.
    assert state.guard_state.inner_state[1] == STEPS - report.total_skips
    assert all_finite(state.guard_state.inner_state)


@pytest.mark.parametrize("with_loss", [True, False])
def test_params_at_which_every_loss_is_nan_are_left_behind(with_loss):
    plan = healthy().change("cliffs", 5, 0).change("rates", 100, 100, 101)
    assert train(plan, history=4)[0].guard_state.interventions.skip_streak == STEPS - 101
    state, params, records = train(plan, rollback=True, **{} if with_loss else {"with_loss": False})
    assert len(rollbacks(records)) == 1
    assert final_error(params) < 0.15
    assert gg.read_report(state).total_skips < 20


def test_without_the_loss_a_divergence_is_not_seen():
    state, params, _ = train(jump(rate=1.6), rollback=True, with_loss=False)
    assert final_error(params) > 1e3
    assert state.totals.rollbacks == 0


@pytest.mark.parametrize("value", [5.0, np.nan], ids=["harder", "NaN"])
@pytest.mark.parametrize("length", [9, 10, 11, 12, 13, 14, 16, 20, 40, 200])
def test_bad_data_of_any_length_is_not_blamed_on_the_model(length, value):
    plan = healthy().change("offsets", value, 100, 100 + length)
    state, params, records = train(plan, rollback=True)
    assert not rollbacks(records)
    assert not records.rate_factor.any()
    assert final_error(params) < 0.15
    assert not state.latest.diverged or np.isnan(plan.offsets[-1])


def test_after_new_data_the_run_goes_on_from_where_it_was():
    plan = healthy().change("offsets", 5, 100)
    _, params, records = train(plan, rollback=True)
    probe = np.flatnonzero(records.update_ratios[:, 1] == 0)
    assert 7 <= len(probe) == np.ptp(probe) + 1 <= 24
    np.testing.assert_allclose(params["w"][probe[-1]], params["w"][probe[0] - 1], rtol=1e-6)


def test_a_divergence_after_new_data_is_still_undone():
    plan = healthy().change("offsets", 5, 50).change("rates", 2, 150)
    _, params, records = train(plan, rollback=True)
    [(_, to)] = rollbacks(records)
    assert 100 < to <= 150
    assert final_error(params) < 0.25


@pytest.mark.usefixtures("standard_promotion")
def test_a_critic_whose_loss_rightly_rises_is_not_rolled_back():
    """Each state of a ring is worth 20, and the error of the bootstrapped target grows with it."""

    def run(rate, seed):
        tx = gg.stabilize(optax.adam(rate), rollback=True)

        def step(carry, keys):
            at = jax.random.randint(keys[0], (256,), 0, 20)
            targets = 1 + jax.random.bernoulli(keys[1], 0.95, (256,)) * carry[0][(at + 1) % 20]
            loss, grads = jax.value_and_grad(lambda v: jnp.mean((v[at] - targets) ** 2))(carry[0])
            updates, state = tx.update(grads, carry[1], carry[0], value=loss)
            return (carry[0] + updates, state), None

        values, keys = jnp.zeros(20), jax.random.split(jax.random.key(seed), (3000, 2))
        values, state = jax.lax.scan(step, (values, tx.init(values)), keys)[0]
        return values.mean(), state.totals.rollbacks

    values, counts = jax.vmap(run)(jnp.array([0.03, 0.1] * 3), jnp.arange(6))
    assert not counts.any()
    np.testing.assert_allclose(values, 20, atol=1)


def test_members_of_a_vmap_roll_back_alone():
    start, run = trainer(rollback=True)
    plans = jax.tree.map(lambda *x: np.stack(x), healthy(), jump())
    (params, state), _ = jax.vmap(lambda plan: run(start, plan))(plans)
    assert state.totals.rollbacks.tolist() == [0, 1]
    np.testing.assert_allclose(params["w"][0], train(healthy(), rollback=True)[1]["w"][-1], 1e-5)
    assert np.abs(params["w"][1] - 2).max() < 0.25


def test_a_checkpoint_from_the_first_steps_gives_no_false_alarm():
    start, run = trainer(history=4)
    plan = healthy().change("offsets", 50, 0)
    saved = run(start, plan)[0]
    early = saved[1].memory.loss._replace(seen=np.int32(3), best=np.float32(0))
    state = saved[1]._replace(memory=saved[1].memory._replace(loss=early))
    _, (_, records) = run((saved[0], gg.resume_gently(state, saved[1])), plan)
    assert not records.diverged.any()


def test_resume_gently_keeps_the_record_and_saves_the_run():
    start, run = trainer(history=4)
    saved, _ = run(start, healthy())
    unstable = healthy().change("rates", 2, 0)
    failed, _ = run(saved, unstable)
    assert gg.read_report(failed).diverged

    state = gg.resume_gently({"opt": saved[1], "epoch": 1}, {"opt": failed[1], "epoch": 2})
    assert state["epoch"] == 1
    assert_same_bits(state["opt"].guard_state.inner_state, saved[1].guard_state.inner_state)
    report, before = gg.read_report(state), gg.read_report(failed)
    assert (report.step, report.rollbacks, report.diverged) == (2 * STEPS, 1, False)
    assert (report.counts, report.total_skips) == (before.counts, before.total_skips)

    _, (params, records) = jax.device_get(run((saved[0], state["opt"]), unstable))
    assert rollbacks(records) == [(1, STEPS)]
    assert final_error(params) < 0.25
    assert not records.diverged.any()

    with pytest.raises(ValueError, match="checkpoint's state comes first"):
        gg.resume_gently(failed[1], saved[1])
    with pytest.raises(ValueError, match="same optimizer and model"):
        gg.resume_gently(trainer(rollback=True)[0][1], failed[1])
    with pytest.raises(TypeError, match="`restored_opt_state` holds no state of `stabilize`"):
        gg.resume_gently(optax.adam(0.1).init(saved[0]), failed[1])


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.sweep
def test_the_code_of_the_manual_saves_its_run_from_an_orbax_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(python_blocks("docs/stabilize.md"), names)
    report = gg.read_report(names["opt_state"])
    assert report.rollbacks in (1, 2) and not report.diverged
    assert names["loss"] < 0.05
