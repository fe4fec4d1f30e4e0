"""One source's records as packed tables, in little more memory than its histories will take."""

import array
import collections
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_gradguard import _limits as limits
from optax_gradguard._run.branching import Stamp, Visit, branches_of
from optax_gradguard._run.model.columns import Series, latest_values
from optax_gradguard._run.model.history import History, step_columns, tally
from optax_gradguard._run.model.identity import Identity
from optax_gradguard._run.model.sources import Source
from optax_gradguard._run.model.totals import Key
from optax_gradguard._signals import SIGNALS

# Records are copied into place in blocks, as a copy of all at once would double the memory.
_RECORDS_AT_ONCE = 4096
# Tables of this many cells are built however empty they are: they take a few hundred megabytes.
_FEW_CELLS = 2**26
_BYTES = {"verdicts": np.uint8, "actions": np.uint8, "skipped": bool, "marks": bool}
_BY_STEP = ("global_norm", "skipped")


class Layout(NamedTuple):
    """What a header says about the numbers in its records."""

    paths: tuple[str, ...]
    type_code: str
    paths_hash: int


@dataclasses.dataclass(slots=True)
class _Table:
    """The packed values of one field, and the number of the record that each is from."""

    records: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    data: bytearray = dataclasses.field(default_factory=bytearray)


