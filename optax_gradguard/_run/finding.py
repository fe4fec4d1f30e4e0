"""Finding our states in whatever holds them, and fetching them from the device."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import numpy as np

from optax_gradguard._core.manifest import read_manifest
from optax_gradguard._core.state import Interventions, Ledger, Ring
from optax_gradguard._text.escaping import list_paths

Record = TypeVar("Record", bound=NamedTuple)
Index = int | tuple[int, ...] | None

_PARTS = {"ledger": Ledger, "ring": Ring, "interventions": Interventions}


def _is_state(node: Any) -> bool:
    """Whether a node is one of our states, live or as the dict that a checkpoint restores to."""
    cls = type(node)
    if cls is dict or _is_mapping(cls):
        return "manifest" in node and "steps_seen" in node
    return _is_state_class(cls)


@functools.cache
def _is_mapping(cls: type) -> bool:
    return issubclass(cls, Mapping)


@functools.cache
def _is_state_class(cls: type) -> bool:
    return {"manifest", "steps_seen"} <= set(getattr(cls, "_fields", ()))


def _fields(node: Any) -> Mapping[str, Any]:
    return node if isinstance(node, Mapping) else node._asdict()


def _walk(node: Any, place: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if _is_state(node):
        fields = _fields(node)
        yield place, fields
        name = "['inner_state']" if isinstance(node, Mapping) else ".inner_state"
        children = [(name, fields.get("inner_state"))]
    else:
        found = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
        children = [(jax.tree_util.keystr(path), child) for path, child in found if path]
        if not children and hasattr(node, "opt_state"):
            # A trainer object that is no pytree.
            children = [(".opt_state", node.opt_state)]
    for name, child in children:
        if _is_state(child) or _may_hold_state(child):
            yield from _walk(child, place + name)


def _may_hold_state(tree: Any) -> bool:
    """Rules out arrays with no manifest among them: naming Adam's moments would be slow."""
    dtypes = {getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(tree)}
    return None in dtypes or np.dtype(np.uint8) in dtypes


def _unbox(value: Any) -> Any:
    """Takes an array out of an nnx variable, or out of the dict that one restores to."""
    leaves = jax.tree.leaves(value)
    return leaves[0] if leaves else None


def _rebuild(cls: type[Record], fields: Mapping[str, Any]) -> Record:
    values = []
    for name in cls._fields:
        value = fields.get(name)
        if name == "inner_state":
            values.append(value)
        elif name == "ring" and not jax.tree.leaves(value):
            values.append(None)
        elif value is None:
            raise ValueError(f"The stored state has no `{name}`. Restore all of its fields.")
        else:
            values.append(
                _rebuild(_PARTS[name], _fields(value)) if name in _PARTS else _unbox(value)
            )
    return cls._make(values)


def find_all(tree: Any, *kinds: type[Record]) -> dict[str, Record]:
    """Finds the states of some kinds, keyed by where they sit.

    Each is taken for the kind with which it shares most fields, the earlier of equals.
    """
    found = {}
    for place, fields in _walk(tree, ""):
        if isinstance(manifest := _unbox(fields["manifest"]), np.ndarray):
            # A newer format may have other fields: say so before looking for them.
            read_manifest(manifest.reshape(-1, manifest.shape[-1])[0])
        cls = max(kinds, key=lambda kind: sum(name in fields for name in kind._fields))
        if any(name in fields for name in set(cls._fields) - {"steps_seen", "manifest"}):
            found[place] = _rebuild(cls, fields)
    return found


def only_one(states: Mapping[str, Record], maker: str) -> Record:
    """Returns the one state there is. `maker` names what to add if there is none."""
    if not states:
        raise ValueError(
            f"`opt_state` holds no state of {maker}. Add it to the optimizer, and pass the state "
            "that `init` or `update` returned."
        )
    if len(states) > 1:
        raise ValueError(
            f"`opt_state` holds {len(states)} states of {maker}, at {list_paths([*states], 20)}. "
            "Pass the part that you mean; `read_reports` reads every tracker and guard."
        )
    return next(iter(states.values()))


def fetch(state: Record, index: Index = None) -> Record:
    """Brings a state to the host in one transfer, without any batch axes.

    Fields that the caller does not need should be set to None first.
    """
    for leaf in jax.tree.leaves(state):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                "A state cannot be read on the host under `jit`, `scan` or `vmap`. Return it from "
                "the step and read it outside, or use the arrays of `find_state(opt_state)`."
            )
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            raise ValueError(
                "The tracker's state is sharded across processes, so no process can read it alone. "
                "Replicate all of it but `inner_state`, with PartitionSpec()."
            )
    host: Any = jax.tree.map(np.asarray, jax.device_get(state))
    batch = host.steps_seen.shape
    if index is None:
        first = jax.tree.map(lambda x: x[(0,) * len(batch)], host) if batch else host
        if batch and not all(jax.tree.leaves(jax.tree.map(_all_equal, host, first))):
            raise ValueError(
                f"The state has a batch axis of shape {batch}, from `vmap` or `pmap`, and its "
                "members differ. Choose one with `index=`."
            )
        return first
    place = index if isinstance(index, tuple) else (index,)
    if len(place) != len(batch) or not all(
        isinstance(i, int | np.integer) and -n <= i < n for i, n in zip(place, batch, strict=True)
    ):
        expected = f"one whole number for each batch axis of {batch}" if batch else "None: no batch"
        raise ValueError(f"`index` is {index!r}, but this state needs {expected}.")
    return jax.tree.map(lambda x: x[place], host)


def _all_equal(members: np.ndarray, first: np.ndarray) -> bool:
    return np.array_equal(members, np.broadcast_to(first, members.shape), equal_nan=True)
