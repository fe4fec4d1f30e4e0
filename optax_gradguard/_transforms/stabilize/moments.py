"""The moments: the arrays that `inner` keeps for each leaf, found by the ending of their paths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.paths import Keys, flatten_with_keys, has_norm
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._transforms.ownership import find_owners


def _owners(inner_state: Any, rows: Rows) -> list[tuple[Leaf | None, Any]]:
    """Each leaf of `inner_state`, after the leaf of the params that it is a moment of."""
    alike = find_owners(inner_state, rows)
    # The empty path of a bare array ends every path, so there only the shape can tell.
    named = {leaf.keys: leaf for leaf in rows.leaves if leaf.keys}

    def owner(keys: Keys, value: Any) -> Leaf | None:
        # A factored moment has its leaf's path, and another shape.
        endings = (named[keys[i:]] for i in range(len(keys)) if keys[i:] in named)
        return (alike.get(keys) or next(endings, None)) if has_norm(value) else None

    return [(owner(keys, value), value) for keys, value in flatten_with_keys(inner_state)]


def moments_by_leaf(inner_state: Any, rows: Rows) -> list[tuple[Any, ...]]:
    """The moments of each of `rows.leaves`."""
    found: dict[Keys, list[Any]] = {leaf.keys: [] for leaf in rows.leaves}
    for leaf, value in _owners(inner_state, rows):
        if leaf is not None:
            found[leaf.keys].append(value)
    return [tuple(moments) for moments in found.values()]


def renew(inner_state: Any, fresh: Any, rows: Rows, restart: jax.Array, mend: jax.Array) -> Any:
    """Puts values of the `fresh` state into `inner_state`. Counts, and so schedules, are kept.

    This is done as a step reads the state, where it joins the loops of `inner` at no cost.

    Args:
        inner_state: The state of `inner`.
        fresh: What `inner.init` gives for today's params.
        rows: The rows of the gradients.
        restart: Whether to replace all the moments.
        mend: Whether to replace any other value that is not finite, such as a learned rate.
    """
    fresh_values = dict(flatten_with_keys(fresh))
    renewed = []
    for (keys, _), (leaf, value) in zip(
        flatten_with_keys(inner_state), _owners(inner_state, rows), strict=True
    ):
        new: Any = fresh_values.get(keys)
        is_ours = any(key in (".ledger", ".ring") for key in keys)
        if has_norm(value) and has_norm(new) and np.shape(new) == np.shape(value) and not is_ours:
            value = _mend(mend, new, value) if leaf is None else _replace(restart, new, value)
        renewed.append(value)
    return jax.tree.unflatten(jax.tree.structure(inner_state), renewed)


@jax.jit
def _replace(condition: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(condition, new.astype(old.dtype), old)


def _mend(condition: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return _replace(condition & ~jnp.isfinite(old), new, old)
