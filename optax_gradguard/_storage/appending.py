"""Appending to a log file: one writer at a time, and always after a whole line."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import portalocker

from optax_gradguard._limits import LONGEST_LINE
from optax_gradguard._storage import format as _format
from optax_gradguard._storage.files import errors_naming
from optax_gradguard._text.escaping import printable


class LogFile:
    """A log that is open for appending, and locked against other writers until it is closed."""

    def __init__(self, path: Path) -> None:
        require_log(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._may_be_cut = True
        with contextlib.ExitStack() as resources:
            self._file = resources.enter_context(path.open("ab", buffering=0))
            if path.is_file():  # Any number of writers may share a pipe or the null device.
                _lock(path, resources)
            self._resources = resources.pop_all()

    def append(self, lines: Iterable[bytes]) -> None:
        """Hands each line to the operating system. A failure may leave half of one."""
        with errors_naming(self._path):
            if self._may_be_cut:
                _end_on_a_whole_line(self._path)
            self._may_be_cut = True
            for line in lines:
                rest = memoryview(line)
                while rest:
                    rest = rest[self._file.write(rest) :]
            self._may_be_cut = False

    def close(self) -> None:
        self._resources.close()


def _lock(path: Path, resources: contextlib.ExitStack) -> None:
    # On SMB and on Windows, a lock on the log itself would keep its readers out too.
    try:
        resources.enter_context(portalocker.TemporaryFileLock(f"{path.resolve()}.lock"))
    except portalocker.AlreadyLocked:
        raise ValueError(
            f"Another writer has {printable(str(path))} open, and their steps would mix. Close "
            "it, or choose another `path`. For several optimizers, give one writer a dict of "
            "their states."
        ) from None
    except (portalocker.LockException, OSError):
        pass  # Some network file systems have no locks, and a log there is better than none.


def require_log(path: Path) -> None:
    """Refuses a file that appending would spoil."""
    name = printable(str(path))
    if path.is_dir():
        raise IsADirectoryError(f"`path` must be a file, such as run.jsonl; {name} is a folder.")
    if not path.is_file():
        return
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(LONGEST_LINE + 1), b"")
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
            if "\ufffd" in first or "\0" in first:  # It is packed, or in another encoding.
                error = ValueError("is not plain UTF-8 text")
            raise ValueError(
                f"Cannot append to {name}: its first line {error}. Or choose another `path`."
            ) from None


def _end_on_a_whole_line(path: Path) -> None:
    """Takes off a last line that was cut, or ends one that lacks its newline."""
    if not path.is_file():
        return
    with path.open("r+b") as file:
        start, tail = _last_line(file)
        if _is_cut_off(_decode(tail)):
            file.truncate(start)
        elif tail and not tail.endswith(b"\n"):
            file.write(b"\n")


def _last_line(file: BinaryIO) -> tuple[int, bytes]:
    """Where the last line that is not blank starts, and everything from there on."""
    size, reach = file.seek(0, os.SEEK_END), 2**16  # Enough for a line of 2,000 leaves.
    while True:
        start = file.seek(max(size - reach, 0))
        tail = file.read()
        cut = tail.rstrip().rfind(b"\n") + 1
        if cut or start == 0 or reach > LONGEST_LINE:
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
