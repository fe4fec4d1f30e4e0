"""Past a limit the refusal names it. Below, memory and work grow in step with the input."""

import json
import tracemalloc

import jax
import numpy as np
import pytest

import optax_gradguard as gg
from optax_gradguard import _limits as limits
from optax_gradguard.__main__ import main
from optax_gradguard._storage.tables import SourceTables
from tests.writers.runs import HEADER, history_of, states, write

pytestmark = pytest.mark.usefixtures("quick_compiles")


def header(**fields):
    return json.loads(HEADER) | {"version": 2} | fields


def record(step, **fields):
    return {"step": step, "norms": [3, 4], "global_norm": 5} | fields


@pytest.fixture
def log_of(tmp_path):
    def save(lines):
        (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
        return tmp_path / "log"

    return save


@pytest.fixture
def lower(monkeypatch):
    return lambda name, most: monkeypatch.setattr(
        limits, name, getattr(limits, name)._replace(most=most)
    )


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("ROWS", lambda i: header(paths=list("abcd"[:i])), "3 leaves"),
        ("STEPS", record, "3 recorded steps"),
        ("SCALAR_NAMES", lambda i: record(i, scalars={f"loss/{i}": 1}), "3 names of scalars"),
        ("SCALAR_NAMES", lambda i: record(i, events={f"epoch/{i}": 1}), "3 names of scalars"),
        ("SIGNAL_NAMES", lambda i: record(i, signals={f"s{i}": [1, 2]}), "3 names of signals"),
        ("SIGNAL_NAMES", lambda i: record(i, marks={f"m{i}": [0]}), "3 names of signals"),
        ("SOURCES", lambda i: header(member=[i] if i > 1 else []), "3 states and members"),
    ],
)
def test_a_log_is_read_up_to_each_limit_and_refused_at_the_line_past_it(
    log_of, lower, name, line, words
):
    lower(name, 3)
    lines = [header(), *map(line, range(1, 5))]
    assert gg.load_history(log_of(lines[:-1])).paths[:2] == ("a", "b")
    with pytest.raises(ValueError, match=f"log, line 5: That is over the limit of {words}"):
        gg.load_history(log_of(lines))


def test_a_log_with_new_leaves_at_every_step_is_refused(log_of):
    lines = [x for i in range(3000) for x in (header(paths=[f"a{i}", f"b{i}"]), record(i))]
    with pytest.raises(ValueError, match=r"log: .* limit of 64 cells .* change too often"):
        gg.load_history(log_of(lines))


def test_states_and_writes_are_refused_past_a_limit(lower, tmp_path):
    state = states()[1]
    for name in ("ROWS", "SOURCES", "SCALAR_NAMES"):
        lower(name, 2)
    for make in (gg.track_grad_norms, gg.track_grad_stats, gg.guard_anomalous_norms):
        with pytest.raises(ValueError, match="limit of 2 leaves"):
            make(stacked="*").init(np.zeros(3, np.float32))
    with pytest.raises(ValueError, match="limit of 2 states and members"):
        write(tmp_path / "log", jax.tree.map(lambda x: np.stack([x] * 3), state))
    with pytest.raises(ValueError, match="limit of 2 names of scalars"):
        write(tmp_path / "log", state, a=1, b=2, c=3)
    with pytest.raises(ValueError, match="for the number of a step"):
        write(tmp_path / "log", history_of([[1]], first_step=2**62 + 1))
    for _ in range(200):
        state = [state]
    assert gg.read_report(state).step == 1
    with pytest.raises(ValueError, match="limit of 200 levels"):
        gg.read_report([state])


def test_a_new_scalar_at_every_step_takes_memory_in_step_with_the_log(log_of, tmp_path):
    values = {i: "NaN" if i % 100 == 0 else i for i in range(1, 2001)}
    log = log_of([header(), *(record(i, scalars={f"loss/{i}": x}) for i, x in values.items())])
    tracemalloc.start()
    history, diagnosis = gg.load_history(log), gg.diagnose(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2000**2 / 4
    assert [x.step for x in diagnosis.findings] == list(range(100, 900, 100))
    assert "Also NaN or Inf: loss/900, " in diagnosis.findings[-1].message
    for x in (history, gg.load_history(write(tmp_path / "copy", history))):
        assert set(x.scalars) == {f"loss/{i}" for i in values}
        np.testing.assert_array_equal(x.scalars["loss/2"], [np.nan, 2] + [np.nan] * 1998)
        assert x.steps[x.events["nan/loss/300"] == 1].tolist() == [300]


def test_scalars_of_few_names_are_a_plain_dict_on_every_branch(log_of):
    log = log_of([header(), record(1), record(2, scalars={"x": 1}), record(2, norms=[1, 1])])
    assert gg.load_history(log, branch=0).scalars["x"].tolist() == [1]
    assert type(scalars := gg.load_history(log).scalars) is dict
    assert np.isnan(scalars["x"]).all()


def returns(count, length):
    """A run that has `length` steps, and then does each further one twice. The first has a NaN."""
    yield header()
    yield from (record(i) for i in range(1, length + 1))
    for step in range(length + 1, length + count + 1):
        yield record(step, norms=["NaN", 4], nonfinite=[0], skipped=True)
        yield record(step, reached=step)


def test_a_return_does_not_count_the_whole_run_again(log_of, monkeypatch):
    sizes, count = [], SourceTables.count
    monkeypatch.setattr(SourceTables, "count", lambda x, y: sizes.append(len(y)) or count(x, y))
    assert len(gg.load_history(log_of(returns(50, 3000)))) == 3050
    assert sum(sizes) < 3000 + 50 * 256


def test_many_returns_get_a_short_summary_and_none_is_lost(log_of, capsys):
    log = log_of(returns(40, 5))
    assert main(["show", str(log)]) == 0
    output = capsys.readouterr().out
    assert len(output.splitlines()) < 50
    assert "34 more findings of nonfinite on other branches" in output
    assert "after 40 returns" in output and "skipped 40 steps" in output
    assert len(gg.diagnose(log).findings) == 80
