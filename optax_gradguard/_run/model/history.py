"""The one type for values over time."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_gradguard._core.patterns import Pattern, matcher
from optax_gradguard._core.state import Verdict
from optax_gradguard._run.model.totals import ROLLBACKS, SKIPS, Key, Totals, by_leaf
from optax_gradguard._text.escaping import printable

VERDICTS = {
    "nonfinite": Verdict.NONFINITE,
    "exploding": Verdict.EXPLODING,
    "vanishing": Verdict.VANISHING,
}
STATISTICS = ("mean_abs", "max_abs", "vanishing_frac")
UNKNOWN_ACTION = 255
NAN_SCALAR = "nan/"
"""With a scalar's name after it, the event of that scalar being NaN and not just unrecorded."""

_BY_PATH = ("norms", "verdicts", "bounds", "actions", *STATISTICS)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class History:
    """Norms and verdicts over many steps, as NumPy arrays, oldest step first.

    The two-dimensional arrays are steps by paths. An entry that was not recorded is NaN, and a
    gradient that was NaN is told from it by `nonfinite`.

    Attributes:
        steps: The step numbers, increasing.
        paths: The path of each column.
        norms: The norm of each leaf, from before any action.
        verdicts: 0 for none, 1 for exploding, 2 for vanishing and 3 for non-finite.
        global_norm: The norm of the whole gradient at each step.
        skipped: Whether each step was skipped whole.
        bounds: The upper bounds in force, Inf where there was none; or None if unknown.
        scalars: Other values by name, such as `"loss"`, with one entry for each step.
        mean_abs: The mean absolute value of each leaf's elements, or None if unknown.
        max_abs: Their largest absolute value, or None if unknown.
        vanishing_frac: The fraction of them under the threshold, or None if unknown.
        stacked: The paths that are layers of a stacked leaf.
        source: The place of the state that it is from. None stands for a run's main state.
        signal: What the norms are of: `"gradient"`, `"update"`, `"weight"` or `"model_state"`.
        actions: What each leaf's verdict made the guard do: 0 nothing, 1 clip, 2 zero, 3 skip the
            leaf, 4 skip the step, and 255 if that was not recorded. None if none was.
        signals: More steps-by-paths arrays, by names such as `"weight/norm"`. Those of booleans
            mark leaves, as `"update/limited"` does.
        events: What happened to whole steps, by names such as `"global_clip"`. Each has an entry
            for each step, which is NaN where it did not happen.

    Examples:
        >>> tx = gg.track_grad_norms(history=2)
        >>> opt_state = tx.init({"w": jnp.zeros(())})
        >>> for norm in [1.0, 2.0, 3.0]:
        ...     _, opt_state = tx.update({"w": jnp.array(norm)}, opt_state)
        >>> history = gg.read_history(opt_state)
        >>> history.steps.tolist(), history.norms.tolist()
        ([2, 3], [[2.0], [3.0]])
    """

    steps: np.ndarray
    paths: tuple[str, ...]
    norms: np.ndarray
    verdicts: np.ndarray
    global_norm: np.ndarray
    skipped: np.ndarray
    bounds: np.ndarray | None = None
    scalars: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    mean_abs: np.ndarray | None = None
    max_abs: np.ndarray | None = None
    vanishing_frac: np.ndarray | None = None
    stacked: frozenset[str] = frozenset()
    source: str | None = None
    signal: str = "gradient"
    actions: np.ndarray | None = None
    signals: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    events: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _totals: Totals | None = None
    _dry_run: bool = False

    def __post_init__(self) -> None:
        by_step = {"global_norm": self.global_norm, "skipped": self.skipped, **self.scalars}
        for arrays, shape in (
            (by_step, (len(self.steps),)),
            (self.events, (len(self.steps),)),
            ({**self._by_path(), **self.signals}, (len(self.steps), len(self.paths))),
        ):
            for name, array in arrays.items():
                if np.shape(array) != shape:
                    raise ValueError(f"`{name}` must have shape {shape}; got {np.shape(array)}.")

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        span = f"steps {self.steps[0]} to {self.steps[-1]}" if len(self) else "no steps"
        what = "" if self.signal == "gradient" else f" of the {self.signal.replace('_', ' ')}"
        place = f" at {printable(self.source)}" if self.source else ""
        return f"<History{what}{place}: {span}, {len(self.paths)} leaves>"

    @property
    def exploding(self) -> np.ndarray:
        """Where a leaf was above its upper bound."""
        return self.verdicts == Verdict.EXPLODING

    @property
    def vanishing(self) -> np.ndarray:
        """Where a leaf was below its lower bound."""
        return self.verdicts == Verdict.VANISHING

    @property
    def nonfinite(self) -> np.ndarray:
        """Where a leaf held a NaN or Inf."""
        return self.verdicts == Verdict.NONFINITE

    @property
    def losses(self) -> np.ndarray | None:
        """The loss at each step, or None if unknown."""
        return self.scalars.get("loss")

    def select(self, pattern: Pattern) -> "History":
        """Keeps the leaves that match. What describes a whole step stays as it is."""
        matches = matcher(pattern, self.stacked)
        columns = [i for i, path in enumerate(self.paths) if matches(path)]
        paths = tuple(self.paths[i] for i in columns)
        narrowed: dict[str, Any] = {name: x[:, columns] for name, x in self._by_path().items()}
        return dataclasses.replace(
            self,
            paths=paths,
            stacked=self.stacked.intersection(paths),
            signals={name: x[:, columns] for name, x in self.signals.items()},
            _totals=self._totals and self._totals.narrowed(paths),
            **narrowed,
        )

    def _by_path(self) -> dict[str, np.ndarray]:
        return {name: array for name in _BY_PATH if (array := getattr(self, name)) is not None}


