"""What `observe_nonfinite` costs on finite values, against reading them once to take their sum.

Run it with `python -m benchmarks.nan_observe`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import interleave, machine, markdown_table
from optax_gradguard import observe_nonfinite

ARRAYS = [(256, "float32"), (1024, "float32"), (4096, "float32"), (4096, "bfloat16")]


def observe(values: jax.Array) -> None:
    observe_nonfinite(values, callback=print, max_indices=8)


def wait_for_effects(function: jax.stages.Compiled, values: jax.Array) -> None:
    jax.block_until_ready(function(values))
    jax.effects_barrier()


def main() -> None:
    rows = []
    for side, dtype in ARRAYS:
        values = jnp.asarray(np.random.default_rng(0).standard_normal((side, side)), dtype)
        functions = {"sum": jnp.sum, "observe": observe, "vmap": jax.vmap(observe)}
        compiled = {name: jax.jit(f).lower(values).compile() for name, f in functions.items()}
        runs = {n: functools.partial(wait_for_effects, f, values) for n, f in compiled.items()}
        seconds = interleave(runs, rounds=30)
        times = [f"{1e3 * seconds[name]:.2f} ms" for name in functions]
        extra = compiled["observe"].memory_analysis().temp_size_in_bytes
        ratio = seconds["observe"] / seconds["sum"]
        name = f"{side} x {side}, {dtype}"
        rows.append([name, *times, f"{ratio:.1f}", f"{extra / 1e6:.1f} MB"])
    header = ["Array", "Sum", "Observe", "Under `vmap`", "Observe to sum", "Extra memory"]
    print(f"{machine()}\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
