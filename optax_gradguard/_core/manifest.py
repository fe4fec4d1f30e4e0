"""The bytes with which a state describes itself, so that it can be read with no model at hand.

Layout: the tag `ggrd`, one byte of format version, zlib-compressed JSON, then zeros. The last
four bytes are a fingerprint of the rows. The room depends on the number of rows alone, so that
renaming a parameter keeps the state's shapes.
"""

import functools
import itertools
import json
import zlib
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Rows, row_paths
from optax_gradguard._core.state import Action
from optax_gradguard._text.escaping import list_paths

# The format version of each kind of state, where it is not 1.
_VERSIONS = {"stabilize": 2}
_TAG = b"ggrd"
# In bytes. They hold the settings and the compressed paths of usual models, and the room doubles
# for others. They set the shape of a stored array, so they must never change.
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
    """Which transformation made the state: a key of `KINDS` in `_run/find/finder.py`."""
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
    content = _content(rows, ord)
    bare = _encode(json.dumps(content))
    full = _encode(_compact(content | about), about.get("kind"))
    # A stored state must keep its shapes. So for the kinds that 0.1.0 had, the room goes by what
    # 0.1.0 wrote, and the description is left out in the rare case that it does not fit.
    needed = bare if about.get("kind") in _KINDS_KNOWN_BY_FIELDS else full
    room = _ROOM_WITHOUT_ROWS + _ROOM_PER_ROW * len(rows.paths)
    if previous is not None:
        room = previous.shape[-1]
    while room < len(needed):
        room *= 2
    data = full if len(full) <= room else needed
    ending = _fingerprint(rows) if len(data) + 4 <= room else b""
    return jnp.array(np.frombuffer(data.ljust(room - len(ending), b"\0") + ending, np.uint8))


def rows_differ(manifest: jax.Array, rows: Rows, ord: float = 2.0, **about: Any) -> jax.Array:
    """Whether a stored manifest names other rows than these, or in another order, on the device.

    A manifest of 0.1.0 or 0.2.0 has no fingerprint. It is known by the checksum with which zlib
    ends it, which covers all of its text. So the other arguments are those of `write_manifest`.
    """
    content = _content(rows, ord)
    start = zlib.adler32(_compact(content)[:-1].encode())
    sums = [zlib.adler32(json.dumps(content).encode())]
    sums += [zlib.adler32(f",{_compact(x)[1:]}".encode(), start) for x in _other_settings(about)]
    checksums = np.array(sums, ">u4").view(np.uint8).reshape(-1, 4)
    return _matches_none(manifest, np.frombuffer(_fingerprint(rows), np.uint8), checksums)


@jax.jit
def _matches_none(manifest: jax.Array, fingerprint: jax.Array, checksums: jax.Array) -> jax.Array:
    manifest = manifest.astype(jnp.uint8)
    last = jnp.max(jnp.where(manifest != 0, jnp.arange(len(manifest)), 0))
    # A checksum may itself end in a zero or two.
    endings = jnp.stack([jax.lax.dynamic_slice_in_dim(manifest, last - n, 4) for n in (3, 2, 1)])
    is_known = (endings[:, None] == checksums[None]).all(-1).any()
    # A state that was built as zeros names no rows.
    return (manifest[0] == _TAG[0]) & ~is_known & (manifest[-4:] != fingerprint).any()


def _other_settings(about: dict[str, Any]) -> list[dict[str, Any]]:
    """A description, and those that the same run is likely to have been saved with."""
    if "conduct" not in about:
        return [about, about | {"dry_run": not about.get("dry_run")}]
    own, actions = about["conduct"], [action.name.lower() for action in Action]
    choices = actions, actions, [own.exempt, ()], [own.max_global_norm, None, 1.0]
    return [about | {"conduct": conduct} for conduct in itertools.product(*choices)]


def _content(rows: Rows, ord: float) -> dict[str, Any]:
    return {"leaves": [(leaf.path, leaf.layers) for leaf in rows.leaves], "ord": str(ord)}


def _compact(content: Any) -> str:
    return json.dumps(content, separators=(",", ":"))


def _fingerprint(rows: Rows) -> bytes:
    return zlib.crc32(_compact(rows.paths).encode()).to_bytes(4)


def _encode(text: str, kind: Any = None) -> bytes:
    return _TAG + bytes([_VERSIONS.get(kind, 1)]) + zlib.compress(text.encode())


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
    try:
        content = json.loads(zlib.decompress(body))
    except (zlib.error, ValueError):
        content = None
    newest = _VERSIONS.get((content or {}).get("kind", ""), 1)
    if header[:-1] == _TAG and header[-1] > newest:
        raise ValueError(
            f"This state has format version {header[-1]}, and this optax_gradguard reads up to "
            f"version {newest}. Upgrade optax_gradguard to read it."
        )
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
