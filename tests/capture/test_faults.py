"""Which steps are saved."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_gradguard as gg
from optax_gradguard._storage.captures import read_capture
from optax_gradguard.debug._capture import faults
from tests.capture.steps import batches, loop, loss_fn, saved_steps, start, step_of

SGD = optax.sgd(0.01)


def looped(step, state, xs, directory, **options):
    captured = gg.capture(jax.jit(step), directory, **options)
    loop(captured, state, xs)
    return captured


def scanned(step, state, xs, directory, **options):
    captured = gg.capture(step, directory, **options)
    lax.scan(captured, state, xs)
    return captured


both = pytest.mark.parametrize("run", [looped, scanned])


def without_loss(step):
    return lambda state, x: (step(state, x)[0], None)


def nan_updates():
    """Makes a NaN from finite gradients, for the batches after the fourth."""
    return optax.scale_by_schedule(lambda count: jnp.where(count == 4, jnp.nan, -0.01))


@pytest.mark.parametrize(
    ("make", "xs", "reason"),
    [
        (lambda: gg.guard_anomalous_norms(SGD, history=2), batches(4), "a skip by result[0][1]"),
        (lambda: gg.stabilize(nan_updates(), history=2), batches(), "from the optimizer"),
        (lambda: optax.apply_if_finite(SGD, 9), batches(4), "a skip by result[0][1]"),
        (lambda: optax.chain(gg.track_grad_norms(), optax.zero_nans()), batches(4), "measured"),
        (lambda: gg.stabilize(SGD, rollback=True), batches(4), "a skip"),
    ],
)
@pytest.mark.sweep
def test_a_state_tells_of_a_fault_that_no_other_result_shows(make, xs, reason, tmp_path):
    tx = make()
    captured = looped(without_loss(step_of(tx)), start(tx), xs, tmp_path)
    assert saved_steps(captured, (start(tx), xs[0])) == [4]
    assert reason in " ".join(read_capture(captured.paths[0]).reasons)


@pytest.mark.sweep
def test_a_moment_inside_stabilize_that_overflows(tmp_path):
    def update(grads, state, params=None):
        return grads, jax.tree.map(lambda moment, g: moment + jnp.exp(g), state, grads)

    tx = gg.stabilize(optax.GradientTransformation(optax.tree.zeros_like, update), max_norm=None)
    params = {"w": jnp.ones(2)}
    captured = gg.capture(
        jax.jit(lambda g, state: (params, tx.update(g, state, params)[1])), tmp_path
    )
    state = tx.init(params)
    for value in (1.0, 100.0, 1.0):
        _, state = captured({"w": jnp.full(2, value, jnp.float32)}, state)
    assert [read_capture(path).call for path in captured.paths] == [2]


@pytest.mark.sweep
def test_a_guard_inside_a_stream(tmp_path):
    with gg.writers.JsonlWriter(tmp_path / "run.jsonl") as writer:
        tx = gg.writers.stream(gg.guard_anomalous_norms(SGD), writer)
        captured = scanned(without_loss(step_of(tx)), start(tx), batches(2), tmp_path)
    assert saved_steps(captured, (start(tx), jnp.zeros(2))) == [2]
    assert len(gg.load_history(tmp_path / "run.jsonl")) == 6


def test_a_skip_counts_once_even_if_more_updates_follow_or_none(tmp_path):
    guard, old = gg.guard_model_state(max_norm=None), {"mean": jnp.zeros(2)}

    def step(state, x):
        def update(guard_state):
            means = jnp.stack([jnp.sqrt(x), jnp.ones(2)])
            each = lambda s, mean: (guard.update({"mean": mean}, s, old)[1], None)  # noqa: E731
            return lax.scan(each, guard_state, means)[0]

        return {"stats": lax.cond(x[0] < 4, update, lambda s: s, state["stats"])}, None

    state = {"stats": guard.init(old)}
    captured = looped(step, state, batches(2), tmp_path)
    assert saved_steps(captured, (state, jnp.zeros(2))) == [2]


@both
def test_a_nan_that_stays_in_the_params_is_saved_once(run, tmp_path):
    tx = optax.chain(gg.track_grad_norms(), SGD)
    captured = run(step_of(tx), start(tx), batches(1), tmp_path)
    assert saved_steps(captured, (start(tx), jnp.zeros(2))) == [1]


def carrying(state, x):
    ring = jnp.roll(state["ring"], 1).at[0].set(x[0])
    new = {"ring": ring, "bounds": state["bounds"] * 2, "stale": state["stale"] + 1}
    return new, {"loss": jnp.sqrt(x).sum(), "bounds": new["bounds"] + 1}


CARRIED = {"ring": jnp.full(8, jnp.nan), "bounds": jnp.array([0, jnp.inf]), "stale": jnp.nan}


@both
@pytest.mark.parametrize("bad", [pytest.param((), marks=pytest.mark.sweep), (2, 3)])
def test_old_values_neither_count_nor_hide_a_new_one(run, bad, tmp_path):
    captured = run(carrying, CARRIED, batches(*bad), tmp_path / "new")
    assert saved_steps(captured, (CARRIED, jnp.zeros(2))) == list(bad)
    assert (tmp_path / "new").exists() == bool(bad)


@pytest.mark.sweep
def test_the_check_of_an_accelerator_agrees(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "on_one_cpu", lambda: False)
    captured = looped(carrying, CARRIED, batches(2), tmp_path)
    assert saved_steps(captured, (CARRIED, jnp.zeros(2))) == [2]


@both
@pytest.mark.sweep
def test_a_second_nan_in_a_spoiled_leaf_is_new(run, tmp_path):
    def step(w, x):
        return w.at[x[0].astype(int)].add(jnp.sqrt(x[1])), None

    captured = run(step, jnp.zeros(8), batches(1, 4), tmp_path)
    assert saved_steps(captured, (jnp.zeros(8), jnp.zeros(2))) == [1, 4]


@pytest.mark.sweep
def test_a_kept_nan_does_not_hide_a_later_one_in_a_metric(tmp_path):
    def step(state, x):
        kept = jnp.where(x[0] == 1, jnp.nan, state["kept"])
        return {"kept": kept}, jnp.sqrt(x[1])

    state = {"kept": jnp.zeros(3)}
    captured = looped(step, state, batches(4), tmp_path)
    assert saved_steps(captured, (state, jnp.zeros(2))) == [0, 4]


def test_a_batch_with_the_shape_of_the_params_is_not_their_old_value(tmp_path):
    captured = gg.capture(lambda params, grads: (0.0, {"w": params["w"] - grads["w"]}), tmp_path)
    captured({"w": jnp.ones(2)}, {"w": jnp.array([jnp.nan, 0])})
    assert len(captured.paths) == 1


def test_a_best_loss_of_inf_beside_the_loss(tmp_path):
    captured = gg.capture(lambda best, x: (jnp.sqrt(x).sum(), best + 0), tmp_path)
    for x in batches(2):
        captured(jnp.float32(jnp.inf), x)
    assert saved_steps(captured, (0.0, jnp.zeros(2))) == [2]


@pytest.mark.sweep
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "make",
    [
        optax.lbfgs,
        lambda: optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(5, store_grad=True)),
        lambda: optax.chain(SGD, optax.contrib.reduce_on_plateau()),
        lambda: gg.stabilize(optax.MultiSteps(SGD, 2), history=3, rollback=True),
        lambda: optax.chain(gg.track_grad_stats(), gg.track_grad_norms(history=2), SGD),
    ],
)
def test_the_placeholders_of_a_healthy_optimizer_are_no_fault(make, tmp_path):
    tx = make()

    def step(state, x):
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
        extra = {"value": loss, "grad": grads, "value_fn": lambda p: loss_fn(p, x)}
        updates, opt_state = tx.update(grads, opt_state, params, **extra)
        return (optax.apply_updates(params, updates), opt_state), loss

    assert not scanned(step, start(tx), batches(), tmp_path).paths


def test_large_finite_values_are_healthy(tmp_path):
    captured = gg.capture(lambda x: x * 1, tmp_path)
    captured(jnp.full(4, 3e38))
    assert not captured.paths


@both
def test_a_run_that_only_fails_stops_at_the_limit(run, tmp_path):
    tx = optax.apply_if_finite(SGD, 99)
    captured = run(step_of(tx), start(tx), batches(*range(6)), tmp_path)
    assert saved_steps(captured, (start(tx), jnp.zeros(2))) == [0, 1, 2]


@both
def test_a_metric_that_is_always_nan_leaves_room_for_the_step_that_does_harm(run, tmp_path):
    def step(w, x):
        return w - jnp.sqrt(x), {"returns": jnp.where(x > 99, x, jnp.nan)}

    xs = jnp.array([1.0, 2, 3, 4, 5, -6, -7, 8])
    captured = run(step, jnp.ones(3), xs, tmp_path)
    saved = [gg.load_capture(path, (jnp.ones(3), xs[0]))[1] for path in captured.paths]
    assert (saved, sorted(tmp_path.iterdir())) == ([1, 2, -6], list(captured.paths))
    assert "placeholder" in captured.explain().hint and "explain(2)" in captured.explain().hint
    assert captured.explain(2).operands == (-6,)


def test_a_new_kind_goes_over_the_limit_where_no_capture_is_a_repeat(tmp_path):
    def step(w, x):
        return w - jnp.sqrt(x + 2), {"first": 1 / x, "second": 1 / (x + 1)}

    xs = jnp.array([0.0, -1, 0, -3, -4])
    captured = looped(step, jnp.ones(3), xs, tmp_path, limit=2)
    saved = [gg.load_capture(path, (jnp.ones(3), xs[0]))[1] for path in captured.paths]
    assert saved == [0, -1, -3]


def test_many_kinds_do_not_fill_the_disk_and_the_latest_is_saved(tmp_path):
    captured = gg.capture(lambda i: [np.nan if i == j else 0.0 for j in range(20)], tmp_path)
    for i in range(20):
        captured(i)
    assert [gg.load_capture(path, (0,))[0] for path in captured.paths] == [*range(12), 19]


MILD, PARTLY_NAN, ALL_NAN = [np.inf, 1], [np.nan, np.inf], [np.nan, np.nan]
GOOD, SPIKE = [1, 1], [1e6, 1]
GUARD = gg.guard_anomalous_norms(SGD, max_norm=100.0, action="skip_step")


@jax.jit
def guarded(state, x):
    return GUARD.update({"a": x[0], "b": x[1]}, state, value=x[2])[1], None


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize(
    ("routine", "real", "loss"),
    [
        ([GOOD, MILD] * 4, PARTLY_NAN, 1),
        ([GOOD, PARTLY_NAN] * 4, ALL_NAN, 1),
        ([ALL_NAN] * 7 + [GOOD], ALL_NAN, 1),
        ([GOOD, ALL_NAN] * 4, ALL_NAN, np.nan),
        ([GOOD, MILD] * 4, SPIKE, 1),
    ],
    ids=["NaN after Inf", "in every leaf", "after the start", "with a bad loss", "a finite spike"],
)
def test_routine_overflows_leave_room_for_another_kind(routine, real, loss, limit, tmp_path):
    xs = np.float32([*([*x, 1] for x in routine), [*real, loss], [*routine[1], 1]])
    captured = gg.capture(lambda *args: guarded(*args), tmp_path, limit=limit)
    loop(captured, GUARD.init({"a": xs[0, 0], "b": xs[0, 1]}), xs)
    calls = [read_capture(path).call for path in captured.paths]
    assert 9 in calls and calls[0] <= 2
    assert len(calls) <= 3


def test_in_a_compiled_run_too_a_real_nan_is_saved_after_overflows(tmp_path):
    xs = np.float32([[*x, 1] for x in [GOOD, *[MILD] * 5, ALL_NAN, MILD]])
    state = GUARD.init({"a": xs[0, 0], "b": xs[0, 1]})
    captured = scanned(guarded, state, xs, tmp_path)
    saved = [gg.load_capture(path, (state, xs[0]))[0].steps_seen for path in captured.paths]
    assert saved == [1, 2, 6]


def test_no_arguments_go_to_the_host_after_the_limit(tmp_path):
    captured, sent = gg.capture(lambda _, x: (None, jnp.log(x)), tmp_path, limit=2), []
    saver = captured._caller.saver
    save = saver.save
    saver.save = lambda *args: sent.append(save(*args))
    lax.scan(captured, None, -jnp.ones(9))
    assert len(captured.paths) == len(sent) == 2