def measured(history: History) -> np.ndarray:
    """Marks the steps whose norms were recorded. Others have only scalars or statistics."""
    known = ~np.isnan(history.global_norm) | history.skipped.astype(bool)
    rest = np.flatnonzero(~known)
    known[rest] = ~np.isnan(history.norms[rest]).all(axis=1)
    if history.bounds is not None:
        known[rest] |= ~np.isnan(history.bounds[rest]).all(axis=1)
    return known


def marks_of(history: History, mark: str) -> np.ndarray:
    """Where a leaf had a verdict, or a mark among the `signals`."""
    if mark in VERDICTS:
        return history.verdicts == VERDICTS[mark]
    found = history.signals.get(mark)
    return np.zeros(history.verdicts.shape, bool) if found is None else found


def happened(history: History, event: str) -> np.ndarray:
    """Marks the steps that had an event."""
    values = history.events.get(event)
    return np.zeros(len(history), bool) if values is None else ~np.isnan(values)


def nonfinite_scalars(history: History, name: str) -> np.ndarray:
    """Marks the steps at which a scalar was NaN or Inf."""
    marks = happened(history, NAN_SCALAR + name)
    if name == "loss":
        marks |= happened(history, "nonfinite_loss")
    return marks | np.isinf(history.scalars[name]) if name in history.scalars else marks


def tally(history: History, which: Any = slice(None)) -> Counter[Key]:
    """Counts in some steps, given as an index into them, all that a state keeps totals of."""
    counts: Counter[Key] = Counter()
    verdicts = history.verdicts[which]
    marks = {kind: verdicts == code for kind, code in VERDICTS.items()} if verdicts.any() else {}
    marks |= {name: x[which] for name, x in history.signals.items() if x.dtype == bool}
    for mark, marked in marks.items():
        counts.update(by_leaf(mark, history.paths, np.count_nonzero(marked, axis=0)))
    counts[SKIPS] = int(np.count_nonzero(history.skipped[which]))
    if "rollback" in history.events:
        counts[ROLLBACKS] = int(np.count_nonzero(~np.isnan(history.events["rollback"][which])))
    return +counts


def with_events(history: History, **marks: np.ndarray) -> History:
    """Adds events at the marked steps. One that marks none is left out."""
    events = {name: np.where(x, 1.0, np.nan) for name, x in marks.items() if x.any()}
    return dataclasses.replace(history, events={**history.events, **events}) if events else history


def with_scalar(history: History, name: str, values: np.ndarray, given: np.ndarray) -> History:
    """Sets a scalar at the steps marked as `given`, where a NaN is then a value and not a gap."""
    if not given.any():
        return history
    was_nan = happened(history, NAN_SCALAR + name)
    values = np.where(given, values.astype(np.float64), history.scalars.get(name, np.nan))
    events = {key: x for key, x in history.events.items() if key != NAN_SCALAR + name}
    history = dataclasses.replace(history, scalars={**history.scalars, name: values}, events=events)
    return with_events(history, **{NAN_SCALAR + name: (given | was_nan) & np.isnan(values)})


def in_any_leaf(marks: np.ndarray) -> np.ndarray:
    """From marks of steps by leaves to marks of steps."""
    return np.asarray(marks.any(axis=1))
