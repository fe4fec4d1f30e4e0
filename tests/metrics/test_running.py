import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_gradguard.metrics import MetricsTracker


def test_running_means_agree_with_numpy():
    tracker, values = MetricsTracker(), np.random.default_rng(0).random((20, 2))
    for step, (loss, accuracy) in enumerate(values, 1):
        assert tracker.update(loss, accuracy, step) == pytest.approx(values[:step].mean(0))


@pytest.mark.parametrize("missing", [None, math.nan, math.inf])
def test_without_an_accuracy_the_loss_comes_alone(missing):
    tracker = MetricsTracker()
    tracker.update(1.0, 0.25, 1)
    assert tracker.update(2.0, missing, 2) == 1.5
    assert tracker.update(6.0, 0.75, 3) == (3, 0.5)


def test_bad_losses_are_counted_and_left_out():
    tracker = MetricsTracker()
    assert math.isnan(tracker.update(math.nan, None, 7))
    assert [tracker.update(loss) for loss in (2.0, -math.inf, 4.0)] == [2, 2, 3]
    assert (tracker.nonfinite_losses, tracker.first_nonfinite_step, tracker.step) == (2, 7, 10)


def test_reset_forgets_everything():
    tracker = MetricsTracker()
    tracker.update(9.0, 1.0, 1)
    tracker.update(math.nan, 1.0, 2)
    tracker.reset(100)
    assert tracker.update(2.0, 0.5, 150) == (2, 0.5)
    assert (tracker.start_step, tracker.nonfinite_losses) == (100, 0)
    assert tracker.first_nonfinite_step is None


def test_arrays_are_averaged_in_float64():
    loss = jnp.array([256, 1], jnp.bfloat16)
    found = MetricsTracker().update(loss, np.array([True, False]), jnp.array(3))
    assert found == (128.5, 0.5)
    assert {type(x) for x in found} == {float}


@pytest.mark.parametrize("bad", ["0.5", {"a": 1.0}, 1j, np.zeros(0)], ids=repr)
def test_a_bad_value_is_named_and_changes_nothing(bad):
    tracker = MetricsTracker()
    with pytest.raises(TypeError, match="`accuracy` must be a real number"):
        tracker.update(5.0, bad)
    assert (tracker.update(1.0), tracker.step) == (1, 1)


def test_it_is_refused_under_jit():
    with pytest.raises(TypeError, match="`loss` is traced"):
        jax.jit(MetricsTracker().update)(1.0)
