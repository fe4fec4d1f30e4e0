"""Writing a log as JSON Lines."""

import codecs
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from optax_gradguard._run.history import History
from optax_gradguard._run.report import Report
from optax_gradguard._run.run import STATISTICS, VERDICTS, Totals
from optax_gradguard._storage import format as _format
from optax_gradguard._text.escaping import printable
from optax_gradguard.writers._writer import Entry, Writer


class JsonlWriter(Writer):
    """Writes a log for `load_history` and for `optax-gradguard report`: one JSON object a line.

    Each `write` reaches the operating system before it returns, so a killed process loses at most
    its last line. Under `jax.distributed`, only the first process writes.

    Args:
        path: The file. The first `write` creates it, with its folders. An existing log is
            appended to, and where a step is repeated the later record wins.

    Raises:
        ValueError: If the file exists and is not a log of ours.

    Examples:
        >>> tx = gg.track_grad_norms()
        >>> opt_state = tx.init({"w": jnp.zeros(())})
        >>> with gg.writers.JsonlWriter("example.jsonl") as writer:
        ...     for norm in [1.0, 2.0]:
        ...         _, opt_state = tx.update({"w": jnp.array(norm)}, opt_state)
        ...         writer.write(gg.read_report(opt_state), loss=norm / 4)
        >>> gg.load_history("example.jsonl").losses.tolist()
        [0.25, 0.5]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = _format.local_path(path, "path").absolute()
        self._file: BinaryIO | None = None
        self._layout: tuple[Any, ...] | None = None
        self._is_single = True
        self._last_step = 0
        _require_log(self.path)

    def _write(
        self,
        history: History,
        entries: Iterator[Entry],
        report: Report | None,
        others: Mapping[str, Any],
    ) -> None:
        self._is_single = self._is_single and _fits_float32(history)
        dtype, number = ("float32", "%.9g") if self._is_single else ("float64", "%r")
        layout = (history.paths, history.stacked, dtype)
        file = self._file = self._file or _open_to_append(self.path)
        try:
            if layout != self._layout:
                file.write(_header(history, dtype))
                self._layout = layout
            for entry in entries:
                # Nothing else would tell of faults in the steps since the last write.
                is_after_gap = entry.has_norms and entry.step != self._last_step + 1
                totals = Totals.of(report) if report and is_after_gap else None
                file.write(_record(history, entry, totals, number))
                if entry.has_norms:
                    self._last_step = entry.step
            file.flush()
        except BaseException:
            # The file may now end in half a line, which opening it again takes off.
            self._close()
            raise

    def _close(self) -> None:
        file, self._file, self._layout = self._file, None, None
        if file is not None:
            file.close()


def _fits_float32(history: History) -> bool:
    arrays = [getattr(history, name) for name in ("norms", "global_norm", "bounds", *STATISTICS)]
    with np.errstate(over="ignore"):
        return all(
            x is None or x.dtype == np.float32 or np.array_equal(x, x.astype(np.float32), True)
            for x in arrays
        )


def _header(history: History, dtype: str) -> bytes:
    header = {
        "format": _format.FORMAT_NAME,
        "version": _format.FORMAT_VERSION,
        "dtype": dtype,
        "paths": history.paths,
        "stacked": [i for i, path in enumerate(history.paths) if path in history.stacked],
    }
    return _line({name: _dumps(value) for name, value in header.items()})


def _record(history: History, entry: Entry, totals: Totals | None, number: str) -> bytes:
    fields = {"step": str(entry.step)}
    row, nonfinite = entry.row, history.verdicts[entry.row] == VERDICTS["nonfinite"]
    if entry.scalars:
        scalars = entry.scalars.items()
        fields["scalars"] = _dumps({k: x if math.isfinite(x) else _dumps(x) for k, x in scalars})
    if (entry.has_norms or entry.statistics) and history.verdicts[row].any():
        for kind, code in VERDICTS.items():
            if columns := np.flatnonzero(history.verdicts[row] == code).tolist():
                fields[kind] = _dumps(columns)
    if entry.has_norms:
        fields["global_norm"] = _numbers(history.global_norm[[row]], number, nonfinite.any())
        if history.skipped[row]:
            fields["skipped"] = "true"
        fields["norms"] = f"[{_numbers(history.norms[row], number, nonfinite)}]"
        if history.bounds is not None:
            bounds = history.bounds[row]
            if len(bounds) and (bounds == bounds[0]).all():
                fields["bounds"] = _numbers(bounds[:1], number, False)
            else:
                fields["bounds"] = f"[{_numbers(bounds, number, False)}]"
    for name, values in entry.statistics.items():
        fields[name] = f"[{_numbers(values, number, nonfinite)}]"
    if totals is not None:
        by_path = {**totals.counts, "first_nonfinite": totals.first_nonfinite}
        lists = {
            name: [values.get(path, 0) for path in history.paths]
            for name, values in by_path.items()
            if any(values.values())
        }
        fields["totals"] = _dumps({"skips": totals.skips, **lists})
    return _line(fields)


def _numbers(values: np.ndarray, number: str, was_measured: Any) -> str:
    """Joins a vector in strict JSON. A NaN that was not measured is a gap, and becomes null."""
    items = values.tolist()
    if np.isfinite(values).all():
        return ",".join([number] * len(items)) % tuple(items)
    gaps = (np.isnan(values) & np.logical_not(was_measured)).tolist()
    return ",".join(
        "null" if is_gap else number % x if math.isfinite(x) else f'"{_dumps(x)}"'
        for x, is_gap in zip(items, gaps, strict=True)
    )


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _line(fields: Mapping[str, str]) -> bytes:
    line = "{" + ",".join(f'"{name}":{text}' for name, text in fields.items()) + "}\n"
    if len(line) > _format.LONGEST_LINE:
        raise ValueError(
            f"This step needs a line longer than the limit of {_format.LONGEST_LINE // 2**20} MiB. "
            "Write fewer leaves, with `select`."
        )
    return line.encode()


def _require_log(path: Path) -> None:
    """Refuses a file that appending would spoil."""
    name = printable(str(path))
    if path.is_dir():
        raise IsADirectoryError(f"`path` must be a file, such as run.jsonl; {name} is a folder.")
    if not path.is_file():
        return
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(_format.LONGEST_LINE + 1), b"")
        texts = (text for line in lines if (text := _decode(line)).strip(_format.BLANK))
        first = next(texts, None)
        if first is None:
            return
        start = f'{{"format":"{_format.FORMAT_NAME}"'
        # A process that was killed during its very first write leaves part of a header.
        is_own_start = start.startswith(first.strip(_format.BLANK + "\0")[: len(start)])
        try:
            _format.check_header(_format.parse_line(first))
        except ValueError as error:
            if isinstance(error, _format.CutOffError) and is_own_start and not any(texts):
                return
            file.seek(0)
            if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b"):
                error = ValueError("is not plain UTF-8 text")
            raise ValueError(
                f"Cannot append to {name}: its first line {error}. Or choose another `path`."
            ) from None


def _open_to_append(path: Path) -> BinaryIO:
    """Opens a log so that the next line starts on a line of its own, after a whole one."""
    _require_log(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file():
        with path.open("r+b") as file:
            start, tail = _last_line(file)
            if _is_cut_off(_decode(tail)):
                file.truncate(start)
            elif tail and not tail.endswith(b"\n"):
                file.write(b"\n")
    return path.open("ab")


def _last_line(file: BinaryIO) -> tuple[int, bytes]:
    """Where the last line that is not blank starts, and everything from there on."""
    size, reach = file.seek(0, os.SEEK_END), 2**16
    while True:
        start = file.seek(max(size - reach, 0))
        tail = file.read()
        cut = tail.rstrip().rfind(b"\n") + 1
        if cut or start == 0 or reach > _format.LONGEST_LINE:
            return start + cut, tail[cut:]
        reach *= 4


def _is_cut_off(line: str) -> bool:
    try:
        _format.parse_line(line)
    except ValueError as error:
        return isinstance(error, _format.CutOffError)
    return False


def _decode(line: bytes) -> str:
    return line.decode(errors="replace")
