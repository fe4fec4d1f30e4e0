"""What a plot can show of a `History`, and at which steps."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard._run.model.history import History, added_rows
from optax_gradguard._signals import SIGNALS, Shape, declared


class Quantity(NamedTuple):
    """Values as steps by paths. Those that are not finite are not drawn as numbers."""

    label: str
    values: np.ndarray
    nonfinite: np.ndarray
    """Where the gradient held a NaN or Inf. Any other NaN among the values was not recorded."""
    is_fraction: bool = False
    is_linear: bool = False
    """Whether it is no fraction, and still does not suit a log scale."""
    thinning: np.ufunc = np.fmax

    def recorded(self) -> np.ndarray:
        """The indices of the steps at which it was recorded; or of all, if it never was."""
        known = np.flatnonzero(~np.isnan(self.values).all(1) | self.nonfinite.any(1))
        return known if known.size else np.arange(len(self.values))

    def take(self, indices: Any = slice(None), columns: Any = slice(None)) -> tuple[Any, Any]:
        """Some values, NaN where they are no number to draw, and where they are non-finite."""
        values = self.values[indices][..., columns]
        bad = self.nonfinite[indices][..., columns] | np.isinf(values)
        return np.where(bad, np.nan, values.astype(np.float64)), bad


def check_history(history: Any) -> None:
    """Refuses what cannot be plotted, before a figure is made."""
    if not isinstance(history, History):
        raise TypeError(
            f"`history` must be a History, from `read_history`, `load_history` or "
            f"`GradDiagnostics.history`; got a {type(history).__name__}."
        )
    if not len(history):
        raise ValueError("`history` has no steps to plot. Record one with `update` first.")
    if not history.paths:
        raise ValueError("`history` has no leaves to plot. Check the pattern given to `select`.")


def check_norms(history: Any) -> None:
    """Also refuses a history that has element statistics alone."""
    check_history(history)
    if np.isnan(history.norms).all() and not history.nonfinite.all():
        raise ValueError(
            "`history` has no norms. Add `track_grad_norms(history=K)` to the optimizer, and "
            "plot `read_history(opt_state)`."
        )


def norms(history: History) -> Quantity:
    return Quantity("norm", history.norms, history.nonfinite)


def signal(history: History, name: str) -> Quantity:
    """A declared signal that has a number for each leaf."""
    tables = {**history.signals, **added_rows(history)}
    known = [x.name for x in declared(Shape.ROW_NUMBERS) if x.name in tables]
    if name not in known:
        raise ValueError(
            f"`of` must be None or one of this history's signals, {known}; got {name!r}."
        )
    found = SIGNALS[name]
    is_linear = found.look == "linear" or bool((tables[name] < 0).any())
    return Quantity(
        found.label,
        tables[name],
        history.nonfinite,
        found.look == "share",
        is_linear,
        found.thinning,
    )


def magnitudes(history: History) -> list[Quantity]:
    """The mean and largest absolute value; or the norm, if those were not recorded."""
    known = [name for name in ("mean_abs", "max_abs") if getattr(history, name) is not None]
    return [signal(history, name) for name in known] or [norms(history)]


def vanishing(history: History) -> Quantity:
    """The fraction of vanishing elements; or the verdict, if that was not recorded."""
    if history.vanishing_frac is None:
        flags = np.where(np.isnan(history.norms), np.float32(np.nan), history.vanishing)
        return Quantity("norm under min_norm (1: yes)", flags, history.nonfinite, True)
    return signal(history, "vanishing_frac")


def index_of(quantity: Quantity, step: Any) -> int:
    """Checks an index into the steps. None means the latest at which there are values."""
    count = len(quantity.values)
    if step is None:
        return int(quantity.recorded()[-1])
    if isinstance(step, bool) or not isinstance(step, numbers.Integral):
        raise TypeError(f"`step` must be a whole number or None; got {step!r}.")
    if not -count <= int(step) < count:
        raise IndexError(
            f"`step` is an index into the {count} recorded steps, from {-count} to {count - 1}, "
            f"and not a step number; got {step}."
        )
    return int(step) % count
