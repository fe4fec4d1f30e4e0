"""One step's norms and verdicts, as plain Python values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_gradguard._core.checks import check_count
from optax_gradguard._core.patterns import Pattern, matcher
from optax_gradguard._core.state import Action
from optax_gradguard._run.model.history import (
    VERDICTS,
    History,
    at_steps,
    given_scalars,
    happened,
    joint_norm,
    marks_of,
    nonfinite_losses,
)
from optax_gradguard._run.model.sources import GuardStatus
from optax_gradguard._run.model.totals import ROLLBACKS, SKIPS
from optax_gradguard._run.views.logger_keys import (
    logged_additions,
    logged_signals,
    scalar_names,
    scalar_prefix,
)
from optax_gradguard._run.views.ranking import worst_first
from optax_gradguard._signals import RATE_FACTOR
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._text.numbers import count_of
from optax_gradguard._text.table import Table, as_rich

_DONE = {
    Action.FLAG: "flagged only",
    Action.CLIP: "clipped",
    Action.ZERO: "zeroed",
    Action.SKIP_LEAF: "leaf skipped",
    Action.SKIP_STEP: "step skipped",
}
_COLOURS = {
    "nonfinite": "bold red",
    "nonfinite update": "bold red",
    "exploding": "yellow",
    "vanishing": "cyan",
}
# With its headline, a printed report then fits in a glance.
_MOST_LINES = 10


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
        signal: What the norms are of, as in `History`.
        nonfinite_loss: Whether this step's `value=` was NaN or Inf.
        weight_norms: The norm of each leaf's weights. This and the rest come from `stabilize`,
            and are empty, false or 0 without it, apart from a factor of 1.
        update_ratios: The norm of each leaf's update, as it was taken, over that of its weights.
        limited: For the leaves whose update was scaled down, the ratio that was asked for.
        nonfinite_updates: For the leaves in which the optimizer made a NaN or Inf at this step,
            how often it has done so.
        rate_factor: What the learning rate is multiplied by. It is 1 on a healthy run.
        diverged: Whether the loss has risen above the run's best and stayed there.
        rollbacks: Rollbacks since `init`.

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
    signal: str
    nonfinite_loss: bool
    weight_norms: dict[str, float]
    update_ratios: dict[str, float]
    limited: dict[str, float]
    nonfinite_updates: dict[str, int]
    rate_factor: float
    diverged: bool
    rollbacks: int
    _latest: History = dataclasses.field(compare=False)
    _lower_bounds: dict[str, float]
    _actions: dict[str, int]
    _idle_streaks: dict[str, int]
    _last_blamed: dict[str, int]
    _ord: float

    @property
    def flagged(self) -> dict[str, float]:
        """The norms of the leaves that have any verdict, or a NaN or Inf in their update."""
        flagged = {*self.exploding, *self.vanishing, *self.nonfinite, *self.nonfinite_updates}
        return {path: norm for path, norm in self.norms.items() if path in flagged}

    def select(self, pattern: Pattern) -> "Report":
        """Keeps the leaves that match. What describes the whole step stays as it is."""
        kept = set(filter(matcher(pattern, self._latest.stacked), self.norms))
        narrowed: dict[str, Any] = {
            name: {path: value for path, value in values.items() if path in kept}
            for name, values in vars(self).items()
            if isinstance(values, dict)
        }
        return dataclasses.replace(self, _latest=self._latest.select(pattern), **narrowed)

    def group(self, groups: Mapping[str, Pattern]) -> dict[str, float]:
        """Gives one norm for each named pattern: that of its leaves as one vector."""
        if not isinstance(groups, Mapping):
            raise TypeError(f"`groups` must be a dict from name to pattern; got {groups!r}.")
        parts = {name: [*self.select(pattern).norms.values()] for name, pattern in groups.items()}
        return {name: joint_norm(norms, self._ord) for name, norms in parts.items()}

    def to_scalars(self, prefix: str = "grad") -> dict[str, float]:
        """Flattens the report, with distinct keys that TensorBoard, W&B and MLflow all accept.

        The leaf `.blocks[0].weight` becomes `grad/norm/blocks.0.weight`. What `stabilize` adds
        is under `weight/` and `update/`.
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
        values = {start + key: value for key, value in (totals | leaves).items()}
        if self._latest.steps[0]:
            scalars = {
                k: x.values[0] for k, x in given_scalars(self._latest).items() if k != "loss"
            }
            values |= logged_signals(self._latest, 0, start, keeps_nan=True)
            values |= logged_additions(self._latest, 0, start, {}, scalars)
        return {key: float(value) for key, value in values.items()}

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

    def _verdicts(self) -> dict[str, Mapping[str, Any]]:
        found = self.nonfinite, self.nonfinite_updates, self.exploding, self.vanishing
        return dict(zip(_COLOURS, found, strict=True))

    def _headline(self) -> str:
        leaves = count_of(len(self.norms), "leaf", "leaves")
        if self.step == 0:
            return f"step 0: no update yet, {leaves}"
        verdicts = [f"{len(found)} {name}" for name, found in self._verdicts().items() if found]
        norm = (
            "global norm" if self.signal == "gradient" else f"{self.signal.replace('_', ' ')} norm"
        )
        text = f"step {self.step}: {norm} {self.global_norm:.3g}, "
        text += f"{', '.join(verdicts) or 'none flagged'} of {leaves}"
        text += "; the loss was NaN or Inf" if self.nonfinite_loss else ""
        if self.skipped:
            text += f"; step skipped ({self.skip_streak} in a row, {self.total_skips} in all)"
        elif self.total_skips:
            text += f"; {self.total_skips} skipped earlier"
        if self.rate_factor < 1:
            verb = "would be" if self._latest._dry_run else "is"
            text += f"; the rate {verb} multiplied by {self.rate_factor:.2g}"
        elif self.limited:
            text += (
                f"; {len(self.limited)} {'over the limit' if self._latest._dry_run else 'limited'}"
            )
        text += "; the loss has diverged" if self.diverged else ""
        text += f"; {count_of(self.rollbacks, 'rollback')}" if self.rollbacks else ""
        return text + (
            "; global norm clipped" if happened(self._latest, "global_clip").any() else ""
        )

    def _table(self) -> Table:
        """The worst leaves, or the largest if all is well."""
        if self.step == 0 or not self.norms:
            return Table(self._headline())
        flagged = self.flagged
        paths = list(flagged or self.norms)
        norms = np.array([self.norms[path] for path in paths])
        with np.errstate(all="ignore"):
            excess = norms / [self.bounds.get(path, 0) for path in paths]
            order = worst_first(
                nonfinite=[
                    path in self.nonfinite or path in self.nonfinite_updates for path in paths
                ],
                exploding=np.where([path in self.exploding for path in paths], excess, 0),
                vanishing=np.where([path in self.vanishing for path in paths], 1 / norms, 0),
                sizes=np.zeros(len(paths)) if flagged else norms,
            )
        lines = [("leaf", "norm", "verdict", "bound", "action")]
        lines += [self._line(paths[i]) for i in order[:_MOST_LINES]]
        rest = len(paths) - _MOST_LINES
        note = f"... and {rest} more {'flagged' if flagged else 'with smaller norms'}"
        styles = [_COLOURS.get(line[2], "") for line in lines]
        return Table(self._headline(), lines, styles, note if rest > 0 else "")

    def _line(self, path: str) -> tuple[str, str, str, str, str]:
        verdict = next((name for name, found in self._verdicts().items() if path in found), "")
        bound = (self._lower_bounds if verdict == "vanishing" else self.bounds).get(path)
        action = Action.SKIP_STEP if self.skipped else Action(self._actions.get(path, 0))
        if verdict == "nonfinite update" and not self._latest._dry_run:
            action = Action.ZERO
        return (
            list_paths([path]),
            f"{self.norms[path]:.3g}",
            verdict or "ok",
            "-" if bound is None else f"{bound:.3g}",
            _DONE[action] if verdict else "-",
        )

    def __repr__(self) -> str:
        return f"<Report: {self._headline()}>"

    def __str__(self) -> str:
        return self._table().as_text()

    def __rich__(self) -> Any:
        return as_rich(self._table().styled())

    def _repr_html_(self) -> str:
        return self._table().as_html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def report_of(history: History, status: GuardStatus) -> Report:
    """The last step of a history that was read from a state."""
    latest = history if len(history) == 1 else at_steps(history, history.steps == history.steps[-1])
    paths, totals, step = latest.paths, latest._totals, int(latest.steps[0])
    assert totals is not None and latest.bounds is not None and latest.actions is not None

    def by_path(values: np.ndarray, where: np.ndarray | None = None) -> dict[str, Any]:
        """The entries that are marked, or else those that are not zero."""
        rows = np.flatnonzero((values if where is None else where)[: len(paths)])
        return dict(zip([paths[i] for i in rows.tolist()], values[rows].tolist(), strict=True))

    def signal(name: str, where: np.ndarray) -> dict[str, Any]:
        return by_path(latest.signals[name][0], where) if step and name in latest.signals else {}

    def marked(mark: str) -> np.ndarray:
        return marks_of(latest, mark)[0]

    counts = {path: {"exploding": 0, "vanishing": 0, "nonfinite": 0} for path in paths}
    for (mark, path), count in totals.counts.items():
        if path is not None and mark in VERDICTS:
            counts[path][mark] = count
    norms, every = latest.norms[0] if step else np.zeros(len(paths)), np.ones(len(paths), bool)
    bad_updates = by_path(marked("update/nonfinite"))
    return Report(
        step=step,
        norms=dict(zip(paths, norms.tolist(), strict=True)),
        exploding=by_path(norms, marked("exploding")),
        vanishing=by_path(norms, marked("vanishing")),
        nonfinite=by_path(norms, marked("nonfinite")),
        bounds=by_path(latest.bounds[0], np.isfinite(latest.bounds[0])),
        global_norm=float(latest.global_norm[0]) if step else 0.0,
        skipped=bool(latest.skipped[0]),
        total_skips=totals.counts[SKIPS],
        skip_streak=totals.status.get("skip_streak", 0),
        counts=counts,
        first_nonfinite={
            p: x for (mark, p), x in totals.firsts.items() if mark == "nonfinite" and p is not None
        },
        signal=latest.signal,
        nonfinite_loss=bool(nonfinite_losses(latest)[0]),
        weight_norms=signal("weight/norm", every),
        update_ratios=signal("update/ratio", every),
        limited=signal("update/asked", marked("update/limited")),
        nonfinite_updates={path: totals.counts["update/nonfinite", path] for path in bad_updates},
        rate_factor=float(np.nan_to_num(latest.scalars.get(RATE_FACTOR, [1])[0], nan=1)),
        diverged=bool(happened(latest, "diverged")[0]),
        rollbacks=totals.counts[ROLLBACKS],
        _latest=latest,
        _lower_bounds=by_path(status.lower_bounds, marked("vanishing")),
        _actions=by_path(latest.actions[0]),
        _idle_streaks=by_path(status.idle_streaks),
        _last_blamed=by_path(status.last_blamed),
        _ord=status.ord,
    )


def as_history(report: Report) -> History:
    """A report as a history of one step. At step 0 its norms are unrecorded."""
    latest = report._latest
    if latest.steps[0] == report.step:
        return latest
    # The step was replaced by the user, so the totals no longer count up to it.
    return dataclasses.replace(latest, steps=np.array([report.step], np.int64), _totals=None)
