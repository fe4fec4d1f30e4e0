"""Checking and packing the fields of one record. An error's message continues "line N ..."."""

import math
import reprlib
import struct
from typing import Any

from optax_gradguard._run.run import VERDICTS, Totals
from optax_gradguard._storage.format import NONFINITE_WORDS, whole_number
from optax_gradguard._text.escaping import printable


def pack_verdicts(record: dict[str, Any], width: int) -> bytes:
    verdicts = bytearray(width)
    for kind, verdict in VERDICTS.items():
        for column in whole_numbers(kind, record.get(kind, []), below=width):
            verdicts[column] = verdict
    return bytes(verdicts)


def measured_rows(record: dict[str, Any], code: str, width: int) -> dict[str, bytes]:
    if not isinstance(skipped := record.get("skipped", False), bool):
        raise wrong("skipped", "true or false", skipped)
    rows = {
        "norms": pack("norms", record["norms"], code, width),
        "global_norm": pack("global_norm", [record.get("global_norm")], code, 1),
        "verdicts": pack_verdicts(record, width),
        "skipped": bytes([skipped]),
    }
    if isinstance(bounds := record.get("bounds"), list):
        rows["bounds"] = pack("bounds", bounds, code, width)
    elif bounds is not None:
        rows["bounds"] = pack("bounds", [bounds], code, 1) * width
    return rows


def pack(name: str, values: Any, code: str, width: int) -> bytes:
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
        others = [x for x in numbers if not isinstance(x, int | float)]
        if others:
            raise wrong(name, 'numbers, "NaN", "Infinity" or null', others[0]) from None
        raise ValueError(f"has a number in `{printable(name)}` too large for its dtype") from None


def whole_numbers(name: str, values: Any, below: int) -> list[int]:
    numbers: list[Any] = list(map(whole_number, values)) if isinstance(values, list) else [None]
    if not all(x is not None and 0 <= x < below for x in numbers):
        raise wrong(name, f"a list of whole numbers from 0 to {below - 1}", values)
    return numbers


def read_totals(step: int, totals: Any, paths: tuple[str, ...]) -> Totals:
    if not isinstance(totals, dict):
        raise wrong("totals", "an object", totals)

    def by_path(name: str) -> dict[str, int]:
        values = whole_numbers(f"totals.{name}", totals.get(name, []), below=step + 1)
        if name in totals and len(values) != len(paths):
            raise wrong(f"totals.{name}", f"a list of {len(paths)}", values)
        return {path: value for path, value in zip(paths, values, strict=False) if value}

    (skips,) = whole_numbers("totals.skips", [totals.get("skips", 0)], below=step + 1)
    counts = {kind: by_path(kind) for kind in VERDICTS}
    return Totals(step, skips, counts, by_path("first_nonfinite"))


def wrong(name: str, expected: str, found: Any) -> ValueError:
    return ValueError(f"needs `{printable(name)}` to be {expected}, not {reprlib.repr(found)}")
