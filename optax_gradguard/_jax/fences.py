"""Functions that return their arguments, in ways that stop XLA from making a step slower."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_gradguard._jax.devices import on_one_cpu, replicated


def unshared(x: jax.Array) -> jax.Array:
    """Keeps XLA from sharing what is computed from `x` with the rest of the step.

    On a CPU it would share the squares in a norm with Adam's second moment, and store them all.
    On a GPU it shares nothing, and a barrier would cost a second read.
    """
    return lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x


def unfolded(constant: jax.Array) -> jax.Array:
    """Keeps XLA from merging a constant with others, which could overflow or underflow."""
    return lax.optimization_barrier(constant)


@functools.partial(jax.jit, static_argnums=1)
def fence_factors(
    factors: jax.Array, starts: tuple[int, ...], skip_step: jax.Array, *marks: jax.Array | None
) -> tuple[Any, ...]:
    """Keeps XLA from working out the guard's decision anew in the loop of every leaf.

    Args:
        factors: The scale of each row.
        starts: The first row of each leaf. On one CPU, each comes back as a traced value.
        skip_step: Whether the step is skipped.
        *marks: More vectors, of a flag for each row, which come back after the other results.
    """
    if not on_one_cpu():
        return lax.optimization_barrier(replicated((factors, {}, skip_step, *marks)))
    # The CPU backend fuses through a barrier, but never through a branch. As it cannot know the
    # starts either, leaves of one shape share one kernel, which compiles several times as fast.
    # In the second branch every factor is 1, so it does not matter which of them a leaf reads.
    unmarked = jax.tree.map(jnp.zeros_like, marks)
    return lax.cond(
        functools.reduce(jnp.logical_or, jax.tree.leaves(marks), factors != 1).any() | skip_step,
        lambda: (factors, {start: np.uint32(start) for start in starts}, skip_step, *marks),
        lambda: (jnp.ones_like(factors), dict.fromkeys(starts, np.uint32(0)), np.False_, *unmarked),
    )
