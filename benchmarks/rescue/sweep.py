"""Which runs there are, and the finding of each model's best rate."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.rescue import peers
from benchmarks.rescue.scenarios import INJECTED, JUMP, LONG, NO_WARM_UP, USUAL
from benchmarks.rescue.training import Trainer
from benchmarks.rescue.workloads import SWEPT

LOW, HIGH = (0.1, 0.3), (10, 30, 100)
MULTIPLES = (1, 3, *HIGH)
OTHER_SCHEDULES = {NO_WARM_UP: (1, 30), LONG: (1, 30), JUMP: (30, 1000)}
ON_OTHER_SCHEDULES = ("digits", "VAE", "flow")
WITH_FAULTS = ("digits", "recurrent", "transformer")
SEE_FAULTS = (peers.CLIPPING, "6 sigma", "ZClip", "AdaGC", peers.GUARD, peers.STABILIZE)

_TUNING_SEEDS = (1, 2)


def best_rate(trainer: Trainer) -> float:
    """Walks a grid of half decades to a rate that beats the two on each side of it."""

    @functools.cache
    def loss(power: int) -> float:
        return np.mean([trainer(USUAL, 10 ** (power / 2), 1, s).loss for s in _TUNING_SEEDS]).item()

    power = -4
    while (best := min(range(power - 2, power + 3), key=loss)) != power and loss(best) < loss(
        power
    ):
        power = best
    return 10 ** (power / 2)


def cases(model: str, method: str) -> Iterator[tuple[str, float]]:
    """The scenarios, and the multiples of the best rate, that a model and a method are run at."""
    if method == peers.QK_NORM and model != "transformer":
        return
    in_full = method in (peers.CLIPPING, peers.STABILIZE, peers.ROLLBACK)
    if model not in SWEPT:
        yield from [(USUAL, 1)] * in_full
        return
    if method not in (peers.GUARD, peers.ROLLBACK_ALONE):
        yield from ((USUAL, x) for x in (*LOW * in_full, *MULTIPLES))
    if model in ON_OTHER_SCHEDULES and method != peers.GUARD:
        yield from ((name, x) for name, multiples in OTHER_SCHEDULES.items() for x in multiples)
    if model in WITH_FAULTS and method in SEE_FAULTS:
        yield from ((name, 1) for name in INJECTED)


def run_cases(
    trainer: Trainer, model: str, method: str, rate: float, seeds: Sequence[int]
) -> list[dict[str, Any]]:
    """One record for each run."""
    return [
        {"model": model, "method": method, "scenario": scenario, "multiple": multiple}
        | {"seed": seed, "best_rate": rate}
        | trainer(scenario, rate, multiple, seed)._asdict()
        for (scenario, multiple), seed in itertools.product(cases(model, method), seeds)
    ]
