"""One source's records as packed tables, in little more memory than its histories will take."""

import array
import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard._run.branching.rewinds import (
    Line,
    Stamp,
    Visit,
    branch_of,
    latest_line,
    split_into_lines,
)
from optax_gradguard._run.model.history import NAN_SCALAR, History, tally
from optax_gradguard._run.model.identity import Identity
from optax_gradguard._run.model.sources import Source

_RECORDS_AT_ONCE = 4096
_BYTES = {"verdicts": np.uint8, "actions": np.uint8, "skipped": bool, "marks": bool}
_BY_STEP = ("global_norm", "skipped", "scalars", "events")


class Layout(NamedTuple):
    """What a header says about the numbers in its records."""

    paths: tuple[str, ...]
    type_code: str
    paths_hash: int


@dataclasses.dataclass
class _Table:
    """The packed values of one field, and the number of the record that each is from."""

    records: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    data: bytearray = dataclasses.field(default_factory=bytearray)


class SourceTables:
    """Collects the records of one source.

    A field is named as in `History`. One of a mapping has the group in front, as `scalars:loss`.
    """

    def __init__(self) -> None:
        self._tables: dict[tuple[int, str], dict[str, _Table]] = {}
        self._layouts: list[Layout] = []
        self._stamps: list[Stamp] = []
        self._steps: set[int] = set()
        self._stacked: set[str] = set()
        self._dry_run = False

    def declare(self, layout: Layout, stacked: Iterable[str], dry_run: bool) -> None:
        if (key := (layout.paths_hash, layout.type_code)) not in self._tables:
            self._tables[key] = collections.defaultdict(_Table)
            self._layouts.append(layout)
        self._stacked.update(stacked)
        self._dry_run = dry_run

    def has_step(self, step: int) -> bool:
        return step in self._steps

    def add(self, layout: Layout, stamp: Stamp, packed: Mapping[str, bytes]) -> None:
        tables = self._tables[layout.paths_hash, layout.type_code]
        for name, values in packed.items():
            table = tables[name]
            table.records.append(len(self._stamps))
            table.data += values
        self._stamps.append(stamp)
        self._steps.add(stamp.step)

    def finish(self, identity: Identity, as_one_line: bool) -> Source:
        """Builds the source, which uses the tables up."""
        lines = latest_line(self._stamps) if as_one_line else self._lines()
        visits = [visit for line in lines for visit in line.visits]
        arrays = self._arrays(visits)
        ends = np.cumsum([len(line.visits) for line in lines]).tolist()
        branches = []
        for line, end in zip(lines, ends, strict=True):
            own = slice(end - len(line.visits), end)
            history = self._history({name: x[own] for name, x in arrays.items()}, identity)
            branches.append(branch_of(line, history))
        measured = (x.step for x in reversed(self._stamps) if x.measurement is not None)
        return Source(identity.name or "", identity.member, tuple(branches), next(measured, 0))

    @functools.cached_property
    def _paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(path for layout in self._layouts for path in layout.paths))

    def _names(self) -> list[str]:
        names = (name for tables in self._tables.values() for name in tables)
        return list(dict.fromkeys(["norms", "verdicts", "global_norm", "skipped", *names]))

    def _lines(self) -> list[Line]:
        """Works out the branches, from a history that has one step for each record."""
        count = len(self._stamps)
        arrays = {
            name: self._gather(name, np.arange(count), count)
            for name in self._names()
            if name.startswith(("verdicts", "skipped", "marks:", "events:"))
        }
        arrays |= {"steps": np.arange(count), "norms": arrays["verdicts"]}
        by_record = self._history(arrays | {"global_norm": arrays["skipped"]}, None)
        return split_into_lines(self._stamps, functools.partial(tally, by_record))

    def _arrays(self, visits: Sequence[Visit]) -> dict[str, np.ndarray]:
        """Every field, with an entry for each visit. Later records of a visit win."""
        places, measured = np.full(len(self._stamps), -1), np.full(len(self._stamps), -1)
        for place, visit in enumerate(visits):
            for record in visit.records:
                places[record] = place
                # The verdicts that come with statistics give way to those of the norms.
                if visit.measurement is None or self._stamps[record].measurement is not None:
                    measured[record] = place
        arrays = {"steps": np.array([visit.step for visit in visits], np.int64)}
        for name in self._names():
            if name.startswith("scalars:"):
                is_nan = np.isnan(self._gather(name, places, len(visits), fill=0))
                if is_nan.any():
                    event = f"events:{NAN_SCALAR}{name.partition(':')[2]}"
                    arrays[event] = np.where(is_nan, 1.0, np.nan)
            arrays[name] = self._gather(
                name, measured if name == "verdicts" else places, len(visits)
            )
            for tables in self._tables.values():
                tables.pop(name, None)
        return arrays

    def _gather(self, name: str, places: np.ndarray, length: int, fill: Any = np.nan) -> np.ndarray:
        """Puts one field into an array, each record at its place, or nowhere for -1."""
        group = name.partition(":")[0]
        fixed = "d" if group in ("scalars", "events") else _BYTES.get(group)
        dtype = fixed or np.result_type(*{layout.type_code for layout in self._layouts})
        column_of = {path: i for i, path in enumerate(self._paths)}
        width = 1 if group in _BY_STEP else len(column_of)
        parts = []
        for layout, tables in zip(self._layouts, self._tables.values(), strict=True):
            if table := tables.get(name):
                columns = [0] if group in _BY_STEP else [column_of[path] for path in layout.paths]
                values = np.frombuffer(table.data, fixed or layout.type_code)
                own = places[np.asarray(table.records)]
                parts.append((own, columns, values.reshape(len(own), len(columns))))
        result = _assemble(parts, (length, width), dtype, 0 if group in _BYTES else fill)
        return result[:, 0] if group in _BY_STEP else result

    def _history(self, arrays: Mapping[str, np.ndarray], identity: Identity | None) -> History:
        fields: dict[str, Any] = {"scalars": {}, "events": {}, "signals": {}}
        for key, values in arrays.items():
            group, is_in_group, name = key.partition(":")
            if is_in_group:
                fields["signals" if group == "marks" else group][name] = values
            else:
                fields[group] = values
        if identity is not None:
            fields |= {"source": None if identity.is_main else identity.name}
            fields |= {"signal": identity.signal or "gradient", "_dry_run": self._dry_run}
        return History(paths=self._paths, stacked=frozenset(self._stacked), **fields)


def _assemble(
    parts: Sequence[tuple[np.ndarray, list[int], np.ndarray]],
    shape: tuple[int, int],
    dtype: Any,
    fill: Any,
) -> np.ndarray:
    """Puts blocks of values, each with its places and columns, into one array. Later ones win."""
    every_column = list(range(shape[1]))
    if len(parts) == 1:
        places, columns, values = parts[0]
        if columns == every_column and np.array_equal(places, np.arange(shape[0])):
            return values.astype(dtype, copy=False)
    # Pages of zeros that nothing is written to take no memory.
    result = np.zeros(shape, dtype) if fill == 0 else np.full(shape, fill, dtype)
    for places, columns, values in parts:
        for start in range(0, len(places), _RECORDS_AT_ONCE):
            kept = start + np.flatnonzero(places[start : start + _RECORDS_AT_ONCE] >= 0)
            where = places[kept] if columns == every_column else (places[kept, None], columns)
            result[where] = values[kept]
    return result
