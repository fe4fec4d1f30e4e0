"""What differs between runs, as data: one compiled program serves a model and a method."""

from typing import NamedTuple

import numpy as np

from benchmarks.rescue.workloads import STEPS

USUAL = "warm-up and cosine"
NO_WARM_UP = "no warm-up"
LONG = "constant, 10 times as long"
JUMP = "jump at a resume"
INJECTED = ("spikes x100", "spikes x10,000", "one leaf x1,000", "burst x1,000", "NaN and Inf")

_WARM_UP = 20
_LONGEST = 10 * STEPS


class Plan(NamedTuple):
    """One run."""

    seed: np.ndarray
    steps: np.ndarray
    rates: np.ndarray
    scales: np.ndarray
    """What each leaf's gradient is multiplied by at each step: 1 unless a fault is injected."""


def make_plan(scenario: str, best_rate: float, multiple: float, seed: int, leaves: int) -> Plan:
    """A seed gives the same first weights and the same batches in every scenario."""
    step = np.arange(_LONGEST)
    warm_up = np.minimum((step + 1) / _WARM_UP, 1)
    cosine = 0.5 + 0.5 * np.cos(np.pi * np.minimum(step / STEPS, 1))
    shape = {
        NO_WARM_UP: multiple * cosine,
        LONG: multiple * warm_up,
        JUMP: np.where(step < STEPS // 2, 1, multiple) * warm_up * cosine,
    }.get(scenario, multiple * warm_up * cosine)
    steps = _LONGEST if scenario == LONG else STEPS
    rates = (best_rate * shape).astype(np.float32)
    return Plan(np.int32(seed), np.int32(steps), rates, _faults(scenario, seed, leaves))


def _faults(scenario: str, seed: int, leaves: int) -> np.ndarray:
    scales = np.ones((STEPS, leaves), np.float32)
    if scenario not in INJECTED:
        return scales
    rng = np.random.default_rng([seed, INJECTED.index(scenario)])
    steps = rng.choice(np.arange(10, STEPS), size=10, replace=False)
    match scenario:
        case "spikes x100":
            scales[steps] = 100
        case "spikes x10,000":
            scales[steps] = 10_000
        case "one leaf x1,000":
            scales[steps, rng.integers(leaves, size=len(steps))] = 1000
        case "burst x1,000":
            start = rng.integers(STEPS // 4, STEPS // 2)
            scales[start : start + 20] = 1000
        case "NaN and Inf":
            scales[steps[::2]], scales[steps[1::2]] = np.nan, np.inf
    return scales
