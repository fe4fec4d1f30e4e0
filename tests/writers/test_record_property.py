"""Random runs, whose every fault is known, against what their log says."""

import collections
import functools

import jax
import numpy as np
import optax
import pytest

import optax_gradguard as gg
from optax_gradguard._run.model.totals import SKIPS
from optax_gradguard._storage.loading import read_log

pytestmark = pytest.mark.usefixtures("quick_compiles")

LEAVES = ("['a']", "['b']")
PARAMS = dict.fromkeys("ab", np.float32(0))


@functools.cache
def guard(history):
    tx = gg.guard_anomalous_norms(optax.sgd(0.1), max_norm=10.0, history=history)
    return tx.init(PARAMS), jax.jit(tx.update)


class Optimizer:
    """A real state, beside the faults on its line, each with a number of its own."""

    def __init__(self, history, rng):
        self.rng, (fresh, self.update) = rng, guard(history)
        self.line = [(fresh, frozenset())]
        self.counted = []

    def step(self):
        state, faults = self.line[-1]
        norms = self.rng.uniform(1, 2, 2) * self.rng.choice(
            [1, 100, np.nan], 2, p=[0.88, 0.06, 0.06]
        )
        found = [("exploding", leaf) for leaf, x in zip(LEAVES, norms, strict=True) if x > 10]
        found += [("nonfinite", leaf) for leaf, x in zip(LEAVES, norms, strict=True) if x != x]
        found += [SKIPS] if np.isnan(norms).any() else []
        faults |= {(key, len(self.line), self.rng.random()) for key in found}
        self.line.append(
            (self.update(dict(zip("ab", np.float32(norms), strict=True)), state)[1], faults)
        )

    def go_back(self, is_restart):
        del self.line[1 if is_restart else self.rng.integers(1, len(self.line) + 1) :]

    def state_to_write(self):
        self.counted.append(self.line[-1][1])
        return self.line[-1][0]


def tally(faults):
    return collections.Counter(key for key, *_ in faults)


def summarised(source):
    counts = collections.Counter()
    for branch in source.branches:
        counts[SKIPS] += int(branch.history.skipped.sum()) + branch.unrecorded[SKIPS]
        for kind in ("exploding", "nonfinite"):
            counts.update({(kind, x): n for x, n in zip(LEAVES, branch.counts(kind), strict=True)})
    return +counts


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 240), marks=pytest.mark.sweep)], ids=str
)
def test_every_counted_fault_is_in_the_summary_and_none_is_invented(tmp_path, seeds):
    for seed in seeds:
        check_one_run(tmp_path / f"{seed}.jsonl", seed)


def check_one_run(log, seed):
    rng = np.random.default_rng(seed)
    history, interval = int(rng.choice([0, 3, 8])), int(rng.choice([1, 3, 7, 12]))
    chance_of_going_back = rng.choice([0, 0.05])
    optimizers = {f"s{i}": Optimizer(history, rng) for i in range(rng.integers(1, 4))}
    writer = gg.writers.JsonlWriter(log)
    for iteration in range(1, 49):
        for optimizer in optimizers.values():
            if rng.random() < chance_of_going_back:
                optimizer.go_back(is_restart=rng.random() < 0.5)
            optimizer.step()
        if iteration % interval == 0:
            writer.write({name: x.state_to_write() for name, x in optimizers.items()})
        if rng.random() < 0.04:
            writer.close()
            writer = gg.writers.JsonlWriter(log)
    writer.close()

    sources, findings = read_log(log).sources, gg.diagnose(log).findings
    assert [source.name for source in sources] == [f"['{name}']" for name in optimizers]
    for source, optimizer in zip(sources, optimizers.values(), strict=True):
        found, faults = summarised(source), frozenset().union(*optimizer.counted)
        assert found <= tally(faults), seed
        assert all(tally(counted) <= found for counted in optimizer.counted), seed
        # Faults at unrecorded steps of two branches can look like the same ones.
        if not chance_of_going_back or interval <= max(history, 1):
            assert found == tally(faults), seed
        codes = {x.code for x in findings if x.source == source.name}
        assert ("nonfinite" in codes) == (SKIPS in found), seed
        assert chance_of_going_back or not codes & {"restarted", "rolled_back"}, seed
        dated = {step for x in source.branches for step in x.firsts("nonfinite").values()}
        assert dated <= {step for key, step, _ in faults if key == SKIPS}, seed
        for counted in optimizer.counted:
            first = min((step for key, step, _ in counted if key == SKIPS), default=None)
            assert first is None or first in dated, seed
