"""Paths, and the files that they name."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from optax_gradguard._storage import format as _format
from optax_gradguard._text.escaping import printable

_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def local_path(path: Any, argument: str) -> Path:
    """Checks that an argument names something on a local or mounted disk."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`{argument}` must be a string or a path; got {path!r}.")
    if re.match(r"\w{2,}://", str(path)):
        raise ValueError(f"`{argument}` must be on a local or mounted disk; got {str(path)!r}.")
    return Path(path).expanduser()


def read_lines(path: Path, on_progress: Callable[[int], None]) -> Iterator[str]:
    """The lines of a file, however it was saved, never holding more than the longest allowed."""
    with path.open("rb") as raw:
        try:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            start = data.peek(4)
            encoding = next((e for bom, e in _ENCODINGS.items() if start.startswith(bom)), "utf-8")
            with io.TextIOWrapper(data, encoding) as text:
                lines = iter(lambda: text.readline(_format.LONGEST_LINE + 1), "")
                done = 0
                for line in lines:
                    yield line
                    if raw.seekable() and (position := raw.tell()) > done:
                        on_progress(position - done)
                        done = position
        except UnicodeError:
            raise ValueError(
                f"{printable(str(path))} is not UTF-8 text. Pass a log from a JsonlWriter, or "
                "save it again as UTF-8."
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{printable(str(path))} is a damaged gzip file: {error}.") from None
