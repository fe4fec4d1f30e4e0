"""The lines of a log, as writer and reader both see them. The format is in docs/formats.md."""

import json
import re
import reprlib
from typing import Any

import numpy as np

from optax_gradguard._limits import DEEPEST_LINE, LONGEST_LINE

FORMAT_NAME = "optax_gradguard.log"
FORMAT_VERSION = 2
BLANK = " \t\r\n\ufeff"

# A string that a cut left open runs to the end of the line.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


class CutOffError(ValueError):
    """A line that stops half way, as a killed process leaves it."""


class NewerFormatError(ValueError):
    """A log that is not damaged, only written by a later release."""


def parse_line(line: str) -> dict[str, Any]:
    """Parses one line that is not blank. An error's message continues "line N ..."."""
    if len(line) > LONGEST_LINE:
        raise ValueError(f"is longer than the limit of {LONGEST_LINE // 2**20} MiB")
    line = line.strip(BLANK)
    if line.count("[") + line.count("{") > DEEPEST_LINE and _depths(line)[0] > DEEPEST_LINE:
        raise ValueError(f"is nested deeper than the limit of {DEEPEST_LINE} levels")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        # After a power cut, a file may end in zeros.
        if not line.strip("\0") or (line.startswith("{") and _depths(line)[1] > 0):
            raise CutOffError("stops half way, and a log has one whole object a line") from None
        reason = f"{error.msg}: column {error.colno}"
        raise ValueError(f"is not JSON ({reason}), and a log has one object a line") from None
    except ValueError:
        raise ValueError("holds a number with too many digits") from None
    if not isinstance(record, dict):
        raise ValueError("is not a JSON object, and a log has one object a line")
    return record


def check_header(record: dict[str, Any]) -> None:
    """Raises unless a record is the header of a log that this release understands."""
    if record.get("format") != FORMAT_NAME:
        raise ValueError(f'is not the header that a log starts with ("format": "{FORMAT_NAME}")')
    version = whole_number(record.get("version"))
    if version is None or version < 1:
        found = reprlib.repr(record.get("version"))
        raise ValueError(f"needs `version` to be a whole number from 1, not {found}")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"has format version {reprlib.repr(version)}, and this optax_gradguard reads up to "
            f"version {FORMAT_VERSION}. Upgrade optax_gradguard"
        )


def whole_number(value: Any) -> int | None:
    """A JSON number as an int, or None if it is not whole. Some tools write 3 as 3.0."""
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return int(value) if is_whole else None


def _depths(line: str) -> tuple[int, int]:
    """The deepest nesting in a line, and the nesting at its end."""
    outside_strings = _STRING.sub("", line).encode(errors="replace")
    changes = _DEPTH_CHANGE[np.frombuffer(outside_strings, np.uint8)]
    return int(changes[changes != 0].cumsum(dtype=np.int32).max(initial=0)), int(changes.sum())
