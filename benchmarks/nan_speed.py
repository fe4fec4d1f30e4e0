"""The time and memory of `find_nan_origin`, against compiling and running the gradient once.

Run it with `python -m benchmarks.nan_speed`. Each measurement has a fresh process, so that nothing
is cached, and the two sides take turns.
"""

import functools
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.harness import fresh_process_options, machine, markdown_table
from examples import char_transformer
from optax_gradguard import find_nan_origin

Problem = tuple[Callable[..., Any], tuple[Any, ...], str, tuple[int, ...]]
"""A loss, its arguments, and the phase and iterations of its fault."""


def running_sum(phase: str, steps: int = 2000) -> Problem:
    """The smallest scan, where the cost of compiling a few more functions shows the most."""

    def loss_fn(gain: jax.Array, xs: jax.Array) -> jax.Array:
        return lax.scan(lambda total, x: (0.9 * total + jnp.sqrt(gain * x), None), 0.0, xs)[0]

    xs = np.ones(steps, np.float32)
    xs[steps // 3] = -1.0 if phase == "forward" else 0.0
    return loss_fn, (np.float32(1.0), xs), phase, (steps // 3,)


def rnn(phase: str, steps: int = 2000, width: int = 128, batch: int = 32) -> Problem:
    """The fault spreads through the whole state, and a harmless NaN rides beside it."""

    def loss_fn(weights: jax.Array, xs: jax.Array) -> jax.Array:
        def step(state: Any, x: jax.Array) -> Any:
            hidden, unused = state
            drive = jnp.sqrt(x * (1 + hidden**2))
            return (jnp.tanh(hidden @ weights + drive), unused + jnp.log(x - 2)), None

        return lax.scan(step, (jnp.zeros((batch, width)), jnp.zeros((batch, 1))), xs)[0][0].sum()

    weights = np.random.default_rng(0).standard_normal((width, width), np.float32) / width
    xs = np.ones((steps, batch, 1), np.float32)
    xs[steps // 3, 5] = -1.0 if phase == "forward" else 0.0
    return loss_fn, (weights, xs), phase, (steps // 3,)


def transformer(phase: str, depth: int = 2) -> Problem:
    """A NaN in one embedding, or a penalty on the norm of a bias that is zero."""
    model = char_transformer.CharTransformer(jax.random.key(0), depth=depth)
    batch = char_transformer.sample_windows(char_transformer.load_text()[0], (32,), 0)
    if phase == "input":
        broken = model.characters.at[batch[3, 7], 0].set(jnp.nan)
        model = eqx.tree_at(lambda model: model.characters, model, broken)

    def loss_fn(model: Any, batch: jax.Array) -> jax.Array:
        penalty = jnp.linalg.norm(model.norm.bias) if phase == "backward" else 0.0
        return char_transformer.loss_fn(model, batch) + penalty

    return loss_fn, (model, batch), phase, ()


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "running sum, 2,000 steps, forward": functools.partial(running_sum, "forward"),
    "running sum, 2,000 steps, backward": functools.partial(running_sum, "backward"),
    "RNN, 2,000 steps, forward": functools.partial(rnn, "forward"),
    "RNN, 2,000 steps, backward": functools.partial(rnn, "backward"),
    "RNN, 8,000 steps, backward": functools.partial(rnn, "backward", 8000),
    "transformer, 2 blocks, input": functools.partial(transformer, "input"),
    "transformer, 2 blocks, backward": functools.partial(transformer, "backward"),
    "transformer, 8 blocks, input": functools.partial(transformer, "input", 8),
    "transformer, 8 blocks, backward": functools.partial(transformer, "backward", 8),
}


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def measure(name: str, side: str) -> tuple[float, float]:
    """The seconds that one side takes in this process, and how far it raises the peak memory."""
    loss_fn, args, phase, iterations = PROBLEMS[name]()
    # Starting the backend and its compiler belongs to neither side.
    jax.block_until_ready((args, jax.jit(jax.grad(jnp.cos))(1.0)))
    before, start = peak_megabytes(), time.perf_counter()
    if side == "gradient":
        jax.block_until_ready(eqx.filter_jit(eqx.filter_value_and_grad(loss_fn))(*args))
    else:
        origin = find_nan_origin(loss_fn, *args)
        assert origin and origin.line and (origin.phase, origin.iterations) == (phase, iterations)
    return time.perf_counter() - start, peak_megabytes() - before


def measure_afresh(name: str, side: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.nan_speed", "--measure", name, side]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    options = fresh_process_options(__doc__)
    if options.measure:
        print(json.dumps(measure(*options.measure)))
        return
    rows = []
    for name in filter(lambda name: options.only in name, PROBLEMS):
        runs = [
            measure_afresh(name, "gradient") + measure_afresh(name, "origin")
            for _ in range(options.rounds)
        ]
        base, base_mb, ours, ours_mb = map(statistics.median, zip(*runs, strict=True))
        times = f"{base:.2f} s", f"{ours:.2f} s", f"{ours / base:.1f}"
        rows.append([name, *times, f"{base_mb:.0f} MB", f"{ours_mb:.0f} MB"])
    header = ["Problem", "Gradient", "Origin", "Ratio", "Gradient's memory", "Origin's memory"]
    print(f"{machine()}\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
