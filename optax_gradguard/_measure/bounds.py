"""Bounds as users give them, turned into one number for each row."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_gradguard._core.checks import check_number, concrete_number
from optax_gradguard._core.patterns import alternatives
from optax_gradguard._core.rows import Rows
from optax_gradguard._measure.adaptive import (
    Adaptive,
    Baseline,
    Hindsight,
    above_noise,
    adaptive,
    learn,
    log_bound,
)
from optax_gradguard._text.escaping import list_paths

Limit = float | jax.Array | optax.Schedule | None
Bound = Limit | Adaptive | Mapping[Any, Limit | Adaptive]

BASELINE_FIELDS = len(Baseline._fields)


def check_limit(limit: Any, name: str, expected: str = "None, a number or a schedule") -> None:
    """Accepts None, a schedule, or a number that is neither negative nor NaN."""
    if limit is adaptive:
        raise TypeError(f"`{name}` is the function `adaptive`. Call it: `gg.adaptive()`.")
    if limit is not None and not callable(limit):
        check_number(limit, name, expected=expected)


def limit_at(limit: Any, count: jax.Array, dtype: Any) -> jax.Array:
    """The value of a number or a schedule after `count` updates."""
    return jnp.asarray(limit(count) if callable(limit) else limit).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Side:
    """The lower or the upper bound of a transformation."""

    bound: Bound
    is_upper: bool

    def __post_init__(self) -> None:
        entries = {self.name: self.bound}
        expected = "None, a number, a schedule or gg.adaptive(...)"
        if isinstance(self.bound, Mapping):
            for pattern in self.bound:
                alternatives(pattern, f"each key of {self.name}")
            entries = {f"{self.name}[{key!r}]": value for key, value in self.bound.items()}
        else:
            expected += ", or a dict from pattern to one of those"
        for name, value in entries.items():
            if not isinstance(value, Adaptive):
                check_limit(value, name, expected)

    @property
    def name(self) -> str:
        return "max_norm" if self.is_upper else "min_norm"

    @property
    def adapts(self) -> bool:
        """Whether any row may have an adaptive bound."""
        bounds = self.bound.values() if isinstance(self.bound, Mapping) else [self.bound]
        return any(isinstance(bound, Adaptive) for bound in bounds)

    def assign(self, rows: Rows) -> list[tuple[np.ndarray, Any]]:
        """Pairs each bound with the rows that it governs. The first match wins."""
        free = np.ones(rows.width, bool)
        if not isinstance(self.bound, Mapping):
            return [] if self.bound is None else [(free, self.bound)]
        pairs = []
        for pattern, bound in self.bound.items():
            marks = rows.match(pattern, self.name) & free
            free = free & ~marks
            if bound is not None:
                pairs.append((marks, bound))
        return pairs

    def step(
        self,
        rows: Rows,
        norms: jax.Array,
        count: jax.Array,
        learned: jax.Array,
        previous: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array, Hindsight | None]:
        """Returns the bounds in force for `norms`, and what is learned after seeing them.

        `previous` holds the norms of the step before. With no adaptive bound there is no hindsight.
        """
        sign = 1 if self.is_upper else -1
        bounds = jnp.full_like(norms, jnp.inf if self.is_upper else 0)
        adapts = np.zeros(rows.width, bool)
        factor = patience = jnp.ones(rows.width, jnp.float32)
        for marks, bound in self.assign(rows):
            if isinstance(bound, Adaptive):
                adapts |= marks
                factor = jnp.where(marks, jnp.asarray(bound.factor, jnp.float32), factor)
                patience = jnp.where(marks, float(bound.patience), patience)
            else:
                bounds = jnp.where(marks, limit_at(bound, count, norms.dtype), bounds)
        if not adapts.any():
            return bounds, jnp.zeros_like(learned), None
        baseline = Baseline(*learned)
        log_norms = jnp.where(adapts, sign * jnp.log(norms), jnp.inf).astype(jnp.float32)
        adapted = jnp.exp(sign * log_bound(baseline, log_norms, factor).astype(norms.dtype))
        if self.is_upper:
            adapted = above_noise(adapted, baseline, norms)
        log_previous = sign * jnp.log(norms if previous is None else previous).astype(jnp.float32)
        baseline, hindsight = learn(baseline, log_norms, log_previous, factor, patience)
        return jnp.where(adapts, adapted, bounds), jnp.stack(baseline), hindsight


def require_ordered(lower: Side, upper: Side, rows: Rows | None = None) -> None:
    """Rejects a concrete lower bound above a concrete upper one: for each row, given `rows`."""

    def check(low: Any, high: Any, place: str) -> None:
        low, high = concrete_number(low), concrete_number(high)
        if low is not None and high is not None and low > high:
            raise ValueError(
                f"`min_norm` ({low:g}) is above `max_norm` ({high:g}){place}. "
                "Lower it, or pass min_norm=None."
            )

    if rows is None:
        check(lower.bound, upper.bound, "")
        return
    uppers = upper.assign(rows)
    for low_marks, low in lower.assign(rows):
        for high_marks, high in uppers:
            if both := [p for p, m in zip(rows.paths, low_marks & high_marks, strict=False) if m]:
                check(low, high, f" for {list_paths(both)}")
