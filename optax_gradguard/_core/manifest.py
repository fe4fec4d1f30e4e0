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
_KINDS_KNOWN_BY_FIELDS = ("track", "guard", "stats")


class Conduct(NamedTuple):
    """What a guard does about each verdict. The ring keeps verdicts, and this gives the actions."""

    on_exploding: str
    on_nonfinite: str
    exempt: tuple[int, ...] = ()
    """The rows that `mask` leaves out, whose explosion is only flagged."""
    max_global_norm: float | None = None
    """None if there is no such bound, or if it is not a constant."""


class Manifest(NamedTuple):
    """What a state says about itself. A state of 0.1.0 gives the first three fields only."""

    paths: tuple[str, ...]
    stacked: frozenset[str]
    ord: float
    kind: str | None = None
    """Which transformation made the state: a key of `KINDS` in `_run/finding.py`."""
    signal: str | None = None
    """What its norms are of: "gradient", "update", "weight" or "model_state"."""
    conduct: Conduct | None = None
    source: str | None = None
    """The name under which `stream` logs it."""
    dry_run: bool = False
    """Whether what the state records as done was only worked out, and not done."""


def write_manifest(rows: Rows, ord: float = 2.0, previous: Any = None, **about: Any) -> jax.Array:
    """Encodes the rows as `uint8`, in the shape of the `previous` manifest if they fit.

    Args:
        rows: The rows that the state has values for.
        ord: The order of its norms.
        previous: The manifest that this one replaces.
        **about: The fields of `Manifest` from `kind` on.
    """
    content = {"leaves": [(leaf.path, leaf.layers) for leaf in rows.leaves], "ord": str(ord)}
    bare = _encode(json.dumps(content))
    full = _encode(json.dumps(content | about, separators=(",", ":")))
    # A stored state must keep its shapes. So for the kinds that 0.1.0 had, the room goes by what
    # 0.1.0 wrote, and the description is left out in the rare case that it does not fit.
    needed = bare if about.get("kind") in _KINDS_KNOWN_BY_FIELDS else full
    room = _ROOM_WITHOUT_ROWS + _ROOM_PER_ROW * len(rows.paths)
    if previous is not None:
        room = previous.shape[-1]
    while room < len(needed):
        room *= 2
    data = full if len(full) <= room else needed
    return jnp.array(np.frombuffer(data.ljust(room, b"\0"), np.uint8))


def _encode(text: str) -> bytes:
    return _TAG + bytes([FORMAT_VERSION]) + zlib.compress(text.encode())


def has_tag(manifest: Any) -> bool:
    """Whether an array can be read here, and starts as a manifest does."""
    is_here = not isinstance(manifest, jax.Array) or (
        not isinstance(manifest, jax.core.Tracer)
        and (manifest.is_fully_addressable or manifest.is_fully_replicated)
    )
    return is_here and manifest.dtype == np.uint8 and _as_bytes(manifest).startswith(_TAG)


def read_manifest(manifest: Any) -> Manifest:
    """Decodes a manifest. One of all zeros, as in a state built from shapes, has no paths."""
    return _decode(_as_bytes(manifest))


def _as_bytes(manifest: Any) -> bytes:
    """The bytes of a manifest, or of the first in a batch of them."""
    array = np.atleast_1d(np.asarray(manifest))
    return array.ravel()[: array.shape[-1]].astype(np.uint8).tobytes()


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
    about = {name: content[name] for name in Manifest._fields[3:] if content.get(name) is not None}
    if "conduct" in about:
        on_exploding, on_nonfinite, exempt, max_global_norm = about["conduct"]
        about["conduct"] = Conduct(on_exploding, on_nonfinite, tuple(exempt), max_global_norm)
    return Manifest(paths, stacked, float(content["ord"]), **about)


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
