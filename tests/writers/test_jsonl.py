import json
import warnings

import hypothesis
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_gradguard as gg
from optax_gradguard._storage import encoding
from optax_gradguard.writers import JsonlWriter
from tests.writers.runs import (
    HEADER,
    NORMS,
    assert_same_history,
    history_of,
    report,
    ring,
    statistics_of,
    write,
)


def records(log):
    lines = log.read_text(encoding="ascii").splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def written_steps(log):
    return [record["step"] for record in records(log) if "norms" in record]


def test_reports_come_back_with_nan_and_inf_apart(log):
    with JsonlWriter(log) as writer:
        for step in range(1, 9):
            writer.write(report(step), loss=jnp.float32(step / 4), unknown=None)
    history = gg.load_history(log)
    assert history.paths == ("['a']", "['b']")
    np.testing.assert_array_equal(history.norms, NORMS, strict=True)
    assert history.steps[history.skipped].tolist() == [4, 5]
    assert np.argwhere(history.exploding).tolist() == [[1, 0]]
    assert np.argwhere(history.vanishing).tolist() == [[5, 0]]
    assert np.argwhere(history.nonfinite).tolist() == [[3, 0], [4, 1]]
    assert (history.bounds == 10).all()
    assert list(history.scalars) == ["loss"]
    assert history.losses.tolist() == [step / 4 for step in range(1, 9)]
    assert records(log)[0]["version"] == 2
    assert [records(log)[step]["norms"] for step in (4, 5)] == [["NaN", 2], [1, "Infinity"]]


@st.composite
def histories(draw):
    paths = draw(st.lists(st.text(max_size=6), min_size=1, max_size=3, unique=True))
    steps = sorted(draw(st.sets(st.integers(0, 2**40), min_size=1, max_size=4)))
    dtype, shape = draw(st.sampled_from([np.float32, np.float64])), (len(steps), len(paths))
    finite = hnp.from_dtype(np.dtype(dtype), allow_nan=False)
    return gg.History(
        steps=np.array(steps),
        paths=tuple(paths),
        norms=draw(hnp.arrays(dtype, shape)),
        verdicts=draw(hnp.arrays(np.uint8, shape, elements=st.integers(0, 3))),
        global_norm=draw(hnp.arrays(dtype, len(steps))),
        skipped=draw(hnp.arrays(bool, len(steps))),
        bounds=draw(hnp.arrays(dtype, shape)),
        mean_abs=draw(st.none() | hnp.arrays(dtype, shape, elements=finite)),
        scalars={draw(st.text(max_size=6)): draw(hnp.arrays(dtype, len(steps), elements=finite))},
        stacked=frozenset(draw(st.sets(st.sampled_from(paths)))),
    )


@hypothesis.settings(max_examples=40)
@hypothesis.given(histories())
def test_any_history_comes_back_exactly_from_strict_json(tmp_path_factory, history):
    log = write(tmp_path_factory.mktemp("logs") / "run.jsonl", history)
    assert written_steps(log) == history.steps.tolist()
    assert_same_history(gg.load_history(log), history)


def test_float64_after_float32_keeps_both_exact(log):
    later = history_of([[1e300]], first_step=2, dtype=np.float64)
    write(log, history_of([[0.1]]), later)
    assert gg.load_history(log).norms.tolist() == [[float(np.float32(0.1))], [1e300]]


def test_overlapping_rings_and_reports_write_each_step_once(log):
    write(log, ring(0), ring(2), report(3), ring(3), ring(5), ring(5), ring(8), report(8))
    assert written_steps(log) == list(range(1, 9))
    np.testing.assert_array_equal(gg.load_history(log).norms, NORMS)


def test_a_number_goes_to_the_newest_step_and_a_vector_to_the_newest_steps(log):
    with JsonlWriter(log) as writer:
        writer.write(ring(4), loss=jnp.array([3.0, 4.0]), rate=0.5)
        writer.write(ring(4), accuracy=np.True_, step=7, self=jnp.bfloat16(2))
    nan = np.nan
    np.testing.assert_equal(
        dict(gg.load_history(log).scalars),
        {
            "loss": [nan, nan, 3, 4],
            "rate": [nan, nan, nan, 0.5],
            "accuracy": [nan, nan, nan, 1],
            "step": [nan, nan, nan, 7],
            "self": [nan, nan, nan, 2],
        },
    )


def test_a_resume_appends_and_the_later_record_wins(log):
    write(log, history_of([[1], [2], [3]]), loss=[10, 20, 30])
    before = log.read_bytes()
    write(log, history_of([[2], [7], [8]], first_step=2), loss=80)
    assert log.read_bytes().startswith(before)
    history = gg.load_history(log)
    assert history.norms.ravel().tolist() == [1, 2, 7, 8]
    # Step 2 is the same step, and keeps its loss. The old loss of step 3 was another step's.
    np.testing.assert_array_equal(history.losses, [10, 20, np.nan, 80])


def test_going_back_within_one_writer_writes_the_steps_again(log):
    write(log, history_of([[1], [2], [3]]), history_of([[1], [5], [3]]))
    assert written_steps(log) == [1, 2, 3, 2, 3]
    assert gg.load_history(log).norms.ravel().tolist() == [1, 5, 3]


