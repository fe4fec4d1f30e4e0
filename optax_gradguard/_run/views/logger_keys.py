"""What experiment loggers get of one step, under keys that every one of them accepts.

MLflow is the strictest: it takes few characters, at most 250 of them, and may use a key as a file
name on a disk that ignores case.
"""

import collections
import functools
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_gradguard._core.state import Verdict
from optax_gradguard._run.model.history import VERDICTS, History, happened
from optax_gradguard._run.model.totals import SKIPS, Totals
from optax_gradguard._signals import SIGNALS, Shape, Total, declared

_WORD = re.compile(r"[A-Za-z0-9_-]+")
# With a digest and the name of a signal, these two stay under MLflow's 250.
_LONGEST_NAME = 160
_LONGEST_PREFIX = 64


@functools.lru_cache(maxsize=16)
def scalar_names(paths: tuple[str, ...]) -> dict[str, str]:
    """Gives each path a distinct name: `['blocks'][0].weight` becomes `blocks.0.weight`."""
    names = {path: ".".join(_WORD.findall(path)) or "root" for path in paths}
    uses = collections.Counter(name.lower() for name in names.values())
    for path, name in names.items():
        if uses[name.lower()] > 1 or len(name) > _LONGEST_NAME:
            digest = hashlib.sha256(path.encode(errors="backslashreplace")).hexdigest()[:12]
            names[path] = f"{name[-_LONGEST_NAME:].lstrip('.')}-{digest}"
    return names


def scalar_prefix(prefix: str) -> str:
    """Checks a prefix, and ends it with a slash unless it is empty."""
    if prefix == "":
        return ""
    part = rf"{_WORD.pattern}(\.{_WORD.pattern})*"
    is_valid = isinstance(prefix, str) and re.fullmatch(rf"{part}(/{part})*/?", prefix)
    if not is_valid or len(prefix) > _LONGEST_PREFIX:
        raise ValueError(
            f"`prefix` may hold up to {_LONGEST_PREFIX} letters, digits, '_' and '-', with single "
            f"dots or slashes between them, as in 'train/grad'; got {prefix!r}."
        )
    return prefix.rstrip("/") + "/"


def subject_prefix(prefix: str, subject: str) -> str:
    """What the keys of a subject start with: such as `update/`, in place of the default `grad/`."""
    if subject == "gradient":
        return prefix
    return f"{'' if prefix == 'grad/' else prefix}{subject}/"


def logged_values(history: History, index: int, prefix: str) -> dict[str, float]:
    """What loggers get of one step's norms and verdicts, and of the signals that go with them."""
    verdicts, global_norm = history.verdicts[index], float(history.global_norm[index])
    leaves = _by_leaf("norm", history.paths, history.norms[index], verdicts == Verdict.NONFINITE)
    if not leaves and np.isnan(global_norm):
        return {}
    values = {
        "global_norm": global_norm,
        "skipped": history.skipped[index],
        **{f"num_{name}": np.count_nonzero(verdicts == code) for name, code in VERDICTS.items()},
        **leaves,
    }
    if totals := _totals_at(history, index):
        values["total_skips"] = totals.counts[SKIPS]
        values["skip_streak"] = totals.status.get("skip_streak", 0)
    start = subject_prefix(prefix, history.signal)
    own = {start + key: float(value) for key, value in values.items()}
    return own | logged_signals(history, index, prefix)


def logged_signals(
    history: History, index: int, prefix: str, *, keeps_nan: bool = False
) -> dict[str, float]:
    """What loggers get of the signals that go with one step's norms.

    A NaN among a signal's rows is taken for a gap and left out, unless `keeps_nan` is set.
    """
    values: dict[str, float] = {}
    keepers = {SIGNALS[name].kept_by for name in history.signals if name in SIGNALS}
    for signal in SIGNALS.values():
        if not (signal.logger_key and signal.goes_with_norms and signal.kept_by in keepers):
            continue
        key, table = _key(signal.logger_key, history, prefix), history.signals.get(signal.name)
        if signal.shape == Shape.ROW_NUMBERS and table is not None:
            values |= _by_leaf(key, history.paths, table[index], keeps_nan)
        elif signal.shape == Shape.ROW_MARKS and table is not None:
            values[key] = float(table[index].sum())
        elif signal.shape == Shape.EVENT and signal.total == Total.NONE:
            values[key] = float(happened(history, signal.name)[index])
        elif signal.shape == Shape.EVENT and (totals := _totals_at(history, index)):
            values[key] = float(totals.counts[signal.name, None])
    return values


def logged_additions(
    history: History,
    index: int,
    prefix: str,
    rows: Mapping[str, np.ndarray],
    scalars: Mapping[str, float],
) -> dict[str, float]:
    """What loggers get of what was added to a step. The user's scalars keep their names."""
    ours = {signal.name for signal in declared(Shape.NUMBER)}
    values = {name: x for name, x in scalars.items() if name not in ours}
    for signal in declared(Shape.ROW_NUMBERS, Shape.NUMBER):
        key = signal.logger_key and _key(signal.logger_key, history, prefix)
        if key and signal.name in rows:
            is_bad = history.verdicts[index] == Verdict.NONFINITE
            values |= _by_leaf(key, history.paths, rows[signal.name], is_bad)
        elif key and signal.name in scalars:
            values[key] = scalars[signal.name]
    return values


def _totals_at(history: History, index: int) -> Totals | None:
    totals = history._totals
    return totals if totals and totals.step == history.steps[index] else None


def _key(logger_key: str, history: History, prefix: str) -> str:
    """A key with no subject of its own is about what the history's norms are of."""
    subject, _, quantity = logger_key.rpartition("/")
    return subject_prefix(prefix, subject or history.signal) + quantity


def _by_leaf(key: str, paths: tuple[str, ...], values: np.ndarray, is_nan: Any) -> dict[str, float]:
    """A key for each leaf whose value was recorded. `is_nan` marks where NaN is such a value."""
    recorded = (~np.isnan(values) | is_nan).tolist()
    triples = zip(scalar_names(paths).values(), values.tolist(), recorded, strict=True)
    return {f"{key}/{name}": value for name, value, is_recorded in triples if is_recorded}
