"""The limits on single rows: the user's `max_ratio`, and the one after fresh moments."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from optax_gradguard._core.checks import check_number, concrete_number
from optax_gradguard._core.patterns import alternatives
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.stabilize_state import RowMemory
from optax_gradguard._measure.adaptive import adaptive
from optax_gradguard._measure.bounds import Limit, Side, limit_at
from optax_gradguard._transforms.stabilize.load import matrix_sides

MaxRatio = Limit | Mapping[Any, Limit] | Literal["auto"]

# A row with a smaller root mean square starts at zero, and no share of that would let it leave.
_STARTS_AT_ZERO = 1e-3
# It counts as large as a square matrix of as many elements usually starts, and at least as this.
_LEAST_RMS_FROM_ZERO = 0.1
# The usual step rests on about the last ten.
_USUAL_RATE = 0.1


class RatioBound(Side):
    """`max_ratio`, checked. It is matched to the rows as the guard's bounds are."""

    def __post_init__(self) -> None:
        entries: dict[str, Any] = {self.name: self.bound}
        if isinstance(self.bound, Mapping):
            for pattern in self.bound:
                alternatives(pattern, f"each key of {self.name}")
            entries = {f"{self.name}[{key!r}]": value for key, value in self.bound.items()}
        for name, value in entries.items():
            if value is None or (callable(value) and value is not adaptive):
                continue
            number = None if getattr(value, "shape", ()) else concrete_number(value)
            if number is not None and not number > 0:
                raise ValueError(
                    f"`{name}` must be positive, or None for no limit; got {number:g}. "
                    "To freeze a leaf, use optax.selective_transform."
                )
            expected = "'auto', None, a number, a schedule, or a dict from pattern to a limit"
            check_number(value, name, expected=expected)

    @property
    def name(self) -> str:
        return "max_ratio"

    def at(self, rows: Rows, count: jax.Array) -> jax.Array:
        """Each row's `max_ratio` after `count` updates, or Inf for none."""
        ratios = jnp.full(rows.width, jnp.inf, jnp.float32)
        for marks, bound in self.assign(rows):
            ratios = jnp.where(marks, jnp.maximum(limit_at(bound, count, jnp.float32), 0), ratios)
        return ratios


def fresh_rows(rows: Rows) -> RowMemory:
    """Nothing known but the shapes."""
    vectors = [jnp.zeros(rows.width, jnp.float32) for _ in range(3)]
    return RowMemory._make([jnp.array(matrix_sides(rows)), *vectors, jnp.zeros(rows.width, bool)])


def set_least_sizes(memory: RowMemory, norms: jax.Array) -> RowMemory:
    """At the first step, chooses the norm that each row counts as having if its own is smaller."""
    root = jnp.sqrt(memory.sides.prod(0))
    from_zero = jnp.maximum(_LEAST_RMS_FROM_ZERO * root, jnp.sqrt(root))
    least = jnp.where(norms < _STARTS_AT_ZERO * root, from_zero, _STARTS_AT_ZERO * root)
    return memory._replace(least_sizes=jnp.where(memory.least_sizes > 0, memory.least_sizes, least))


def restart_limits(memory: RowMemory) -> jax.Array:
    """The largest step of each row whose moments are new, or Inf.

    Adam's count goes on, so it no longer corrects them, and its steps would grow up to sixfold.
    """
    return jnp.where(memory.restart_limits > 0, memory.restart_limits, jnp.inf)


def follow_steps(
    memory: RowMemory, taken: jax.Array, restart: jax.Array, step: jax.Array
) -> RowMemory:
    """Takes in the norm of each row's step, and which rows get fresh moments at the next."""
    usual = memory.usual_steps + _USUAL_RATE * (taken - memory.usual_steps)
    usual = jnp.where(memory.usual_steps > 0, usual, taken)
    usual = jnp.where((taken > 0) & ~restart, usual, memory.usual_steps)
    # A limit ends with the first step that is under it. It grows as fast as a warm-up can.
    has_ended = (taken > 0) & (taken < 0.99 * memory.restart_limits)
    limits = jnp.where(has_ended, 0, memory.restart_limits * (1 + 1 / step.astype(jnp.float32)))
    return memory._replace(
        usual_steps=usual, restart_limits=jnp.where(restart, usual, limits), restart=restart
    )
