import numpy as np

from optax_gradguard._views.thinning import thin_grid, thin_line, thin_marks
from tests.writers.runs import history_of


def test_a_short_curve_is_kept_whole_but_for_its_gaps():
    assert thin_line(np.array([1, np.nan, 2, np.inf, 3])).tolist() == [0, 2, 4]


def test_a_long_curve_keeps_every_spike_even_beside_a_larger_one():
    rng = np.random.default_rng(0)
    values = np.linspace(9, 2, 200_000) + rng.normal(0, 0.01, 200_000)
    spikes = np.append(rng.choice(200_000, 3000, replace=False), [5003, 5005, 5007])
    values[spikes] += rng.choice([-1, 0.5, 10, 1e6], len(spikes))
    values[77] = 1e9
    kept = thin_line(values)
    assert len(kept) < 15_000
    assert {0, 76, 77, 78, 199_999, *spikes.tolist()} <= set(kept.tolist())


def test_a_flat_curve_keeps_its_one_spike():
    values = np.ones(100_000)
    values[54_321] = 1.001
    assert 54_321 in thin_line(values)


def test_the_grid_keeps_each_peak_with_its_bound_and_every_verdict():
    norms = np.random.default_rng(0).uniform(1, 2, (10_001, 3))
    norms[5000:5003, 1] = [np.nan, 70, 0]
    norms[-1, 2] = 9
    bounds = np.broadcast_to(np.arange(1.0, 10_002)[:, None], norms.shape)
    history = history_of(norms, bounds=bounds)
    grid = thin_grid(history)
    assert grid.norms.shape == (3, 800)
    assert [1, *(grid.last_steps + 1)] == [*grid.first_steps, 10_002]
    for i, (first, last) in enumerate(zip(grid.first_steps, grid.last_steps, strict=True)):
        block = history.norms[first - 1 : last]
        assert grid.norms[:, i].tolist() == np.nanmax(block, axis=0).tolist()
        assert grid.bounds[:, i].tolist() == (first + np.nanargmax(block, axis=0)).tolist()
    assert np.bitwise_or.reduce(grid.verdicts, axis=1).tolist() == [0, 0b1110, 0]


def test_a_lone_event_is_kept_beside_a_flood():
    marks = np.arange(100_000) >= 50_000
    marks[123] = True
    kept = thin_marks(marks)
    assert len(kept) <= 4000
    assert marks[kept].all()
    assert {123, 50_000, 99_999} <= set(kept.tolist())
