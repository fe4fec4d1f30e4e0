"""From the records of a log to one history, in little more memory than the result takes."""

import array
import collections
import dataclasses
import math
import reprlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from optax_gradguard._core.patterns import printable
from optax_gradguard._report.history import History
from optax_gradguard.writers._format import NONFINITE_WORDS, check_header
from optax_gradguard.writers._run import STATISTICS, VERDICTS, Run, Totals

_TYPE_CODES = {"float32": "f", "float64": "d"}
_KNOWN_FIELDS = frozenset(
    {"step", "scalars", "totals", "norms", "global_norm", "skipped", "bounds"}
    | {*VERDICTS, *STATISTICS}
)
_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class _Layout:
    """What a header says about the lines after it."""

    paths: tuple[str, ...]
    type_code: str


@dataclasses.dataclass
class _Table:
    """The packed rows of one field, and the entry that each belongs to."""

    entries: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    data: bytearray = dataclasses.field(default_factory=bytearray)

    def append(self, entry: int, row: bytes | bytearray) -> None:
        self.entries.append(entry)
        self.data += row


class Records:
    """Collects records. An error's message continues "line N ...".

    An entry is one measurement of one step. A record with other norms than the step had starts a
    new entry, and so drops the old one; any other record adds to the entry that is there.
    """

    def __init__(self) -> None:
        self._segments: list[tuple[_Layout, dict[str, _Table]]] = []
        self._layout_hash = 0
        self._stacked: set[str] = set()
        self._scalars: dict[str, _Table] = collections.defaultdict(_Table)
        self._entry_of_step: dict[int, int] = {}
        self._measurements: list[int] = []
        self._totals: Totals | None = None
        self._last_step = 0
        self._went_back_to: int | None = None

    @property
    def has_header(self) -> bool:
        return bool(self._segments)

    def add(self, record: dict[str, Any]) -> None:
        if "format" in record or not self.has_header:
            self._add_header(record)
        else:
            self._add_step({name: value for name, value in record.items() if value is not None})

    def _add_header(self, record: dict[str, Any]) -> None:
        check_header(record)
        paths, dtype = record.get("paths"), record.get("dtype")
        is_list = isinstance(paths, list) and all(isinstance(path, str) for path in paths)
        if not is_list or len(set(paths := tuple(paths or ()))) < len(paths):
            raise ValueError("needs `paths` to be a list of distinct strings")
        if not isinstance(dtype, str) or dtype not in _TYPE_CODES:
            raise _wrong("dtype", '"float32" or "float64"', dtype)
        stacked = _whole_numbers("stacked", record.get("stacked", []), below=len(paths))
        self._stacked.update(paths[i] for i in stacked)
        layout = _Layout(paths, _TYPE_CODES[dtype])
        if not self._segments or self._segments[-1][0] != layout:
            self._segments.append((layout, collections.defaultdict(_Table)))
            self._layout_hash = hash(layout)

    def _add_step(self, record: dict[str, Any]) -> None:
        if unknown := record.keys() - _KNOWN_FIELDS:
            raise ValueError(f"has the unknown field {reprlib.repr(min(unknown))}")
        step = record.get("step")
        if type(step) is not int or abs(step) >= 2**63:
            raise _wrong("step", "a whole number", step)
        layout, tables = self._segments[-1]
        code, width = layout.type_code, len(layout.paths)
        rows = {
            name: _pack(name, record[name], code, width) for name in STATISTICS if name in record
        }
        if "norms" in record:
            rows |= _measured_rows(record, code, width)
            self._measure(step, hash((self._layout_hash, rows["norms"], rows["global_norm"])))
        elif step not in self._entry_of_step or record.keys() - {"step", "scalars", *STATISTICS}:
            raise ValueError(f"has no `norms` for step {step}")
        entry = self._entry_of_step[step]
        for name, row in rows.items():
            tables[name].append(entry, row)
        scalars = record.get("scalars", {})
        if not isinstance(scalars, dict):
            raise _wrong("scalars", "an object", scalars)
        for name, value in scalars.items():
            if value is not None:
                self._scalars[name].append(entry, _pack(name, [value], "d", 1))
        if "totals" in record:
            self._totals = _read_totals(step, record["totals"], layout.paths)

    def _measure(self, step: int, measurement: int) -> None:
        known = self._entry_of_step.get(step)
        if known is None or self._measurements[known] != measurement:
            self._entry_of_step[step] = len(self._measurements)
            self._measurements.append(measurement)
            if known is not None and self._totals and self._totals.step >= step:
                self._totals = None
        if step <= self._last_step and len(self._measurements) > 1:
            self._went_back_to = step
        self._last_step = step

    def finish(self, notes: Sequence[str]) -> Run:
        """Builds the run. The records are used up."""
        steps = np.array(sorted(self._entry_of_step), np.int64)
        row_of_entry = np.full(len(self._measurements), -1)
        row_of_entry[[self._entry_of_step[step] for step in steps.tolist()]] = range(len(steps))
        layouts = [layout for layout, _ in self._segments]
        paths = tuple(dict.fromkeys(path for layout in layouts for path in layout.paths))
        real = np.result_type(*{layout.type_code for layout in layouts})
        column_of = {path: i for i, path in enumerate(paths)}

        def gather(name: str, dtype: Any, fill: Any, by_path: bool = True) -> np.ndarray:
            parts = [
                (
                    tables.pop(name),
                    layout.type_code if dtype is real else dtype,
                    [column_of[path] for path in layout.paths] if by_path else [0],
                )
                for layout, tables in self._segments
                if name in tables
            ]
            shape = (len(steps), len(paths) if by_path else 1)
            values = _assemble(parts, row_of_entry, shape, dtype, fill)
            return values if by_path else values[:, 0]

        present = {name for _, tables in self._segments for name in tables}
        optional = {n: gather(n, real, np.nan) for n in ("bounds", *STATISTICS) if n in present}
        shape = (len(steps), 1)

        def scalar(name: str, fill: float) -> np.ndarray:
            return _assemble([(self._scalars[name], "d", [0])], row_of_entry, shape, "d", fill)[
                :, 0
            ]

        nan_losses = steps[np.isnan(scalar("loss", 0))] if "loss" in self._scalars else steps[:0]
        history = History(
            steps=steps,
            paths=paths,
            norms=gather("norms", real, np.nan),
            verdicts=gather("verdicts", np.uint8, 0),
            global_norm=gather("global_norm", real, np.nan, by_path=False),
            skipped=gather("skipped", bool, False, by_path=False),
            scalars={name: scalar(name, np.nan) for name in self._scalars},
            stacked=frozenset(self._stacked),
            **optional,
        )
        if self._went_back_to is not None and steps[-1] > self._last_step:
            notes = [
                *notes,
                f"The run went back to step {self._went_back_to} and has reached step "
                f"{self._last_step}. The steps after that, up to {steps[-1]}, are from before.",
            ]
        return Run(history, self._totals, tuple(nan_losses.tolist()), tuple(notes))


