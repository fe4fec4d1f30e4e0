"""From the lines of a log to its sources. An error's message continues "line N ..."."""

import reprlib
from collections.abc import Sequence
from typing import Any

from optax_gradguard._run.branching.rewinds import Stamp
from optax_gradguard._run.model.history import STATISTICS, VERDICTS
from optax_gradguard._run.model.identity import Identity, Roster
from optax_gradguard._run.model.sources import Run
from optax_gradguard._storage import fields
from optax_gradguard._storage.format import check_header, whole_number
from optax_gradguard._storage.tables import Layout, SourceTables

_TYPE_CODES = {"float32": "f", "float64": "d"}
_FIELDS_WITH_NORMS = frozenset(
    {"norms", "global_norm", "skipped", "bounds", "totals", "actions", "signals", "marks"}
    | {"events", "reached"}
)
_KNOWN_FIELDS = _FIELDS_WITH_NORMS | {"step", "source", "scalars", *VERDICTS, *STATISTICS}


class Records:
    """Checks each header and record, and hands it to its source."""

    def __init__(self) -> None:
        self._roster = Roster()
        self._sources: list[SourceTables] = []
        self._declared: dict[int, tuple[SourceTables, Layout]] = {}

    @property
    def has_header(self) -> bool:
        return bool(self._sources)

    def add(self, record: dict[str, Any]) -> None:
        is_header = "format" in record or not self.has_header
        record = {name: value for name, value in record.items() if value is not None}
        self._add_header(record) if is_header else self._add_step(record)

    def finish(self, notes: Sequence[str], as_format_1_read: bool = False) -> Run:
        """Builds the run, which uses the records up.

        Args:
            notes: What to tell the reader about the file.
            as_format_1_read: Whether a source that only format 1 wrote is one line, in which the
                later record of a step wins.
        """
        pairs = sorted(
            zip(self._roster.identities, self._sources, strict=True),
            key=lambda pair: (not pair[0].is_main, pair[0].signal not in (None, "gradient")),
        )
        sources = [
            tables.finish(identity, as_format_1_read and identity.signal is None)
            for identity, tables in pairs
        ]
        return Run(tuple(sources), tuple(notes))

    def _add_header(self, record: dict[str, Any]) -> None:
        check_header(record)
        paths, dtype = record.get("paths"), record.get("dtype")
        if not isinstance(paths, list) or len({x for x in paths if type(x) is str}) < len(paths):
            raise ValueError("needs `paths` to be a list of distinct strings")
        if not isinstance(dtype, str) or dtype not in _TYPE_CODES:
            raise fields.wrong("dtype", '"float32" or "float64"', dtype)
        stacked = fields.whole_numbers("stacked", record.get("stacked", []), below=len(paths))
        identity = Identity(
            name=fields.typed(record, "name", str, None),
            member=tuple(fields.whole_numbers("member", record.get("member", []), below=2**31)),
            signal=fields.typed(
                record, "signal", str, "gradient" if record["version"] > 1 else None
            ),
            is_main=fields.typed(record, "main", bool, True),
        )
        layout = Layout(tuple(paths), _TYPE_CODES[dtype], hash(tuple(paths)))
        number = self._roster.number(identity, layout.paths)
        if number == len(self._sources):
            self._sources.append(SourceTables())
        source = self._sources[number]
        source.declare(
            layout, [paths[i] for i in stacked], fields.typed(record, "dry_run", bool, False)
        )
        self._declared[fields.whole(record, "source", 0)] = source, layout

    def _add_step(self, record: dict[str, Any]) -> None:
        if unknown := record.keys() - _KNOWN_FIELDS:
            raise ValueError(f"has the unknown field {reprlib.repr(min(unknown))}")
        if (step := whole_number(record.get("step"))) is None:
            raise fields.wrong("step", "a whole number", record.get("step"))
        if (key := fields.whole(record, "source", 0)) not in self._declared:
            raise ValueError(f"has `source` {key}, which no header before it declares")
        source, layout = self._declared[key]
        code, width = layout.type_code, len(layout.paths)
        packed = {
            name: fields.pack(name, record[name], code, width)
            for name in STATISTICS
            if name in record
        }
        stamp = Stamp(step, None)
        if "norms" in record:
            packed |= fields.pack_measured(record, code, width)
            stamp = Stamp(
                step,
                fields.measurement(packed, code, layout.paths_hash),
                fields.read_totals(step, record["totals"], layout.paths)
                if "totals" in record
                else None,
                fields.whole(record, "reached", step) if "reached" in record else None,
            )
        elif record.keys() & _FIELDS_WITH_NORMS or not (
            packed or (source.has_step(step) and record.keys() <= {"step", "source", "scalars"})
        ):
            raise ValueError(f"has no `norms` for step {step}")
        elif packed:
            packed["verdicts"] = fields.pack_verdicts(record, width)
        for group in ("scalars", "events"):
            for name, value in fields.typed(record, group, dict, {}).items():
                if value is not None:
                    packed[f"{group}:{name}"] = fields.pack(name, [value], "d", 1)
        source.add(layout, stamp, packed)