def test_steps_left_from_before_going_back_are_kept_and_warned_of(log):
    write(log, history_of([[1], [2], [3]]), history_of([[5]], first_step=2))
    with pytest.warns(UserWarning, match="went back to step 2 .* up to 3"):
        assert gg.load_history(log).norms.ravel().tolist() == [1, 5]
    assert gg.load_history(log, branch=0).norms.ravel().tolist() == [2, 3]


def test_paths_may_change_on_a_resume(log):
    write(log, history_of([[1, 2]], ["a", "b"]))
    write(log, history_of([[3, 4]], ["c", "a"], first_step=2))
    history = gg.load_history(log)
    assert history.paths == ("a", "b", "c")
    np.testing.assert_array_equal(history.norms, [[1, 2, np.nan], [4, np.nan, 3]])
    assert not history.verdicts.any()


@pytest.mark.parametrize("order", [1, -1], ids=["norms first", "statistics first"])
def test_statistics_and_norms_of_one_step_add_up(log, order):
    norms, statistics = history_of([[1, 20], [np.nan, 2]]), statistics_of([[0, 0.1], [1, 0.5]])
    history = gg.load_history(write(log, *[norms, statistics][::order]))
    for name in ("norms", "verdicts", "skipped", "bounds"):
        np.testing.assert_array_equal(getattr(history, name), getattr(norms, name))
    assert history.vanishing_frac.tolist() == [[0, 0.1], [1, 0.5]]


def test_the_window_of_diagnostics_comes_back_and_is_written_once(log):
    tx, diagnostics = gg.track_grad_stats(), gg.GradDiagnostics(verbose=False)
    state, update = tx.init({"w": jnp.ones(3)}), jax.jit(tx.update)
    with JsonlWriter(log) as writer:
        for values in ([1, 0, 2], [np.nan, 0, 0], [0, 0, 0]):
            _, state = update({"w": jnp.array(values, float)}, state)
            diagnostics.update(state, loss=1.0)
            writer.write(diagnostics.history)
    assert len(records(log)) == 4
    assert_same_history(gg.load_history(log), diagnostics.history)


def test_a_cut_at_any_byte_loses_one_line_and_the_run_goes_on(log):
    whole = write(log, history_of([[1], [np.nan], [3]], ['"}{\\']), loss=0.5).read_bytes()
    for size in range(len(whole)):
        log.write_bytes(whole[:size])
        complete = list(range(1, whole[: size + 1].count(b"\n")))
        if complete:
            with warnings.catch_warnings(action="ignore"):
                assert gg.load_history(log).steps.tolist() == complete
        write(log, history_of([[9]], ['"}{\\'], first_step=9))
        assert written_steps(log) == [*complete, 9]


def test_a_line_is_on_disk_before_the_writer_is_closed(log):
    with JsonlWriter(log) as writer:
        writer.write(report(1))
        assert written_steps(log) == [1]


def test_a_write_that_failed_can_be_tried_again(log, monkeypatch):
    with JsonlWriter(log) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(encoding, "LONGEST_LINE", 200)
            with pytest.raises(ValueError, match="longer than the limit"):
                writer.write(ring(2), **{"x" * 200: 1})
        writer.write(ring(2))
    assert gg.load_history(log).steps.tolist() == [1, 2]


def test_folders_are_made_and_a_change_of_directory_does_not_move_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with JsonlWriter("a/b/run.jsonl") as writer:
        monkeypatch.chdir(tmp_path.parent)
        writer.write(report(1))
    assert written_steps(tmp_path / "a/b/run.jsonl") == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"step,loss\n1,2\n", "is not JSON"),
        (b'{"loss": 1}\n', "is not the header"),
        (b'{"loss": ', "stops half way"),
        (HEADER.encode("utf-16"), "not plain UTF-8"),
        (HEADER.replace('"version":1', '"version":3').encode(), "version 3.*Upgrade"),
    ],
)
def test_another_kind_of_file_is_not_appended_to(log, content, message):
    log.write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot append to .*run.jsonl.*{message}"):
        JsonlWriter(log)
    assert log.read_bytes() == content


def test_bad_paths_are_refused_at_once(tmp_path):
    with pytest.raises(IsADirectoryError, match="`path` must be a file"):
        JsonlWriter(tmp_path)
    with pytest.raises(ValueError, match="local or mounted"):
        JsonlWriter("gs://bucket/run.jsonl")
    with pytest.raises(TypeError, match="`path`"):
        JsonlWriter(None)


@pytest.mark.parametrize(
    ("value", "message"),
    [("0.5", "real number"), ({"x": 1}, "real number"), (1j, "real number"), ([1, 2], "its mean")],
)
def test_a_bad_scalar_is_named_and_nothing_is_written(log, value, message):
    with pytest.raises((TypeError, ValueError), match=f"`loss`.*{message}"):
        write(log, report(1), loss=value)
    assert not log.exists()


def test_misuse_says_what_to_do(log):
    writer, first = JsonlWriter(log), report(1)
    with pytest.raises(TypeError, match="read_report"):
        writer.write({"w": 1.0})
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda loss: writer.write(first, loss=loss))(1.0)
    with pytest.raises(ValueError, match="no step yet for `loss`"):
        writer.write(ring(0), loss=1.0)
    writer.close()
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write(first)
