"""One step's norms and verdicts, as plain Python values."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_gradguard._core.checks import check_count
from optax_gradguard._core.patterns import Pattern, matcher
from optax_gradguard._run import rendering
from optax_gradguard._run.scalars import scalar_names, scalar_prefix
from optax_gradguard._text.escaping import list_paths


class StuckError(RuntimeError):
    """Raised by `Report.raise_if_stuck` when the guard keeps training from moving.

    Attributes:
        paths: The leaves to blame.
    """

    def __init__(self, message: str, paths: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.paths = paths


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What a tracker or guard saw at its latest step. Made by `read_report`.

    Every dict is keyed by path, in flatten order. Norms are from before any action.

    Attributes:
        step: Updates so far, skipped ones too. At 0 nothing is flagged.
        norms: The norm of every leaf.
        exploding: The norms above their upper bound.
        vanishing: The norms below their lower bound.
        nonfinite: The norms of the leaves that hold a NaN or Inf.
        bounds: The upper bounds in force, for the leaves that have one.
        global_norm: The norm of all leaves as one vector.
        skipped: Whether this step was skipped whole.
        total_skips: Steps skipped since `init`.
        skip_streak: Steps skipped in a row, up to this one.
        counts: For each leaf, how often it was `"exploding"`, `"vanishing"` and `"nonfinite"`.
        first_nonfinite: The step at which a leaf first held a NaN or Inf, for those that did.

    Examples:
        >>> tx = gg.guard_anomalous_norms(max_norm=1.0)
        >>> grads = {"bias": jnp.array([0.5]), "kernel": jnp.array([3.0, 4.0])}
        >>> report = gg.read_report(tx.update(grads, tx.init(grads))[1])
        >>> report.flagged
        {"['kernel']": 5.0}
        >>> report.group({"biases": "*bias*"})
        {'biases': 0.5}
    """

    step: int
    norms: dict[str, float]
    exploding: dict[str, float]
    vanishing: dict[str, float]
    nonfinite: dict[str, float]
    bounds: dict[str, float]
    global_norm: float
    skipped: bool
    total_skips: int
    skip_streak: int
    counts: dict[str, dict[str, int]]
    first_nonfinite: dict[str, int]
    _lower_bounds: dict[str, float]
    _actions: dict[str, int]
    _idle_streaks: dict[str, int]
    _last_blamed: dict[str, int]
    _globally_clipped: bool
    _stacked: frozenset[str]
    _ord: float

    @property
    def flagged(self) -> dict[str, float]:
        """The norms of the leaves that have any verdict."""
        flagged = self.exploding | self.vanishing | self.nonfinite
        return {path: norm for path, norm in self.norms.items() if path in flagged}

    def select(self, pattern: Pattern) -> "Report":
        """Keeps the leaves that match. What describes the whole step stays as it is."""
        kept = set(filter(matcher(pattern, self._stacked), self.norms))
        narrowed: dict[str, Any] = {
            name: {path: value for path, value in values.items() if path in kept}
            for name, values in vars(self).items()
            if isinstance(values, dict)
        }
        return dataclasses.replace(self, **narrowed)

    def group(self, groups: Mapping[str, Pattern]) -> dict[str, float]:
        """Gives one norm for each named pattern: that of its leaves as one vector."""
        if not isinstance(groups, Mapping):
            raise TypeError(f"`groups` must be a dict from name to pattern; got {groups!r}.")
        return {name: self.select(pattern)._joint_norm() for name, pattern in groups.items()}

    def to_scalars(self, prefix: str = "grad") -> dict[str, float]:
        """Flattens the report, with distinct keys that TensorBoard, W&B and MLflow all accept.

        The leaf `.blocks[0].weight` becomes `grad/norm/blocks.0.weight`.
        """
        totals = {
            "global_norm": self.global_norm,
            "skipped": self.skipped,
            "total_skips": self.total_skips,
            "skip_streak": self.skip_streak,
            "num_exploding": len(self.exploding),
            "num_vanishing": len(self.vanishing),
            "num_nonfinite": len(self.nonfinite),
        }
        names = scalar_names(tuple(self.norms))
        leaves = {f"norm/{names[path]}": norm for path, norm in self.norms.items()}
        start = scalar_prefix(prefix)
        return {start + key: float(value) for key, value in (totals | leaves).items()}

    def raise_if_stuck(self, max_streak: int = 50) -> None:
        """Raises `StuckError` if a leaf was skipped or zeroed `max_streak` steps in a row."""
        max_streak = check_count(max_streak, "max_streak", least=1)
        stuck = {path: n for path, n in self._idle_streaks.items() if n >= max_streak}
        if not stuck:
            return
        blamed = [p for p, n in stuck.items() if self._last_blamed.get(p, 0) > self.step - n]
        blamed.sort(key=lambda path: -self._last_blamed[path])
        advice = (
            "Find the cause with `find_nan_origin`, or go back to a checkpoint."
            if self.nonfinite or not self.exploding
            else "Raise `max_norm` or use `adaptive()`, lower the learning rate, or clip instead."
        )
        raise StuckError(
            f"At step {self.step}, gradients have been skipped or zeroed {max(stuck.values())} "
            f"steps in a row, because of {list_paths(blamed) or 'leaves outside this report'}. "
            + advice,
            tuple(blamed),
        )

    def _joint_norm(self) -> float:
        norms = np.array(list(self.norms.values()), np.float64)
        peak = float(norms.max(initial=0))
        if peak == 0 or not math.isfinite(peak):
            return peak
        return peak * float(np.linalg.norm(norms / peak, self._ord))

    def __repr__(self) -> str:
        return f"<Report: {rendering.headline(self)}>"

    def __str__(self) -> str:
        return rendering.as_text(self)

    def __rich__(self) -> Any:
        return rendering.as_rich(self)

    def _repr_html_(self) -> str:
        return rendering.as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
