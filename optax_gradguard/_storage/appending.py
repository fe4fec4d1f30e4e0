"""Appending to a log file: one writer at a time, and always after a whole line."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from optax_gradguard._storage import format as _format
from optax_gradguard._text.escaping import printable

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# Windows locks ranges against readers too, so the lock is on a byte that no log reaches.
_LOCKED_BYTE = 2**62


class LogFile:
    """A log that is open for appending, and locked against other writers until it is closed."""

    def __init__(self, path: Path) -> None:
        require_log(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._may_be_cut = True
        try:
            _lock(self._file)
        except (BlockingIOError, PermissionError):
            self._file.close()
            raise ValueError(
                f"Another writer has {printable(str(path))} open, and their steps would mix. Close "
                "it, or choose another `path`. For several optimizers, give one writer a dict of "
                "their states."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks, and a log there is better than none.

    def append(self, lines: Iterable[bytes]) -> None:
        """Hands each line to the operating system. A failure may leave half of one."""
        if self._may_be_cut:
            _end_on_a_whole_line(self._path)
        self._may_be_cut = True
        for line in lines:
            rest = memoryview(line)
            while rest:
                rest = rest[self._file.write(rest) :]
        self._may_be_cut = False

    def close(self) -> None:
        if sys.platform != "win32":
            # A forked data loader shares the lock, and closing alone would leave it held.
            with contextlib.suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()


def _lock(file: io.FileIO) -> None:
    if not os.path.isfile(file.name):
        return  # Any number of writers may share a pipe or the null device.
    if sys.platform == "win32":
        file.seek(_LOCKED_BYTE)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def require_log(path: Path) -> None:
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
