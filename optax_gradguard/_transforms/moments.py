"""The moments: the arrays that `inner` keeps for each leaf."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_gradguard._core.paths import Keys, contents, flatten_with_keys, has_norm
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._jax.fences import fence_factors
from optax_gradguard._transforms.ownership import find_owners


def moments_by_leaf(inner_state: Any, rows: Rows) -> list[tuple[Any, ...]]:
    """The moments of each of `rows.leaves`."""
    owners = find_owners(inner_state, rows)
    found: dict[Keys, list[Any]] = {leaf.keys: [] for leaf in rows.leaves}
    for keys, value in flatten_with_keys(inner_state):
        if keys in owners:
            found[owners[keys].keys].append(value)
    return [tuple(moments) for moments in found.values()]


def renew(
    inner_state: Any,
    fresh: Any,
    rows: Rows,
    restart: jax.Array,
    mend: jax.Array | None,
    starts: Mapping[int, jax.Array] | None = None,
) -> Any:
    """Puts values of the `fresh` state into `inner_state`. Counts, and so schedules, are kept.

    This is done as a step reads the state, where it joins the loops of `inner` at no cost.

    Args:
        inner_state: The state of `inner`.
        fresh: What `inner.init` gives for today's params.
        rows: The rows of the gradients.
        restart: For each row, whether to replace its moments. A moment of another shape than its
            leaf, such as a factor, is replaced whole for any of the leaf's rows.
        mend: Whether to replace any other value that is not finite, such as a learned rate. None
            if that is never wanted.
        starts: What `fence_factors` gave, if `restart` has been through it already.
    """
    owners, fresh_values = find_owners(inner_state, rows), dict(flatten_with_keys(fresh))
    values, structure = jax.tree.flatten(inner_state)
    pairs: dict[Keys, dict[int, tuple[Any, Any]]] = collections.defaultdict(dict)
    for i, (keys, old) in enumerate(flatten_with_keys(inner_state)):
        new: Any = fresh_values.get(keys)
        if not (has_norm(old) and has_norm(new) and np.shape(new) == np.shape(old)):
            continue
        if keys in owners:
            pairs[owners[keys].keys][i] = new, old
        elif mend is not None and not {".ledger", ".ring"} & set(keys):
            values[i] = _mend(mend, new, old)

    leaves = [leaf for leaf in rows.leaves if leaf.keys in pairs]
    if leaves and starts is None:
        firsts = tuple(leaf.first_row for leaf in leaves)
        kept, starts, _ = fence_factors(jnp.where(restart, 0, 1), firsts, np.False_)
        restart = kept == 0
    for leaf in leaves:
        start = (starts or {}).get(leaf.first_row, np.uint32(leaf.first_row))
        own = pairs[leaf.keys]
        renewed = _restart(restart, start, [*own.values()], leaf.layers, leaf.shape)
        for i, value in zip(own, renewed, strict=True):
            values[i] = value
    return jax.tree.unflatten(structure, values)


def can_restart(inner_state: Any, rows: Rows) -> bool:
    """Whether there are moments that one row can start afresh without the others.

    L-BFGS keeps whole steps instead, which only make sense together, and which it soon forgets.
    """
    has_history = holds(inner_state, optax.ScaleByLBFGSState)
    return not has_history and bool(find_owners(inner_state, rows))


def holds(inner_state: Any, kind: type | tuple[type, ...]) -> bool:
    """Whether any part of a state is of this type."""
    nodes = jax.tree.leaves(inner_state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def fresh_state(inner: Any, rows: Rows, params: Any) -> Any:
    """What `inner.init` gives for the params that have a gradient. `params` may be None."""
    known = dict(flatten_with_keys(params))
    values = [contents(known.get(keys, value)) for keys, value in flatten_with_keys(rows.tree)]
    return inner.init(jax.tree.unflatten(jax.tree.structure(rows.tree), values))


def hold_back(updates: Any, rows: Rows, restart: jax.Array, starts: Mapping[int, jax.Array]) -> Any:
    """Zeroes the updates of rows that have just restarted.

    An optimizer may divide by the moments from before the step, as ACProp does.
    """
    leaves = {leaf.keys: leaf for leaf in rows.leaves}

    def hold(update: Leaf) -> Any:
        leaf = leaves.get(update.keys)
        if leaf is None or leaf.shape != update.shape:
            return update.value
        return _zero_if(leaf.take(restart, starts.get(leaf.first_row)), update.value)

    return Rows(updates).map(hold)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _restart(
    restart: jax.Array,
    start: jax.Array,
    pairs: list[tuple[jax.Array, jax.Array]],
    layers: int | None,
    shape: tuple[int, ...],
) -> list[jax.Array]:
    """Chooses between the new and old moments of one leaf. Leaves of one shape share one trace."""
    own = lax.dynamic_slice_in_dim(restart, start, 1 if layers is None else layers)
    whole = lax.squeeze(own, [0]) if layers is None else own.any()
    by_row = whole if layers is None else lax.expand_dims(own, range(1, len(shape)))
    return [
        jnp.where(by_row if old.shape == shape else whole, new.astype(old.dtype), old)
        for new, old in pairs
    ]


@jax.jit
def _zero_if(condition: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(condition, jnp.zeros((), x.dtype), x)


@jax.jit
def _mend(condition: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(condition & ~jnp.isfinite(old), new.astype(old.dtype), old)