def _assemble(
    parts: list[tuple[_Table, Any, list[int]]],
    row_of_entry: np.ndarray,
    shape: tuple[int, int],
    dtype: Any,
    fill: Any,
) -> np.ndarray:
    """Puts tables, each with its dtype and columns, into one array. Later rows win."""
    result = None
    for table, stored_as, columns in parts:
        rows = row_of_entry[np.asarray(table.entries)]
        values = np.frombuffer(table.data, stored_as).reshape(len(rows), len(columns))
        has_all_columns = columns == list(range(shape[1]))
        if len(parts) == 1 and has_all_columns and np.array_equal(rows, np.arange(shape[0])):
            return values.astype(dtype, copy=False)
        result = np.full(shape, fill, dtype) if result is None else result
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            kept = start + np.flatnonzero(rows[start : start + _ROWS_AT_ONCE] >= 0)
            result[rows[kept] if has_all_columns else np.ix_(rows[kept], columns)] = values[kept]
    return np.full(shape, fill, dtype) if result is None else result


def _measured_rows(record: dict[str, Any], code: str, width: int) -> dict[str, bytes]:
    verdicts = bytearray(width)
    for kind, verdict in VERDICTS.items():
        for column in _whole_numbers(kind, record.get(kind, []), below=width):
            verdicts[column] = verdict
    if not isinstance(skipped := record.get("skipped", False), bool):
        raise _wrong("skipped", "true or false", skipped)
    rows = {
        "norms": _pack("norms", record["norms"], code, width),
        "global_norm": _pack("global_norm", [record.get("global_norm")], code, 1),
        "verdicts": bytes(verdicts),
        "skipped": bytes([skipped]),
    }
    if isinstance(bounds := record.get("bounds"), list):
        rows["bounds"] = _pack("bounds", bounds, code, width)
    elif bounds is not None:
        rows["bounds"] = _pack("bounds", [bounds], code, 1) * width
    return rows


def _pack(name: str, values: Any, code: str, width: int) -> bytes:
    if not isinstance(values, list) or len(values) != width:
        found = f"a list of {len(values)}" if isinstance(values, list) else reprlib.repr(values)
        raise ValueError(
            f"needs `{name}` to have one number for each of {width} paths, not {found}"
        )
    try:
        return struct.pack(f"={width}{code}", *values)
    except (struct.error, OverflowError):
        pass
    numbers = [math.nan if x is None else float(x) if x in NONFINITE_WORDS else x for x in values]
    try:
        return struct.pack(f"={width}{code}", *numbers)
    except (struct.error, OverflowError):
        wrong = [x for x in numbers if not isinstance(x, int | float)]
        if wrong:
            raise _wrong(name, 'numbers, "NaN", "Infinity" or null', wrong[0]) from None
        raise ValueError(f"has a number in `{printable(name)}` too large for its dtype") from None


def _whole_numbers(name: str, values: Any, below: int) -> list[int]:
    if not isinstance(values, list) or not all(type(x) is int and 0 <= x < below for x in values):
        raise _wrong(name, f"a list of whole numbers from 0 to {below - 1}", values)
    return values


def _read_totals(step: int, totals: Any, paths: tuple[str, ...]) -> Totals:
    if not isinstance(totals, dict):
        raise _wrong("totals", "an object", totals)

    def by_path(name: str) -> dict[str, int]:
        values = _whole_numbers(f"totals.{name}", totals.get(name, []), below=step + 1)
        if name in totals and len(values) != len(paths):
            raise _wrong(f"totals.{name}", f"a list of {len(paths)}", values)
        return {path: value for path, value in zip(paths, values, strict=False) if value}

    (skips,) = _whole_numbers("totals.skips", [totals.get("skips", 0)], below=step + 1)
    counts = {kind: by_path(kind) for kind in VERDICTS}
    return Totals(step, skips, counts, by_path("first_nonfinite"))


def _wrong(name: str, expected: str, found: Any) -> ValueError:
    return ValueError(f"needs `{printable(name)}` to be {expected}, not {reprlib.repr(found)}")
