"""What differs between runs, as data: one compiled program serves a problem and a method."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

USUAL = "usual"
LONG = "constant, 10 times as long"
JUMP = "jump at a resume"
INJECTED = ("spikes x100", "spikes x10,000", "one leaf x1,000", "burst x1,000", "NaN and Inf")


class Schedule(NamedTuple):
    """A rate that warms up, may follow a cosine, and is multiplied by `jump` from halfway on."""

    rate: float
    steps: int
    warm_up: int
    decays: bool
    jump: float

    def __call__(self, count: jax.Array) -> jax.Array:
        cosine = 0.5 + 0.5 * jnp.cos(jnp.pi * jnp.minimum(count / self.steps, 1))
        shape = jnp.minimum((count + 1) / self.warm_up, 1) * jnp.where(self.decays, cosine, 1)
        return self.rate * shape * jnp.where(2 * count < self.steps, 1, self.jump)


def make_schedule(scenario: str, problem: Any, rate: float, times: float) -> Schedule:
    """The schedule of a run at some `times` its rate."""
    steps, decays = problem.steps, problem.decays
    warm_up = min(steps // 10, 20) if problem.warms_up else 1
    if scenario == LONG:
        return Schedule(float(rate * times), 10 * steps, warm_up, False, 1.0)
    if scenario == JUMP:
        return Schedule(float(rate), steps, warm_up, decays, float(times))
    return Schedule(float(rate * times), steps, warm_up, decays, 1.0)


def make_faults(scenario: str, seed: int, steps: int, leaves: int) -> np.ndarray:
    """What each leaf's gradient is multiplied by at each step: 1 unless a fault is injected."""
    scales = np.ones((steps, leaves), np.float32)
    if scenario not in INJECTED:
        return scales
    rng = np.random.default_rng([seed, INJECTED.index(scenario)])
    hit = rng.choice(np.arange(10, steps), size=10, replace=False)
    match scenario:
        case "spikes x100":
            scales[hit] = 100
        case "spikes x10,000":
            scales[hit] = 10_000
        case "one leaf x1,000":
            scales[hit, rng.integers(leaves, size=len(hit))] = 1000
        case "burst x1,000":
            start = rng.integers(steps // 4, steps // 2)
            scales[start : start + 20] = 1000
        case "NaN and Inf":
            scales[hit[::2]], scales[hit[1::2]] = np.nan, np.inf
    return scales
