"""Bringing values from the device, and taking the members out of a batch of states."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._run.model.sources import Index


def fetch(tree: Any) -> Any:
    """Brings a tree of arrays to the host, in one transfer."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                "A state cannot be read on the host under `jit`, `scan` or `vmap`. Return it from "
                "the step and read it outside, use the arrays of `find_state(opt_state)`, or log "
                "from inside with `gg.writers.stream`."
            )
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            raise ValueError(
                "The tracker's state is sharded across processes, so no process can read it alone. "
                "Replicate all of it but `inner_state`, with PartitionSpec()."
            )
    return jax.tree.map(np.asarray, jax.device_get(tree))


def member_of(tree: Any, member: tuple[int, ...]) -> Any:
    """One member of a tree whose arrays all have batch axes in front."""
    return jax.tree.map(lambda x: x[member], tree) if member else tree


def members_agree(tree: Any, batch: tuple[int, ...]) -> bool:
    """Whether all members are the same, as the replicas of `pmap` are."""
    first = (0,) * len(batch)
    return not batch or all(
        np.array_equal(x, np.broadcast_to(x[first], x.shape), equal_nan=True)
        for x in jax.tree.leaves(tree)
    )


def choose_member(tree: Any, batch: tuple[int, ...], index: Index) -> Any:
    """The member that `index` names, which may be None if they all agree."""
    if index is None:
        if not members_agree(tree, batch):
            raise ValueError(
                f"The state has a batch axis of shape {batch}, from `vmap` or `pmap`, and its "
                "members differ. Choose one with `index=`, or give the whole state to a writer."
            )
        return member_of(tree, (0,) * len(batch))
    place = index if isinstance(index, tuple) else (index,)
    if len(place) != len(batch) or not all(
        isinstance(i, int | np.integer) and -n <= i < n for i, n in zip(place, batch, strict=True)
    ):
        expected = f"one whole number for each batch axis of {batch}" if batch else "None: no batch"
        raise ValueError(f"`index` is {index!r}, but this state needs {expected}.")
    return member_of(tree, place)


def to_float(value: Any, name: str) -> float:
    """Waits for a value, and averages over its axes, such as the device axis of `pmap`."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"`{name}` is traced. Return it from the jitted step, and pass it after.")
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = jnp.mean(value.astype(float))
    if isinstance(value, int):
        return float(value)
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.float64) or not array.size:
        raise TypeError(f"`{name}` must be a real number, or an array of them; got {value!r:.80}.")
    with np.errstate(all="ignore"):
        return float(array.astype(np.float64).mean())
