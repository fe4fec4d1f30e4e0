import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg
from optax_gradguard.metrics import LossMetrics, StepMetrics, _steps

pytestmark = pytest.mark.usefixtures("quick_compiles")

SETTINGS = {
    "metrics": LossMetrics(2.0),
    "current_step": 10,
    "epoch": 1,
    "flops_per_token": 5e9,
    "extra_flops_per_token": 1e9,
    "batch_size": 8,
    "seq_length": 125,
    "learning_rate": 1e-8,
}


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_steps, "time", clock)
    return clock


def calculate(meter=None, **changes):
    return (meter or StepMetrics()).calculate(**SETTINGS | changes)


def test_every_value_is_the_one_worked_out_on_paper(clock):
    meter = StepMetrics(peak_flops=48e12)
    clock.now = 7
    meter.start_step()
    clock.now = 7.5
    values = calculate(meter, metrics=LossMetrics(2.0, 0.25, {"z": {"a": 3}}), own=4, gone=None)
    assert {type(x) for x in values.values()} == {float}
    assert values == {
        "loss": 2,
        "perplexity": math.exp(2),
        "accuracy": 0.25,
        "step": 10,
        "epoch": 1,
        "learning_rate": 1e-8,
        "step_time": 0.5,
        "total_time": 7.5,
        "tokens_per_second": 2000,
        "samples_per_second": 16,
        "tokens_seen": 10_000,
        "tflops_per_second": 12,
        "mfu": 0.25,
        "z/a": 3,
        "own": 4,
    }


def test_what_is_unknown_is_left_out():
    assert not calculate().keys() & {"accuracy", "mfu", "grad/global_norm"}


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_mode_prefixes_every_key(mode):
    assert list(calculate(mode=mode, own=1)) == [f"{mode}/{key}" for key in calculate(own=1)]


def test_it_waits_for_the_device_before_it_reads_the_clock(clock):
    class Pending(float):
        def block_until_ready(self):
            clock.now += self

    meter = StepMetrics()
    meter.start_step(wait_for=Pending(100))
    assert calculate(meter, metrics=LossMetrics(Pending(2)), own=Pending(1))["step_time"] == 3


def test_without_start_step_the_clock_runs_from_the_last_step(clock):
    meter = StepMetrics()
    assert math.isfinite(calculate(meter)["tokens_per_second"])
    for clock.now, seconds in [(5, 5), (7, 2)]:
        assert calculate(meter)["step_time"] == seconds


def test_tokens_seen_follows_a_growing_batch_and_keeps_the_modes_apart():
    meter = StepMetrics()
    calculate(meter, mode="train")
    assert calculate(meter, mode="eval", current_step=1)["eval/tokens_seen"] == 1000
    later = calculate(meter, mode="train", current_step=12, batch_size=16)
    assert later["train/tokens_seen"] == 14_000


def test_a_record_from_a_mapped_step_is_averaged():
    record = jax.jit(jax.vmap(lambda x: LossMetrics(x, x / 4, {"z": -x})))(jnp.array([1.0, 3.0]))
    values = calculate(metrics=record, learning_rate=np.array([0.5, 0.5]))
    assert [values[key] for key in ("loss", "accuracy", "z", "learning_rate")] == [2, 0.5, -2, 0.5]


def test_a_diverged_loss_is_no_error():
    assert calculate(metrics=LossMetrics(1e4))["perplexity"] == math.inf
    assert math.isnan(calculate(metrics=LossMetrics(math.nan))["perplexity"])


def test_performance_mode_keeps_the_totals_of_a_report():
    tx, grads = gg.track_grad_norms(), {"w": np.float32([3, 4])}
    report = gg.read_report(jax.jit(tx.update)(grads, jax.jit(tx.init)(grads))[1])
    full = calculate(report=report)
    short = calculate(StepMetrics(performance_mode=True), report=report)
    assert (full["grad/norm/w"], short["grad/global_norm"]) == pytest.approx((5, 5))
    assert full.keys() - short.keys() == {"grad/norm/w"}


@pytest.mark.parametrize(
    "bad",
    [
        {"metrics": 2.0},
        {"mode": "test"},
        {"batch_size": 0},
        {"seq_length": 1.5},
        {"flops_per_token": -1},
        {"learning_rate": abs},
        {"report": {}},
        {"note": "text"},
        {"performance_mode": True},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_bad_arguments_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}`"):
        calculate(**bad)


def test_no_value_overwrites_another():
    with pytest.raises(ValueError, match="Two values are called 'loss'"):
        calculate(loss=1.0)
