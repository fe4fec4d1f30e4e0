"""The bytes with which a state describes itself, so that it can be read with no model at hand.

Layout: the tag `ggrd`, one byte of format version, zlib-compressed JSON, then zeros. The room
depends on the number of rows alone, so that renaming a parameter keeps the state's shapes.
"""

import functools
import json
import zlib
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Rows, row_paths
from optax_gradguard._text.escaping import list_paths

FORMAT_VERSION = 1
_TAG = b"ggrd"
_ROOM_WITHOUT_ROWS = 512
_ROOM_PER_ROW = 32


class Manifest(NamedTuple):
    """What a state says about itself."""

    paths: tuple[str, ...]
    stacked: frozenset[str]
    ord: float


def write_manifest(rows: Rows, ord: float = 2.0, previous: Any = None) -> jax.Array:
    """Encodes the rows as `uint8`, in the shape of the `previous` manifest if they fit."""
    content = {"leaves": [(leaf.path, leaf.layers) for leaf in rows.leaves], "ord": str(ord)}
    data = _TAG + bytes([FORMAT_VERSION]) + zlib.compress(json.dumps(content).encode())
    room = _ROOM_WITHOUT_ROWS + _ROOM_PER_ROW * len(rows.paths)
    if previous is not None:
        room = previous.shape[-1]
    while room < len(data):
        room *= 2
    return jnp.array(np.frombuffer(data.ljust(room, b"\0"), np.uint8))


def read_manifest(manifest: Any) -> Manifest:
    """Decodes a manifest. One of all zeros, as in a state built from shapes, has no paths."""
    return _decode(np.asarray(manifest).astype(np.uint8).tobytes())


@functools.lru_cache(maxsize=16)
def _decode(data: bytes) -> Manifest:
    if not any(data):
        return Manifest((), frozenset(), 2.0)
    header, body = data[: len(_TAG) + 1], data[len(_TAG) + 1 :]
    if header[:-1] == _TAG and header[-1] > FORMAT_VERSION:
        raise ValueError(
            f"This state has format version {header[-1]}, and this optax_gradguard reads up to "
            f"version {FORMAT_VERSION}. Upgrade optax_gradguard to read it."
        )
    try:
        content = json.loads(zlib.decompress(body))
    except (zlib.error, ValueError):
        content = None
    if content is None or header[:-1] != _TAG:
        raise ValueError(
            "The state's `manifest` is damaged, so its paths cannot be read. Keep casts and "
            "arithmetic away from it; the next `update` writes it anew."
        )
    leaves = content["leaves"]
    paths = tuple(row for leaf in leaves for row in row_paths(*leaf))
    stacked = frozenset(row for leaf in leaves if leaf[1] is not None for row in row_paths(*leaf))
    return Manifest(paths, stacked, float(content["ord"]))


def rows_at_update(
    updates: Any, params: Any, stacked: Pattern | None, manifest: Any, width: int
) -> Rows:
    """Finds the rows of `updates`, and checks their number against a state's vectors."""
    rows = Rows(updates, stacked)
    expected = 0 if manifest.shape[-1] == _ROOM_WITHOUT_ROWS else width
    if len(rows.paths) == expected:
        return rows
    known = () if isinstance(manifest, jax.core.Tracer) else read_manifest(manifest).paths
    known = known or Rows(params, stacked).paths
    detail = ""
    if len(known) == expected:
        if missing := sorted(set(known) - set(rows.paths)):
            detail += f" Missing from the gradients: {list_paths(missing)}."
        if extra := sorted(set(rows.paths) - set(known)):
            detail += f" Not seen by `init`: {list_paths(extra)}."
    raise ValueError(
        f"`init` saw {expected} leaves (counting each stacked layer), but the gradients have "
        f"{len(rows.paths)}.{detail} The usual cause is a frozen leaf, whose gradient is None: "
        "call `init` on the tree that you differentiate, filtered in the same way."
    )
