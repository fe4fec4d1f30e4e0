"""From the records of a log to one history, in little more memory than the result takes."""

import array
import collections
import dataclasses
import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from optax_gradguard._run.history import History
from optax_gradguard._run.run import STATISTICS, VERDICTS, Run, Totals
from optax_gradguard._storage import fields
from optax_gradguard._storage.format import check_header, whole_number

_TYPE_CODES = {"float32": "f", "float64": "d"}
_FIELDS_WITH_NORMS = frozenset({"norms", "global_norm", "skipped", "bounds", "totals"})
_KNOWN_FIELDS = _FIELDS_WITH_NORMS | {"step", "scalars", *VERDICTS, *STATISTICS}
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
    new entry, and so drops the old one; any other record adds to the entry that is there. Element
    statistics may start an entry, whose norms come later or never.
    """

    def __init__(self) -> None:
        self._segments: list[tuple[_Layout, dict[str, _Table]]] = []
        self._layout_hash = 0
        self._stacked: set[str] = set()
        self._scalars: dict[str, _Table] = collections.defaultdict(_Table)
        self._entry_of_step: dict[int, int] = {}
        self._measurements: list[int | None] = []
        self._totals: Totals | None = None
        self._inherited: dict[str, Totals] = {}
        self._last_step = self._furthest_step = -math.inf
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
        if not isinstance(paths, list) or len({x for x in paths if type(x) is str}) < len(paths):
            raise ValueError("needs `paths` to be a list of distinct strings")
        if not isinstance(dtype, str) or dtype not in _TYPE_CODES:
            raise fields.wrong("dtype", '"float32" or "float64"', dtype)
        stacked = fields.whole_numbers("stacked", record.get("stacked", []), below=len(paths))
        self._stacked.update(paths[i] for i in stacked)
        layout = _Layout(tuple(paths), _TYPE_CODES[dtype])
        if not self._segments or self._segments[-1][0] != layout:
            self._segments.append((layout, collections.defaultdict(_Table)))
            self._layout_hash = hash(layout)

    def _add_step(self, record: dict[str, Any]) -> None:
        if unknown := record.keys() - _KNOWN_FIELDS:
            raise ValueError(f"has the unknown field {reprlib.repr(min(unknown))}")
        if (step := whole_number(record.get("step"))) is None:
            raise fields.wrong("step", "a whole number", record.get("step"))
        layout, tables = self._segments[-1]
        code, width = layout.type_code, len(layout.paths)
        rows = {
            name: fields.pack(name, record[name], code, width)
            for name in STATISTICS
            if name in record
        }
        if "norms" in record:
            rows |= fields.measured_rows(record, code, width)
            self._measure(step, hash((self._layout_hash, rows["norms"], rows["global_norm"])))
        elif record.keys() & _FIELDS_WITH_NORMS or not (
            rows or (step in self._entry_of_step and record.keys() <= {"step", "scalars"})
        ):
            raise ValueError(f"has no `norms` for step {step}")
        elif step not in self._entry_of_step:
            self._add_entry(step, None)
        entry = self._entry_of_step[step]
        if self._measurements[entry] is None and rows:
            rows["verdicts"] = fields.pack_verdicts(record, width)
        for name, row in rows.items():
            tables[name].append(entry, row)
        scalars = record.get("scalars", {})
        if not isinstance(scalars, dict):
            raise fields.wrong("scalars", "an object", scalars)
        for name, value in scalars.items():
            if value is not None:
                self._scalars[name].append(entry, fields.pack(name, [value], "d", 1))
        if "totals" in record:
            self._add_totals(fields.read_totals(step, record["totals"], layout.paths), layout.paths)

    def _add_totals(self, totals: Totals, paths: tuple[str, ...]) -> None:
        """Takes the latest totals. A renamed leaf's earlier faults stay with its earlier name."""
        former = set(self._segments[0][0].paths)
        if not former.issubset(paths):
            inherited = {p: self._inherited.setdefault(p, totals) for p in set(paths) - former}
            totals = totals.without(inherited).with_others(self._totals, set(paths))
        self._totals = totals

    def _measure(self, step: int, measurement: int) -> None:
        known = self._entry_of_step.get(step)
        if known is not None and self._measurements[known] is None:
            self._measurements[known] = measurement
        elif known is None or self._measurements[known] != measurement:
            self._add_entry(step, measurement)
            if known is not None and self._totals and self._totals.step >= step:
                self._totals = None
        if step <= self._last_step:
            self._went_back_to = step
        self._last_step, self._furthest_step = step, max(step, self._furthest_step)

    def _add_entry(self, step: int, measurement: int | None) -> None:
        self._entry_of_step[step] = len(self._measurements)
        self._measurements.append(measurement)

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

        def scalar(name: str, fill: float) -> np.ndarray:
            parts = [(self._scalars[name], "d", [0])]
            return _assemble(parts, row_of_entry, (len(steps), 1), "d", fill).ravel()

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
        if self._furthest_step > self._last_step:
            notes = [
                *notes,
                f"The run went back to step {self._went_back_to} and has reached step "
                f"{self._last_step}. The steps after that, up to {self._furthest_step}, are from "
                "before.",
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
            result[rows[kept] if has_all_columns else (rows[kept, None], columns)] = values[kept]
    return np.full(shape, fill, dtype) if result is None else result
