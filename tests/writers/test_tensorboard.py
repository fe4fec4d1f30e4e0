import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg
from optax_gradguard.writers import TensorBoardWriter
from tests.writers.runs import HOSTILE, NORMS, history_of, report, ring, statistics_of

pytest.importorskip("tensorboardX")
reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def read(folder):
    return reader.EventAccumulator(str(folder), {reader.HISTOGRAMS: 0}).Reload()


def series(folder, tag):
    return [(event.step, event.value) for event in read(folder).Scalars(tag)]


def write(folder, *items, **scalars):
    with TensorBoardWriter(folder) as writer:
        for item in items:
            writer.write(item, **scalars)


def test_a_report_has_the_tags_and_values_of_to_scalars(tmp_path):
    with TensorBoardWriter(tmp_path / "new/run", prefix="train/grad") as writer:
        writer.write(report(0), rate=0.5)
        writer.write(report(5), loss=jnp.float32(0.25))
    events = read(tmp_path / "new/run")
    found = {
        tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    expected = {tag: [(5, x)] for tag, x in report(5).to_scalars("train/grad").items()}
    np.testing.assert_equal(found, expected | {"loss": [(5, 0.25)], "rate": [(0, 0.5)]})


def test_overlapping_rings_write_each_step_once_with_nan_and_inf_apart(tmp_path):
    write(tmp_path, ring(3), ring(5), ring(5), ring(8))
    for column, name in enumerate("ab"):
        expected = list(enumerate(NORMS[:, column].tolist(), start=1))
        np.testing.assert_array_equal(series(tmp_path, f"grad/norm/{name}"), expected)
    assert [step for step, x in series(tmp_path, "grad/skipped") if x] == [4, 5]
    assert [step for step, x in series(tmp_path, "grad/num_exploding") if x] == [2]


def test_after_a_resume_the_later_record_wins(tmp_path):
    write(tmp_path, history_of([[1], [2], [3]]))
    write(tmp_path, history_of([[7], [8]], first_step=3))
    assert series(tmp_path, "grad/norm/leaf0") == [(1, 1), (2, 2), (3, 7), (4, 8)]


def test_after_going_back_the_later_record_wins(tmp_path):
    write(tmp_path, history_of([[1], [2], [3]]), history_of([[5]], first_step=2))
    assert series(tmp_path, "grad/norm/leaf0") == [(1, 1), (2, 5)]


def test_statistics_are_written_beside_the_norms(tmp_path):
    write(tmp_path, history_of([[1], [2]]), statistics_of([[0.25], [0.5]]))
    assert series(tmp_path, "grad/norm/leaf0") == [(1, 1), (2, 2)]
    assert series(tmp_path, "grad/vanishing_frac/leaf0") == [(1, 0.25), (2, 0.5)]


def test_paths_that_look_alike_keep_apart(tmp_path):
    write(tmp_path, history_of([[1, 2, 3]], ["['a']['b']", "['a.b']", HOSTILE]))
    tags = [tag for tag in read(tmp_path).Tags()["scalars"] if tag.startswith("grad/norm/")]
    assert sorted(series(tmp_path, tag)[0][1] for tag in tags) == [1, 2, 3]


def test_histograms_match_numpy(tmp_path):
    values = np.array([-2, -1, 0.5, 0.5, 6], np.float32)
    histogram = gg.metrics.MetricsHistogram.from_array(np.append(values, np.float32("nan")), 4)
    write(tmp_path, report(3), **{"w/histogram": histogram})
    (event,) = read(tmp_path).Histograms("w/histogram")
    found, (counts, edges) = event.histogram_value, np.histogram(values, 4)
    assert (event.step, found.bucket, found.bucket_limit) == (3, list(counts), list(edges[1:]))
    assert (found.min, found.max, found.num, found.sum, found.sum_squares) == (-2, 6, 5, 4, 41.5)
    with pytest.raises(ValueError, match="`w` is a batch of histograms"):
        write(tmp_path, report(3), w=jax.tree.map(lambda x: np.stack([x, x]), histogram))


def test_bad_arguments_are_refused_at_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="`logdir` must be a folder"):
        TensorBoardWriter(tmp_path / "file")
    with pytest.raises(TypeError, match="`logdir`"):
        TensorBoardWriter(None)
    with pytest.raises(ValueError, match="`prefix`"):
        TensorBoardWriter(tmp_path, prefix="a b")
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"\[tensorboard\]"):
        TensorBoardWriter(tmp_path)