class SourceTables:
    """Collects the records of one source. It is the `Journal` that `branches_of` reads.

    A field is named as in `History`. One of a mapping has the group in front, as `marks:name`.
    """

    def __init__(self) -> None:
        self.stamps: list[Stamp] = []
        self.signal_names: set[str] = set()
        self._layouts: dict[tuple[int, str], Layout] = {}
        self._tables: dict[tuple[int, str], dict[str, _Table]] = {}
        """For each layout, the tables of the fields that follow it."""
        self._numbers: dict[str, dict[str, _Table]] = {
            group: collections.defaultdict(_Table) for group in ("scalars", "events")
        }
        self._steps: set[int] = set()
        self._stacked: set[str] = set()
        self._about: dict[str, Any] = {}
        """The fields of a history that describe the whole source."""

    def declare(self, layout: Layout, stacked: Iterable[str], dry_run: bool) -> None:
        if (key := (layout.paths_hash, layout.type_code)) not in self._tables:
            self._tables[key], self._layouts[key] = collections.defaultdict(_Table), layout
        self._stacked.update(stacked)
        self._about["_dry_run"] = dry_run

    def has_step(self, step: int) -> bool:
        return step in self._steps

    def add(self, layout: Layout, stamp: Stamp, packed: Mapping[str, bytes]) -> None:
        self._append(self._tables[layout.paths_hash, layout.type_code], packed, len(self.stamps))
        self.stamps.append(stamp)
        self._steps.add(stamp.step)
        limits.STEPS.check(len(self._steps))

    def add_numbers(self, group: str, packed: Mapping[str, bytes]) -> None:
        """Adds scalars or events to the record that came last."""
        self._append(self._numbers[group], packed, len(self.stamps) - 1)
        limits.SCALAR_NAMES.check(len(self._numbers[group]))

    @staticmethod
    def _append(tables: dict[str, _Table], packed: Mapping[str, bytes], record: int) -> None:
        for name, values in packed.items():
            table = tables[name]
            table.records.append(record)
            table.data += values

    def finish(self, identity: Identity, as_one_line: bool) -> Source:
        """Builds the source, which uses the tables up."""
        self._require_filled()
        self._about |= {
            "paths": tuple(self._columns),
            "stacked": frozenset(self._stacked),
            "source": None if identity.is_main else identity.name,
            "signal": identity.subject or "gradient",
        }
        branches = branches_of(self, as_one_line=as_one_line)
        measured = (x.step for x in reversed(self.stamps) if x.measurement is not None)
        return Source(identity.name or "", identity.member, branches, next(measured, 0))

    def count(self, records: Sequence[int]) -> Counter[Key]:
        places, history = self._counted
        return tally(history, places[list(records)])

    def histories(self, lines: Sequence[Sequence[Visit]]) -> list[History]:
        """Later records of a visit win."""
        vars(self).pop("_counted", None)
        visits = [visit for line in lines for visit in line]
        places, of_verdicts = np.full(len(self.stamps), -1), np.full(len(self.stamps), -1)
        for place, visit in enumerate(visits):
            for record in visit.records:
                places[record] = place
                # The verdicts that come with statistics give way to those of the norms.
                if visit.measurement is None or self.stamps[record].measurement is not None:
                    of_verdicts[record] = place
        arrays = {"steps": np.array([visit.step for visit in visits], np.int64)}
        for name in self._names():
            own = of_verdicts if name == "verdicts" else places
            arrays[name] = self._gather(name, own, len(visits))
            for tables in self._tables.values():
                tables.pop(name, None)
        starts = np.cumsum([0, *map(len, lines)])
        scalars, events = (_split(x, places, starts) for x in self._numbers.values())
        names = dict.fromkeys(self._numbers["scalars"])
        return [
            self._history(
                {name: x[start:end] for name, x in arrays.items()},
                step_columns(end - start, scalars[i], events[i], names),
            )
            for i, (start, end) in enumerate(itertools.pairwise(starts.tolist()))
        ]

    @functools.cached_property
    def _columns(self) -> dict[str, int]:
        paths = dict.fromkeys(path for layout in self._layouts.values() for path in layout.paths)
        return {path: i for i, path in enumerate(paths)}

    def _names(self) -> list[str]:
        names = (name for tables in self._tables.values() for name in tables)
        return list(dict.fromkeys(["norms", "verdicts", "global_norm", "skipped", *names]))

    def _require_filled(self) -> None:
        length = values = 0
        for key, tables in self._tables.items():
            length += len(tables["verdicts"].records) if "verdicts" in tables else 0
            values += len(self._layouts[key].paths) * sum(len(x.records) for x in tables.values())
        if (cells := length * len(self._columns) * len(self._names())) > _FEW_CELLS:
            limits.CELLS_FOR_EACH_VALUE.check(cells / max(values, 1))

    @functools.cached_property
    def _counted(self) -> tuple[np.ndarray, History]:
        """What can be counted, with a step for each record that has norms, and each one's index."""
        has_norms = np.array([stamp.measurement is not None for stamp in self.stamps], bool)
        places, length = np.where(has_norms, has_norms.cumsum() - 1, -1), int(has_norms.sum())
        names = [x for x in self._names() if x.startswith(("verdicts", "skipped", "marks:"))]
        arrays = {name: self._gather(name, places, length) for name in names}
        # The norms are not counted, so any arrays of their shapes will do.
        unread = {"norms": arrays["verdicts"], "global_norm": arrays["skipped"]}
        events = {name: x for name, x in self._numbers["events"].items() if name in SIGNALS}
        columns = step_columns(length, {}, _split(events, places, np.array([0, length]))[0])
        return places, self._history({"steps": np.arange(length), **arrays, **unread}, columns)

    def _gather(self, name: str, places: np.ndarray, length: int) -> np.ndarray:
        """Puts one field into an array, each record at its place, or nowhere for -1."""
        fixed = _BYTES.get(name.partition(":")[0])
        dtype = fixed or np.result_type(*{layout.type_code for layout in self._layouts.values()})
        parts = []
        for key, layout in self._layouts.items():
            if table := self._tables[key].get(name):
                columns = [0] if name in _BY_STEP else [self._columns[x] for x in layout.paths]
                values = np.frombuffer(table.data, fixed or layout.type_code)
                own = places[np.asarray(table.records)]
                parts.append((own, columns, values.reshape(len(own), len(columns))))
        width = 1 if name in _BY_STEP else len(self._columns)
        result = _assemble(parts, (length, width), dtype, 0 if fixed else np.nan)
        return result[:, 0] if name in _BY_STEP else result

    def _history(self, arrays: Mapping[str, np.ndarray], columns: Mapping[str, Any]) -> History:
        fields: dict[str, Any] = {name: x for name, x in arrays.items() if ":" not in name}
        signals = {name.partition(":")[2]: x for name, x in arrays.items() if ":" in name}
        return History(signals=signals, **fields, **columns, **self._about)


def _split(
    tables: Mapping[str, _Table], places: np.ndarray, starts: np.ndarray
) -> list[dict[str, Series]]:
    """For each line, given the place at which it starts, the scalars or the events that it has."""
    lines: list[dict[str, Series]] = [{} for _ in starts[1:]]
    for name, table in tables.items():
        own = places[np.asarray(table.records)]
        indices, values = latest_values(Series(own, np.frombuffer(table.data)).where(own >= 0))
        numbers = np.searchsorted(starts, indices, side="right") - 1
        for line in set(numbers.tolist()):
            part = slice(*np.searchsorted(numbers, [line, line + 1]))
            lines[line][name] = Series(indices[part] - starts[line], values[part])
    return lines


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
