import contextlib
import time

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_gradguard as gg


def trace_in(directory):
    (path,) = directory.rglob("*.xplane.pb")
    return path.read_bytes()


def test_calls_once_and_passes_every_keyword_on(tmp_path):
    calls = []

    def function(*args, **kwargs):
        calls.append((args, kwargs))
        return calls

    assert gg.profile_call(tmp_path, function, 1, log_dir=2, function=3) is calls
    assert calls == [((1,), {"log_dir": 2, "function": 3})]
    assert trace_in(tmp_path)


def test_waits_for_arrays_and_effects_before_it_closes_the_trace(tmp_path, monkeypatch):
    events = []

    class Pending:
        def block_until_ready(self):
            events.append("array")

    @contextlib.contextmanager
    def trace(log_dir):
        yield
        events.append("closed")

    @jax.jit
    def slow_effect(x):
        jax.debug.callback(lambda _: time.sleep(0.2) or events.append("effect"), x @ x)

    def function():
        slow_effect(jnp.ones((256, 256)))
        return {"nested": [Pending()], "text": "kept"}

    monkeypatch.setattr(jax.profiler, "trace", trace)
    gg.profile_call(tmp_path, function)
    assert (sorted(events[:2]), events[2:]) == (["array", "effect"], ["closed"])


def test_closes_the_trace_if_the_function_raises(tmp_path):
    with pytest.raises(ZeroDivisionError):
        gg.profile_call(tmp_path / "first", lambda: 1 / 0)
    assert trace_in(tmp_path / "first")
    assert gg.profile_call(str(tmp_path / "second"), int, "7") == 7


def test_wrong_arguments_start_no_trace(tmp_path):
    with pytest.raises(TypeError, match="`function` must be callable"):
        gg.profile_call(tmp_path, jnp.ones(2))
    with pytest.raises(TypeError, match="`log_dir`"):
        gg.profile_call(None, print)
    with pytest.raises(ValueError, match="`log_dir` must be on a local"):
        gg.profile_call(type(tmp_path)("gs://bucket/traces"), print)
    assert not list(tmp_path.iterdir())


def test_the_transformations_show_under_named_scopes(tmp_path):
    tx = optax.chain(gg.track_grad_stats(), gg.guard_anomalous_norms(optax.sgd(0.1)))
    grads = {"w": jnp.ones(3)}
    state = tx.init(grads)
    step = jax.jit(tx.update).lower(grads, state).compile()
    gg.profile_call(tmp_path, step, grads, state)
    trace = trace_in(tmp_path)
    for scope in "measure", "judge", "act", "record", "stats":
        assert f"gradguard_{scope}".encode() in trace
