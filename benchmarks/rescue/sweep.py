"""Which runs are made, and the file in which each outcome is kept."""

import functools
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.rescue import healthy, peers, real, small
from benchmarks.rescue.peers import CLIPPING
from benchmarks.rescue.problem import Problem
from benchmarks.rescue.scenarios import USUAL
from benchmarks.rescue.training import Model, Outcome, Trainer

REAL, SMALL, HEALTHY = "real", "small", "healthy"


class Case(NamedTuple):
    """A problem, and its place in the benchmark."""

    make: Callable[[], Any]
    group: str
    is_set_aside: bool


CASES = {
    name: Case(make, group, problems is module.SET_ASIDE)
    for group, module in ((REAL, real), (SMALL, small), (HEALTHY, healthy))
    for problems in (module.TUNING, module.SET_ASIDE)
    for name, make in problems.items()
}


class Runs:
    """The runs of one problem. Each is made when it is first asked for, and kept in a file."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.case, self._folder = name, CASES[name], folder
        self._trainers: dict[str, Trainer] = {}
        # A run of a real model takes too long for more than one seed. PPO is quick, and noisy.
        seeds = 16 if name.startswith("PPO") else 1 if self.case.group == REAL else 3
        self.seeds = range(101, 101 + seeds)

    @functools.cached_property
    def _model(self) -> Any:
        problem = self.case.make()
        return Model(problem) if isinstance(problem, Problem) else problem

    def _kept(self, file: str, key: Any, make: Callable[[], Any]) -> Any:
        path, key = self._folder / f"{self.name}; {file}.json", json.dumps(key)
        kept = json.loads(path.read_text()) if path.exists() else {}
        if key not in kept:
            start, kept[key] = time.perf_counter(), make()
            path.write_text(json.dumps(kept))
            print(
                path.stem, key, kept[key], f"{time.perf_counter() - start:.1f} s", file=sys.stderr
            )
        return kept[key]

    def _at(self, method: str, scenario: str, rate: float, times: float, setting: float) -> Any:
        def train(seed: int) -> Outcome:
            if method not in self._trainers:
                self._trainers[method] = Trainer(self._model, peers.METHODS[method])
            return self._trainers[method](scenario, rate, times, seed, setting)

        keys = [(scenario, f"{rate * times:.4g}", setting, seed) for seed in self.seeds]
        return [
            Outcome(*self._kept(method, key, functools.partial(train, key[-1]))) for key in keys
        ]

    def rate(self, baseline: str = CLIPPING) -> float:
        """A method's best rate, on a grid of half decades: one that beats both its neighbours."""
        return self._kept("rate", baseline, functools.partial(self._search, baseline))

    def _search(self, baseline: str) -> float:
        problem = getattr(self._model, "problem", self._model)
        if not problem.is_tuned:
            return problem.rate

        def loss(power: int) -> float:
            runs = self._at(baseline, USUAL, 10 ** (power / 2), 1, 0.0)
            return float(np.mean([run.loss for run in runs]))

        power = round(2 * math.log10(problem.rate))
        while (best := min((power, power - 1, power + 1), key=loss)) != power:
            power = best
        return 10 ** (power / 2)

    def get(
        self,
        method: str,
        times: float = 1,
        scenario: str = USUAL,
        setting: float = 0.0,
        baseline: str = CLIPPING,
    ) -> list[Outcome]:
        """One outcome for each seed, at some `times` the best rate of the baseline."""
        return self._at(method, scenario, self.rate(baseline), times, setting)

    def lost(
        self, *args: Any, baseline: str = CLIPPING, baseline_scenario: str = USUAL, **kwargs: Any
    ) -> float:
        """The percent of the tuned run's progress that the runs of `get` lose, from 0 to 100."""
        tuned = self.get(baseline, 1, baseline_scenario, baseline=baseline)
        runs = self.get(*args, **kwargs, baseline=baseline)
        first, best, reached = (
            np.mean(x)
            for x in (
                [run.first_loss for run in tuned],
                [min(run.loss, run.first_loss) for run in tuned],
                [min(run.loss, run.first_loss) for run in runs],
            )
        )
        return (
            float(100 * np.clip((reached - best) / (first - best), 0, 1)) if best < first else 0.0
        )

    def forget(self, method: str) -> None:
        """Deletes the kept outcomes of one method."""
        (self._folder / f"{self.name}; {method}.json").unlink(missing_ok=True)
