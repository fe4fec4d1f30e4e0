"""Runs with known answers, for the tests of logs, pages and checkpoints."""

import functools

import jax
import numpy as np
import optax

import optax_gradguard as gg
from tests.support import ROOT

FIXTURE = ROOT / "tests/fixtures/log_v1.jsonl"
HOSTILE = "</script><b>$x$"
HEADER = '{"format":"optax_gradguard.log","version":1,"dtype":"float32","paths":["a","b"]}'
ARRAYS = ("steps", "norms", "verdicts", "global_norm", "skipped", "bounds")
ARRAYS += ("mean_abs", "max_abs", "vanishing_frac")

# Under a bound of 10, step 2 explodes, 4 and 5 are skipped, and 6 vanishes.
NORMS = np.array(
    [[3, 4], [30, 4], [1, 2], [np.nan, 2], [1, np.inf], [0, 1], [6, 8], [2, 1]], np.float32
)


@functools.cache
def states(history=4):
    """The state of a guard at each step of `NORMS`, from step 0."""
    tx = gg.guard_anomalous_norms(optax.sgd(0.1, momentum=0.9), max_norm=10.0, history=history)
    update = jax.jit(tx.update)
    found = [tx.init({"a": NORMS[0, :1], "b": NORMS[0, 1:]})]
    for row in NORMS:
        found.append(update({"a": row[:1], "b": row[1:]}, found[-1])[1])
    return found


def report(step):
    return gg.read_report(states()[step])


def ring(step):
    return gg.read_history(states()[step])


def history_of(norms, paths=None, first_step=1, bound=10.0, dtype=np.float32, **fields):
    """A history as a guard with one bound would have recorded it."""
    norms = np.asarray(norms, dtype)
    verdicts = np.select([~np.isfinite(norms), norms > bound, norms < 1e-8], [3, 1, 2])
    with np.errstate(over="ignore"):
        global_norm = np.hypot.reduce(norms, axis=1, initial=0)
    defaults = {
        "steps": np.arange(len(norms)) + first_step,
        "paths": tuple(paths or (f"leaf{i}" for i in range(norms.shape[1]))),
        "verdicts": verdicts.astype(np.uint8),
        "global_norm": global_norm,
        "skipped": (verdicts == 3).any(axis=1),
        "bounds": np.full_like(norms, bound),
    }
    return gg.History(norms=norms, **defaults | fields)


def statistics_of(fractions, paths=None, first_step=1):
    """A history as `GradDiagnostics` makes it from an optimizer state: with no norms."""
    fractions = np.asarray(fractions, np.float64)
    return history_of(
        np.full(fractions.shape, np.nan),
        paths,
        first_step,
        verdicts=np.zeros(fractions.shape, np.uint8),
        skipped=np.zeros(len(fractions), bool),
        bounds=None,
        mean_abs=1 - fractions,
        max_abs=2 - fractions,
        vanishing_frac=fractions,
    )


def write(path, *items, **scalars):
    """Writes with one writer. The scalars go with the last item."""
    with gg.writers.JsonlWriter(path) as writer:
        for item in items[:-1]:
            writer.write(item)
        writer.write(items[-1], **scalars)
    return path


def assert_same_history(actual, expected):
    assert (actual.paths, actual.stacked) == (expected.paths, expected.stacked)
    for name in ARRAYS:
        assert (getattr(actual, name) is None) == (getattr(expected, name) is None), name
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)
    np.testing.assert_equal(dict(actual.scalars), dict(expected.scalars))
