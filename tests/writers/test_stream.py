import functools
import warnings

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from optax_gradguard.writers import JsonlWriter, stream
from tests.capture.steps import without_cpu_backend
from tests.support import ROOT, assert_same_bits

STEPS = np.arange(1, 26, dtype=np.float32)
TRACKER = gg.track_grad_norms()
pytestmark = pytest.mark.usefixtures("quick_compiles")


def guard(history=0):
    return gg.guard_anomalous_norms(optax.sgd(0.1, momentum=0.9), max_norm=100.0, history=history)


@functools.partial(jax.jit, static_argnums=0)
def scan(tx, norms):
    def step(state, norm):
        updates, state = tx.update({"w": norm}, state, value=jnp.nan_to_num(norm) / 2)
        return state, updates

    return jax.lax.scan(step, tx.init({"w": jnp.zeros(())}), norms)


def test_a_scanned_run_logs_every_step_and_trains_as_it_would(log):
    with JsonlWriter(log) as writer:
        state, updates = scan(stream(guard(), writer), STEPS)
    plain_state, plain_updates = scan(guard(), STEPS)
    assert_same_bits((state.inner_state, updates), (plain_state, plain_updates))
    assert gg.read_reports(state) == gg.read_reports(plain_state)
    history = gg.load_history(log)
    assert history.norms.ravel().tolist() == history.steps.tolist() == STEPS.tolist()
    assert history.losses.tolist() == (STEPS / 2).tolist()


def test_the_last_steps_wait_for_a_write_of_the_state(log):
    with JsonlWriter(log) as writer:
        state, _ = jax.block_until_ready(scan(stream(guard(10), writer, every=10), STEPS))
        jax.effects_barrier()
        assert gg.load_history(log).steps.tolist() == list(range(1, 21))
        writer.write({"anywhere": state})
    assert gg.load_history(log).losses.tolist() == (STEPS / 2).tolist()


def test_a_fault_is_written_when_it_begins_and_not_at_each_of_its_steps(log):
    with JsonlWriter(log) as writer:
        scan(stream(guard(), writer, every=10), np.where(STEPS >= 22, np.nan, STEPS))
    assert gg.load_history(log).steps.tolist() == [10, 20, 22]
    assert gg.diagnose(log).findings[0].step == 22


@pytest.mark.parametrize("batch", [pytest.param((3,), marks=pytest.mark.sweep), (3, 1)])
def test_each_member_under_vmap_is_a_source_and_the_host_is_called_rarely(log, batch, monkeypatch):
    norms = np.stack([STEPS, np.where(STEPS == 7, np.nan, STEPS), 2 * STEPS]).reshape(*batch, -1)
    with JsonlWriter(log) as writer:
        calls, write = [], writer._write
        monkeypatch.setattr(writer, "_write", lambda batches: calls.append(0) or write(batches))
        tx = stream(guard(5), writer, every=5)
        run = jax.vmap(lambda norms: scan(tx, norms))
        jax.jit(jax.vmap(run) if len(batch) > 1 else run)(norms)
    assert len(calls) == 6
    for member in np.ndindex(batch):
        np.testing.assert_array_equal(
            gg.load_history(log, index=member).norms.ravel(), norms[member]
        )
    (finding,) = (x for x in gg.diagnose(log).findings if x.code == "nonfinite")
    assert (finding.step, finding.source[:8]) == (7, "member 1")


@pytest.mark.parametrize("kept", [0, 1], ids=["state", "updates"])
def test_closing_waits_for_a_run_that_keeps_only_part_of_its_results_and_drops_them(log, kept):
    with JsonlWriter(log) as writer:
        tx = stream(TRACKER, writer, every=500)
        run = jax.jit(lambda norms: scan(tx, norms)[kept])
        for steps in (1, 2):
            run(steps * jnp.ones(50_000))
    assert gg.load_history(log).norms.ravel().tolist() == [2] * 100


def test_a_stored_state_of_format_1_opens_and_resumes(log):
    """Every release must pass this. Never write the fixture anew: add one for a new format."""
    data = (ROOT / "tests/fixtures/stream_v1.msgpack").read_bytes()
    with JsonlWriter(log) as writer:
        tx = stream(gg.track_grad_norms(history=4), writer, every=4, source="critic")
        state = flax.serialization.from_bytes(tx.init({"w": jnp.zeros(())}), data)
        assert gg.read_report(flax.serialization.msgpack_restore(data)).step == 3
        jax.block_until_ready(jax.jit(tx.update)({"w": jnp.float32(4)}, state, value=40.0))
    assert gg.load_history(log, source="critic").losses.tolist() == [10, 20, 30, 40]


def test_two_streams_share_a_writer(log):
    with JsonlWriter(log) as writer:
        for scale, source in [(1, None), (2, None), (3, "critic")]:
            scan(stream(TRACKER, writer, source=source), scale * STEPS[:4])
    firsts = [gg.load_history(log, source=x).norms[0, 0] for x in (None, "stream 2", "critic")]
    assert firsts == [1, 2, 3]


def test_a_derivative_can_be_taken_through_it(log):
    with JsonlWriter(log) as writer:
        tx = stream(optax.chain(TRACKER, optax.sgd(0.1)), writer)
        slope = jax.grad(lambda norms: scan(tx, norms)[1]["w"][0])(STEPS[:2])
    assert slope.tolist() == pytest.approx([-0.1, 0])


@pytest.mark.parametrize("action", ["always", "error"])
def test_any_failed_write_warns_once_and_the_training_goes_on(log, action, monkeypatch, capsys):
    with JsonlWriter(log) as writer, warnings.catch_warnings(record=True, action=action) as caught:
        monkeypatch.setattr(writer, "_write", lambda batches: {}["lost"])
        state, _ = jax.block_until_ready(scan(stream(TRACKER, writer), STEPS))
        jax.effects_barrier()
    (message,) = [str(x.message) for x in caught] + capsys.readouterr().err.splitlines()
    assert "could not write, and trains on (KeyError" in message
    assert gg.read_report(state).step == 25


def test_without_a_cpu_backend_it_says_so_before_a_step_runs(log, monkeypatch):
    without_cpu_backend(monkeypatch)
    with JsonlWriter(log) as writer, pytest.raises(RuntimeError, match="JAX_PLATFORMS=cuda,cpu"):
        stream(TRACKER, writer).init(0.0)


def test_bad_arguments_are_refused_before_a_step_runs(log):
    writer = JsonlWriter(log)
    with pytest.raises(TypeError, match="`writer` must be"):
        stream(guard(), str(log))
    with pytest.raises(ValueError, match="`every` must be 1 or more"):
        stream(guard(), writer, every=0)
    with pytest.raises(ValueError, match="`tx` holds no tracker or guard"):
        stream(optax.adam(0.1), writer).init(jnp.ones(2))
    tx = stream(TRACKER, writer)
    with pytest.raises(TypeError, match=r"_replace\(inner_state=state\)"):
        jax.eval_shape(lambda x: tx.update(x, TRACKER.init(x)), STEPS)
    with pytest.raises(ValueError, match="`value` must be the loss"):
        jax.eval_shape(lambda x: tx.update(x, tx.init(x), value=x), STEPS)
