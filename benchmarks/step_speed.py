"""The time of `find_step_origin` on a scanned run, against compiling and running that once.

Run it with `python -m benchmarks.step_speed`. Each measurement has a fresh process, so that nothing
is cached, and the two sides take turns.
"""

import functools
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
import optax
from jax import lax

import optax_gradguard as gg
from benchmarks.harness import fresh_process_options, machine, markdown_table
from examples import char_transformer
from tests.debug import ppo

STEPS, BAD_STEP = 1000, 700

Problem = tuple[Callable[..., Any], tuple[Any, ...]]


def seeds_of_ppo(tx: Any) -> Problem:
    """Eight seeds, of which one meets a batch that is all masked."""
    empty_at = np.where(np.arange(8) == 5, BAD_STEP, -1)
    keys = jax.random.split(jax.random.key(0), 8)
    return jax.vmap(functools.partial(ppo.train, tx, STEPS)), (keys, empty_at)


def transformer(tx: Any, in_gradient: bool = False) -> Problem:
    """The demo's model, with a loss that is divided by a count of 0, or has a norm of 0."""
    model = char_transformer.CharTransformer(jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    batches = char_transformer.sample_windows(char_transformer.load_text()[0], (STEPS, 8), 0)

    def loss_fn(params: Any, batch: jax.Array, count: jax.Array) -> jax.Array:
        loss = char_transformer.loss_fn(eqx.combine(params, static), batch)
        if in_gradient:
            return loss + 1e-3 * jnp.linalg.norm(count * params.positions)
        return count * loss / count

    def step(state: Any, inputs: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(state[0], *inputs)
        updates, opt_state = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    counts = np.float32(np.arange(STEPS) != BAD_STEP)
    return functools.partial(lax.scan, step), ((params, tx.init(params)), (batches, counts))


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "PPO, 8 seeds, Adam": lambda: seeds_of_ppo(optax.adam(1e-3)),
    "PPO, 8 seeds, `stabilize`": lambda: seeds_of_ppo(gg.stabilize(optax.adam(1e-3))),
    "transformer, Adam": lambda: transformer(optax.adam(1e-3)),
    "transformer, the guard": lambda: transformer(gg.guard_anomalous_norms(optax.adam(1e-3))),
    "the same, in the gradient": lambda: transformer(
        gg.guard_anomalous_norms(optax.adam(1e-3)), in_gradient=True
    ),
}


def measure(name: str, side: str) -> float:
    """The seconds that one side takes in this process."""
    run, args = PROBLEMS[name]()
    # Starting the backend and its compiler belongs to neither side.
    jax.block_until_ready((args, jax.jit(jax.grad(jnp.cos))(1.0)))
    start = time.perf_counter()
    if side == "run":
        jax.block_until_ready(jax.jit(run)(*args))
    else:
        origin = gg.find_step_origin(run, *args)
        assert origin and origin.line and origin.iterations[0] == BAD_STEP, origin
    return time.perf_counter() - start


def measure_afresh(name: str, side: str) -> float:
    command = [sys.executable, "-m", "benchmarks.step_speed", "--measure", name, side]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    options = fresh_process_options(__doc__)
    if options.measure:
        print(measure(*options.measure))
        return
    rows = []
    for name in filter(lambda name: options.only in name, PROBLEMS):
        runs = [
            (measure_afresh(name, "run"), measure_afresh(name, "origin"))
            for _ in range(options.rounds)
        ]
        base, ours = map(statistics.median, zip(*runs, strict=True))
        rows.append([name, f"{base:.1f} s", f"{ours:.1f} s", f"{ours / base:.1f}"])
    print(f"{machine()}\n\n{markdown_table(['Run', 'Compile and run', 'Origin', 'Ratio'], rows)}")


if __name__ == "__main__":
    main()
