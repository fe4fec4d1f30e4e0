import io
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from optax_gradguard._storage import event_files
from optax_gradguard.writers import TensorBoardWriter
from tests.writers.runs import HOSTILE, NORMS, history_of, report, ring, states, statistics_of

storage = pytest.importorskip("tensorboardX.record_writer")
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


@pytest.mark.parametrize("last_step", [60, 70], ids=["clean", "killed later"])
def test_a_resume_with_a_long_ring_keeps_the_earlier_losses(tmp_path, last_step, monkeypatch):
    monkeypatch.setattr(event_files, "_FULL_FILE_BYTES", 5000)

    def train(ends):
        with TensorBoardWriter(tmp_path) as writer:
            for end in ends:
                steps = np.arange(max(end - 49, 1), end + 1)
                history = history_of(steps[:, None] / 100, first_step=steps[0])
                writer.write(history, loss=steps[-10:])

    train(range(10, last_step + 1, 10))
    train(range(70, 121, 10))
    assert series(tmp_path, "loss") == [(step, step) for step in range(1, 121)]
    assert [step for step, _ in series(tmp_path, "grad/norm/leaf0")] == list(range(1, 121))


def test_a_resume_reads_only_the_files_that_it_needs_and_outlives_a_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "_FULL_FILE_BYTES", 1000)
    write(tmp_path, history_of(np.ones((98, 1))))
    files, opened = sorted(tmp_path.iterdir()), []
    files[-1].write_bytes(files[-1].read_bytes()[:-9])
    read_file = event_files.EventFolder._read
    monkeypatch.setattr(
        event_files.EventFolder, "_read", lambda *x: opened.append(x[1]) or read_file(*x)
    )
    write(tmp_path, history_of(np.ones((5, 1)), first_step=96))
    assert len(opened) <= 2 < len(files)
    assert series(tmp_path, "grad/norm/leaf0") == [(step, 1) for step in range(1, 101)]


def test_a_full_disk_is_an_error_at_each_write_and_the_run_goes_on_after_it(tmp_path, disk_of):
    with TensorBoardWriter(tmp_path) as writer:
        writer.write(history_of([[1]]))
        for step in range(2, 30):
            with disk_of(60), pytest.raises(OSError, match=r"too large.*tfevents"):
                writer.write(history_of([[1]], first_step=step))
        writer.write(history_of([[3]], first_step=30))
        assert series(tmp_path, "grad/norm/leaf0") == [(1, 1), (30, 3)]
    assert len(list(tmp_path.iterdir())) <= 3


def test_a_bucket_gets_all_events_in_few_uploads(tmp_path, monkeypatch):
    uploads = []

    class Bucket(io.BytesIO):
        directory_check = staticmethod(len)
        open = staticmethod(lambda path: Bucket())

        def flush(self):
            uploads.append(self.getvalue())

        def close(self):
            self.flush()

    monkeypatch.setitem(storage.REGISTERED_FACTORIES, "mock", Bucket)
    monkeypatch.setattr(event_files, "_SECONDS_BETWEEN_UPLOADS", float("inf"))
    write("mock://bucket/run", history_of([[1], [2], [3]]))
    (tmp_path / "events.out.tfevents.1").write_bytes(uploads[-1])
    assert series(tmp_path, "grad/norm/leaf0") == [(1, 1), (2, 2), (3, 3)]
    assert len({*uploads}) == 2
    for address in (Path("mock://bucket/run"), "unknown://bucket/run"):
        with pytest.raises(ValueError, match="`logdir` must be on a local or mounted disk"):
            TensorBoardWriter(address)


def test_a_change_of_directory_does_not_move_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with TensorBoardWriter("run") as writer:
        monkeypatch.chdir(tmp_path.parent)
        writer.write(history_of([[1]]))
    assert series(tmp_path / "run", "grad/norm/leaf0") == [(1, 1)]


def test_each_source_and_member_is_a_run_of_its_own(tmp_path):
    sweep = jax.tree.map(lambda *x: jnp.stack(x), states()[1], states()[2])
    write(tmp_path, {"g": states()[3], "seeds": sweep}, loss=0.5)
    assert series(tmp_path / "g", "grad/norm/a") == [(1, 3), (2, 30), (3, 1)]
    assert series(tmp_path / "g", "loss") == [(3, 0.5)]
    assert series(tmp_path / "seeds/member_1", "grad/norm/a") == [(1, 3), (2, 30)]


@pytest.mark.usefixtures("quick_compiles")
def test_a_state_has_the_tags_of_to_scalars_and_its_histograms(tmp_path):
    tx = optax.chain(gg.track_grad_stats(histogram_bins=2), gg.stabilize(optax.sgd(1.0)))
    params = {"w": jnp.array([1.0, 3.0])}
    _, state = jax.jit(lambda x: tx.update(x, tx.init(x), x))(params)
    write(tmp_path, state, state)
    for tag, value in gg.read_report(state).to_scalars().items():
        assert series(tmp_path, tag) == [(1, value)]
    (event,) = read(tmp_path).Histograms("grad/histogram/w")
    assert event.histogram_value.bucket == [1, 1]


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
