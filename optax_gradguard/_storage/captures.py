"""The files that hold the arguments of a failed step. The format is in docs/formats.md."""

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_gradguard._storage.files import replacing
from optax_gradguard._storage.format import NewerFormatError, whole_number
from optax_gradguard._text.escaping import printable

FORMAT_NAME = "optax_gradguard.capture"
FORMAT_VERSION = 1
ARRAY_KINDS = ("jax", "weak", "key", "numpy", "numpy_scalar")

_NAME = re.compile(r"run(\d+)-capture(\d+)\.npz(\.partial)?")


class SavedLeaf(NamedTuple):
    """One leaf of the arguments."""

    path: str
    kind: str
    """One of `ARRAY_KINDS`, "python" for a number or a string, or "object" for what is not kept."""
    value: Any
    """A NumPy array, a Python value, or None for an object."""
    detail: str = ""
    """The implementation of a key, or the type of an object."""


class Capture(NamedTuple):
    """The arguments of one step, and why they were saved."""

    entries: Sequence[SavedLeaf]
    reasons: Sequence[str]
    call: int | None = None
    """Which call it was, from 1. A compiled loop does not count them."""
    member: Sequence[int] = ()
    """The index along each enclosing `vmap`, outermost first."""
    device: Sequence[int] = ()
    """The device's index, if these are only its blocks inside `shard_map` or `pmap`."""


class CaptureFiles:
    """Writes captures under a run number that nothing else in the directory has."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.paths: list[Path] = []
        self._run = 0

    def write(self, capture: Capture, index: int) -> None:
        """Writes the next file, or over an earlier one, which stays until the new one is whole."""
        self.directory.mkdir(parents=True, exist_ok=True)
        if index < len(self.paths):
            return _write(capture, self.paths[index], may_exist=True)
        if not self.paths:
            names = map(_NAME.fullmatch, os.listdir(self.directory))
            self._run = 1 + max((int(name[1]) for name in names if name), default=0)
        while True:
            path = self.directory / f"run{self._run}-capture{index}.npz"
            with contextlib.suppress(FileExistsError):
                _write(capture, path, may_exist=False)
                return self.paths.append(path)
            self._run += 1


def _write(capture: Capture, path: Path, may_exist: bool) -> None:
    # Only one process can create the partial file, so two never take the same name.
    with replacing(path, path.with_suffix(".npz.partial")) as file:
        if path.exists() and not may_exist:
            raise FileExistsError(path)
        np.savez(file, **_encode(capture))


def find_capture(place: Path, index: int) -> Path:
    """The file that `place` names, or capture `index` of the latest run in that directory."""
    shown = printable(str(place))
    if not place.exists():
        raise FileNotFoundError(f"There is no capture at {shown}: it does not exist.")
    if not place.is_dir():
        if index:
            raise ValueError(f"`index` picks a capture in a directory, but {shown} is a file.")
        return place
    names = [name for name in map(_NAME.fullmatch, os.listdir(place)) if name]
    if not (whole := [name for name in names if not name[3]]):
        why = "Its only save did not finish." if names else "No step was saved there."
        raise FileNotFoundError(f"There is no capture in {shown}. {why}")
    run = max(int(name[1]) for name in whole)
    files = {int(name[2]): name[0] for name in whole if int(name[1]) == run}
    if index not in files:
        raise FileNotFoundError(
            f"The latest run in {shown} has no capture with `index` {index}, only "
            f"{sorted(files)}. For one of an earlier run, pass the path of its file."
        )
    return place / files[index]


def read_capture(path: Path) -> Capture:
    """Reads a file, or raises a `ValueError` that says what is wrong with it."""
    shown = printable(str(path))
    with path.open("rb") as file:
        start = file.read(2)
        if not b"PK".startswith(start):
            raise ValueError(f"{shown} is not a capture: it is no .npz file.")
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{shown} is cut off: the end of the file is missing. Copy it again.")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as arrays:
                return _decode(arrays)
        except NewerFormatError as error:
            raise NewerFormatError(f"{shown} {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # Damage shows as many types, from zipfile, NumPy and json.
            cause = printable(f"{type(error).__name__}: {error}")
            raise ValueError(f"{shown} is damaged, or is not a capture ({cause}).") from error


def _encode(capture: Capture) -> dict[str, Any]:
    leaves, arrays = [], {}
    for i, (path, kind, value, detail) in enumerate(capture.entries):
        leaf = {"path": path, "kind": kind, "detail": detail}
        if kind in ARRAY_KINDS:
            value = value.astype(value.dtype.newbyteorder("="), copy=False)
            leaf |= {"dtype": value.dtype.name, "shape": value.shape}
            # NumPy's files have no name for bfloat16 and the like, so those are stored as bits.
            is_numpys = value.dtype.type.__module__ == "numpy"
            arrays[str(i)] = value if is_numpys else value.view(f"u{value.itemsize}")
        elif kind == "python":
            is_number = isinstance(value, float | complex)
            leaf |= {"type": type(value).__name__, "value": repr(value) if is_number else value}
        leaves.append(leaf)
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **capture._asdict()}
    text = json.dumps(header | {"entries": leaves})
    return {"header": np.frombuffer(text.encode(), np.uint8), **arrays}


def _decode(arrays: Any) -> Capture:
    header = json.loads(arrays["header"].tobytes())
    version = whole_number(header.get("version"))
    if header.get("format") != FORMAT_NAME or version is None or version < 1:
        raise ValueError(f'its header needs "format": "{FORMAT_NAME}" and a version')
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"has format version {version}, and this optax_gradguard reads up to version "
            f"{FORMAT_VERSION}. Upgrade optax_gradguard."
        )
    entries = []
    for i, leaf in enumerate(header["entries"]):
        kind, value = leaf["kind"], None
        if kind in ARRAY_KINDS:
            dtype, value = jnp.dtype(leaf["dtype"]), arrays[str(i)]
            stored = dtype.name if dtype.type.__module__ == "numpy" else f"uint{8 * dtype.itemsize}"
            if (value.dtype.name, list(value.shape)) != (stored, leaf["shape"]):
                raise ValueError(f"the array of {leaf['path']} is not as its header says")
            value = value.astype(stored, copy=False).view(dtype)
        elif kind == "python":
            types = {"bool": bool, "int": int, "float": float, "complex": complex, "str": str}
            value = types[leaf["type"]](leaf["value"])
        elif kind != "object":
            raise ValueError(f"{leaf['path']} is of the unknown kind {kind!r}")
        entries.append(SavedLeaf(leaf["path"], kind, value, leaf["detail"]))
    return Capture(entries, *(header[name] for name in Capture._fields[1:]))
