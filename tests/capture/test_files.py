"""The files: their names, their format, and what happens when they cannot be written or read."""

import json
import os
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optax_gradguard as gg
from tests.support import ROOT, start_python

FIXTURE = ROOT / "tests/fixtures/capture_v1"
LIKE = (
    {"w": jnp.zeros(2), "half": jnp.zeros(2, jnp.bfloat16), "key": jax.random.key(0)},
    np.zeros(3, np.int64),
    jnp.tanh,
    {"rate": 0.0, "mode": ""},
)


def fail(captured, *values):
    for value in values:
        captured(jnp.float32(-value))
    return captured.paths


def loaded(place, **options):
    return -float(gg.load_capture(place, (0.0,), **options)[0])


@pytest.fixture
def sample(tmp_path):
    path = tmp_path / "run1-capture0.npz"
    path.write_bytes((FIXTURE / path.name).read_bytes())
    return path


def rewrite(path, header=(), **arrays):
    with np.load(path) as file:
        old = dict(file)
    text = json.dumps(json.loads(old["header"].tobytes()) | dict(header))
    np.savez(path, **old | {"header": np.frombuffer(text.encode(), np.uint8)} | arrays)


def test_version_1_opens():
    state, tokens, function, keywords = gg.load_capture(FIXTURE, LIKE)
    assert state["w"].tolist() == [0.5, -2]
    assert (state["half"].dtype, state["half"].tolist()) == (jnp.bfloat16, [1.5, float("inf")])
    assert state["key"] == jax.random.key(7)
    assert (tokens.dtype, tokens.tolist()) == (np.int64, [1, 2, 2**40])
    assert (function, keywords) == (jnp.tanh, {"rate": 0.1, "mode": "train"})


def test_a_newer_version_asks_for_an_upgrade(sample):
    rewrite(sample, {"version": 2, "entries": "laid out in some new way"})
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        gg.load_capture(sample, LIKE)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "is cut off"),
        (lambda path: path.write_bytes(b""), "is cut off"),
        (lambda path: path.write_text("version https://git-lfs"), "is no .npz file"),
        (lambda path: np.savez(path, x=np.ones(2)), "not a capture.*header"),
        (lambda path: rewrite(path, {"format": "other"}), "not a capture.*format"),
        (lambda path: rewrite(path, **{"2": np.ones(3)}), r"\['w'\] is not as its header says"),
        (lambda path: rewrite(path, **{"2": np.array([{}])}), "allow_pickle=False"),
        (
            lambda path: path.write_bytes(
                path.read_bytes().replace(np.float32([0.5, -2]).tobytes(), bytes(8))
            ),
            "is damaged.*CRC",
        ),
    ],
)
def test_a_damaged_file_names_the_cause(sample, spoil, cause):
    spoil(sample)
    with pytest.raises(ValueError, match=f"{sample.name} .*{cause}"):
        gg.load_capture(sample.parent, LIKE)


def test_a_wrong_like_names_every_path():
    state = {"w": jnp.zeros(3), "half": jnp.zeros(2), "extra": 1.0}
    with pytest.raises(ValueError, match="does not match") as error:
        gg.load_capture(FIXTURE, (state, LIKE[1], jnp.ones(1), LIKE[3]))
    assert str(error.value).splitlines()[1:-1] == [
        "  like[0]['half']: expected bfloat16[2], got float32[2]",
        "  like[0]['key']: expected key<fry>[], got nothing",
        "  like[0]['w']: expected float32[2], got float32[3]",
        "  like[2]: expected a PjitFunction, got float32[1]",
        "  like[0]['extra']: expected nothing, got a float",
    ]


def test_doubles_are_never_rounded_in_silence(tmp_path, x64):
    fail_in_doubles = gg.capture(jnp.log, tmp_path)
    fail_in_doubles(jnp.float64(-0.1))
    assert loaded(tmp_path) == 0.1
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        loaded(tmp_path)


def test_a_second_run_has_its_own_limit_and_overwrites_nothing(tmp_path):
    first, second, idle = (gg.capture(jnp.log, tmp_path, limit=2) for _ in range(3))
    fail(first, 1)
    fail(second, 2, 3, 4)
    fail(first, 5, 6)
    assert [loaded(path) for path in sorted(tmp_path.iterdir())] == [1, 5, 2, 3]
    assert [loaded(tmp_path), loaded(tmp_path, index=1)] == [2, 3]
    with pytest.raises(FileNotFoundError, match=re.escape("`index` 2, only [0, 1]")):
        loaded(tmp_path, index=2)
    idle(jnp.float32(1))
    with pytest.warns(UserWarning, match="no step of this wrapper.*earlier run"):
        assert idle.explain() is None


@pytest.mark.sweep
def test_a_kill_leaves_nothing_that_loads(tmp_path):
    program = """
import os, sys, jax.numpy as jnp, optax_gradguard as gg
os.fsync = lambda _: os._exit(9)
gg.capture(jnp.log, sys.argv[1])(jnp.float32(-1))
"""
    process = start_python("-c", program, tmp_path)
    process.communicate(timeout=120)
    assert process.returncode == 9
    with pytest.raises(FileNotFoundError, match="did not finish"):
        loaded(tmp_path)
    assert [path.name for path in fail(gg.capture(jnp.log, tmp_path), 2)] == ["run2-capture0.npz"]


def test_a_full_disk_warns_and_a_later_save_succeeds(tmp_path, monkeypatch):
    def full(_):
        assert not list(tmp_path.glob("*.npz"))
        raise OSError(28, "No space left on device")

    captured = gg.capture(jnp.log, tmp_path, limit=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.warns(RuntimeWarning, match="trains on.*No space left"):
            assert not fail(captured, 1)
    assert not list(tmp_path.iterdir())
    assert "could not be saved" in captured.explain().hint
    assert [*map(loaded, fail(captured, 2))] == [2]


def test_a_compiled_run_outlives_saves_that_fail_where_warnings_are_errors(tmp_path, capsys):
    (tmp_path / "file").touch()
    captured = gg.capture(lambda n, x: (n + 1, jnp.log(x)), tmp_path / "file" / "captures")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        count, _ = lax.scan(captured, 0, -jnp.ones(20))
        assert (count, captured.paths) == (20, ())
    first, last = capsys.readouterr().err.splitlines()
    assert "trains on" in first
    assert "will not try again" in last


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda d: gg.capture(d, jnp.log), TypeError, "`step_fn` must be callable"),
        (lambda d: gg.capture(jnp.log, None), TypeError, "`directory`"),
        (lambda d: gg.capture(jnp.log, __file__), NotADirectoryError, "must be a folder"),
        (lambda d: gg.capture(jnp.log, d, limit=0), ValueError, "`limit` must be 1 or more"),
        (lambda d: gg.capture(jnp.log, d, limit=None), TypeError, "`limit`"),
        (lambda d: gg.load_capture(d, {"w": 1}), TypeError, r"like=\(state,\)"),
        (lambda d: gg.load_capture(d, (), index=-1), ValueError, "`index`"),
        (lambda d: gg.load_capture(d, ()), FileNotFoundError, "No step was saved"),
        (lambda d: gg.load_capture(d / "typo", ()), FileNotFoundError, "does not exist"),
    ],
)
def test_bad_arguments(call, error, words, tmp_path):
    with pytest.raises(error, match=words):
        call(tmp_path)
