"""What goes wrong in each scenario, as data: one compiled run serves them all."""

from typing import NamedTuple

import numpy as np

from benchmarks.rescue.workloads import STEPS, Workload

CLEAN = "clean"
NONFINITE = "NaN and Inf"
INJECTED = ("spikes x100", "spikes x10,000", "one leaf x1,000", "burst x1,000", NONFINITE)
SCENARIOS = (
    CLEAN,
    *INJECTED,
    "corrupted batches",
    "lasting rise x30",
    "late class",
    "unstable rate",
)


class Plan(NamedTuple):
    """Everything that differs between the runs of one model and method."""

    batches: np.ndarray
    scales: np.ndarray
    """What each leaf's gradient is multiplied by at each step."""
    learning_rate: float
    faulty: np.ndarray
    """The steps that hold a fault."""


def make_plan(workload: Workload, scenario: str, seed: int, leaves: int) -> Plan:
    """The same seed gives the same batches in every scenario, bar those that it replaces."""
    rng = np.random.default_rng([seed, SCENARIOS.index(scenario)])
    batches, rate = workload.batches(seed), workload.learning_rate
    scales, faulty = np.ones((STEPS, leaves), np.float32), np.zeros(STEPS, bool)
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
        case "corrupted batches":
            batches[steps] = workload.corrupt(batches[steps], rng)
            faulty[steps] = True
        case "lasting rise x30":
            scales[STEPS // 3 :] = 30
        case "late class":
            batches[: STEPS // 2] = workload.batches_without_class(seed)[: STEPS // 2]
        case "unstable rate":
            rate = workload.unstable_rate
    if scenario in INJECTED:
        faulty = (scales != 1).any(axis=1)
    return Plan(batches, scales, rate, faulty)
