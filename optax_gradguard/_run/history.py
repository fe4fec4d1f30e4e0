"""The one type for values over time."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_gradguard._core.patterns import Pattern, matcher
from optax_gradguard._core.state import Verdict

_BY_PATH = ("norms", "verdicts", "bounds", "mean_abs", "max_abs", "vanishing_frac")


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

    def __post_init__(self) -> None:
        by_step = {"global_norm": self.global_norm, "skipped": self.skipped, **self.scalars}
        for arrays, shape in (
            (by_step, (len(self.steps),)),
            (self._by_path(), (len(self.steps), len(self.paths))),
        ):
            for name, array in arrays.items():
                if np.shape(array) != shape:
                    raise ValueError(f"`{name}` must have shape {shape}; got {np.shape(array)}.")

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        span = f"steps {self.steps[0]} to {self.steps[-1]}" if len(self) else "no steps"
        return f"<History: {span}, {len(self.paths)} leaves>"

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
            self, paths=paths, stacked=self.stacked.intersection(paths), **narrowed
        )

    def _by_path(self) -> dict[str, np.ndarray]:
        return {name: array for name in _BY_PATH if (array := getattr(self, name)) is not None}
