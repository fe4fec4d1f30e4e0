"""What both writers do before they write: check the arguments, and leave out what is not new."""

import abc
import collections
import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._run.history import History
from optax_gradguard._run.report import Report
from optax_gradguard._run.run import STATISTICS, one_step

_REMEMBERED_STEPS = 10_000


class Entry(NamedTuple):
    """What is new about one step of a history."""

    step: int
    row: int
    has_norms: bool
    """Whether the norms are new. If not, the entry only adds to what the step has."""
    statistics: Mapping[str, np.ndarray]
    scalars: Mapping[str, float]


@dataclasses.dataclass(slots=True)
class _Written:
    """Hashes of what has been written for one step."""

    measurement: int | None
    extras: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)

    def keep_new(self, group: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values that have not been written, and counts them as written."""
        hashes = {(group, name): _hash(value) for name, value in values.items()}
        new = {key[1]: values[key[1]] for key, h in hashes.items() if self.extras.get(key) != h}
        self.extras |= hashes
        return new


class Writer(abc.ABC):
    """The part that `JsonlWriter` and `TensorBoardWriter` share."""

    def __init__(self) -> None:
        self._written: collections.OrderedDict[int, _Written] = collections.OrderedDict()
        self._newest_step = -math.inf
        self._closed = False

    def write(self, report_or_history: Report | History, /, **scalars: Any) -> None:
        """Writes the steps that are new. On all processes but the first, it writes nothing.

        Args:
            report_or_history: What `read_report` or `read_history` returned. A step that this
                writer has already written is left out, unless its norms differ, as they do
                after going back to a checkpoint.
            **scalars: Other values, such as `loss=loss`. A number belongs to the newest step.
                With a history, a vector of `n` numbers belongs to the newest `n` steps.
                None is left out.
        """
        if self._closed:
            raise ValueError(f"This {type(self).__name__} is closed. Make a new one to go on.")
        if not isinstance(report_or_history, Report | History):
            raise TypeError(
                "`write` takes a Report or a History, such as `gg.read_report(opt_state)`; "
                f"got a {type(report_or_history).__name__}."
            )
        report = report_or_history if isinstance(report_or_history, Report) else None
        history: Any = one_step(report) if report else report_or_history
        given = {name: value for name, value in scalars.items() if value is not None}
        if given and not len(history):
            raise ValueError(
                f"The history has no step yet for `{next(iter(given))}` to belong to. "
                "Before the first update, write `read_report(opt_state)`, which is step 0."
            )
        numbers, others = self._split(given)
        series = {name: _series(name, value, len(history)) for name, value in numbers.items()}
        # Asked only now, as it starts the backend, which `jax.distributed.initialize` must precede.
        if jax.process_index() != 0:
            return
        try:
            self._write(history, self._entries(history, series), report, others)
        except BaseException:
            # Better to write a step twice on the next try than never.
            self._written.clear()
            raise

    def close(self) -> None:
        """Finishes the log. Closing again does nothing."""
        if not self._closed:
            self._closed = True
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _split(self, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Takes out the values other than numbers that this kind of writer can write."""
        return values, {}

    @abc.abstractmethod
    def _write(
        self,
        history: History,
        entries: Iterator[Entry],
        report: Report | None,
        others: Mapping[str, Any],
    ) -> None: ...

    @abc.abstractmethod
    def _close(self) -> None: ...

    def _entries(self, history: History, series: Mapping[str, list[float]]) -> Iterator[Entry]:
        written, layout = self._written, hash(history.paths)
        tables = {name: x for name in STATISTICS if (x := getattr(history, name)) is not None}
        for row, step in enumerate(history.steps.tolist()):
            statistics = {k: x[row] for k, x in tables.items() if not np.isnan(x[row]).all()}
            is_new = False
            if statistics and not _has_norms(history, row):
                written.setdefault(step, _Written(None))
            else:
                measured = (history.norms[row], history.global_norm[row])
                measurement = hash((layout, *map(_hash, measured)))
                if is_new := step not in written or written[step].measurement != measurement:
                    self._forget_from(step)
                    written[step] = _Written(measurement)
            age = len(history) - row
            # In a History, NaN stands for a value that was not recorded.
            scalars = {k: float(x[row]) for k, x in history.scalars.items() if x[row] == x[row]}
            scalars |= {name: x[-age] for name, x in series.items() if age <= len(x)}
            scalars = written[step].keep_new("scalars", scalars)
            statistics = written[step].keep_new("statistics", statistics)
            if is_new or scalars or statistics:
                yield Entry(step, row, is_new, statistics, scalars)
        while len(written) > max(_REMEMBERED_STEPS, len(history)):
            written.popitem(last=False)

    def _forget_from(self, step: int) -> None:
        """Where the run went back, whatever follows is new too, even if it looks the same."""
        if step <= self._newest_step:
            for later in [known for known in self._written if known >= step]:
                del self._written[later]
        self._newest_step = step


def _has_norms(history: History, row: int) -> bool:
    """False for the statistics of an optimizer state, which must not displace a step's norms."""
    if history.bounds is not None or history.skipped[row]:
        return True
    return not (np.isnan(history.global_norm[row]) and np.isnan(history.norms[row]).all())


def _hash(values: Any) -> int:
    return hash(np.asarray(values, np.float64).tobytes())


def _series(name: str, value: Any, steps: int) -> list[float]:
    """Checks a keyword argument of `write`, and gives its values for the newest steps."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"`{name}` is traced. Call `write` outside `jit`, on the step's results.")
    if isinstance(value, jax.Array) and value.size > 1 and not value.is_fully_replicated:
        raise ValueError(f"`{name}` has a value for each device. Pass their mean.")
    values = np.asarray(float(value) if isinstance(value, numbers.Real) else value)
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(
            f"`{name}` must be a real number; got {found}. Pass a dict as `**values`, and "
            "histograms to a TensorBoardWriter."
        )
    if values.size != 1 and (values.ndim != 1 or values.size > steps):
        raise ValueError(
            f"`{name}` must be one number, or at most one for each of the {steps} step(s) being "
            f"written; got shape {values.shape}. Pass its mean, or keep a longer `history`."
        )
    return values.astype(np.float64).ravel().tolist()
