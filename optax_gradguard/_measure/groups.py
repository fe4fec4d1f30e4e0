"""Leaves that are reduced together, which compiles much faster than one by one."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.rows import row_counts
from optax_gradguard._jax.devices import on_one_device

# A stack is a copy. Up to this size that costs less than a reduction of the leaf's own.
_SMALL_LEAF = 16_384
# The time to compile a stack grows faster than its length.
_MOST_STACKED = 64


class Group(NamedTuple):
    """One leaf, or several small ones of one shape and type."""

    leaves: list[jax.Array]
    by_row: bool
    """Whether the first axis of `array()` counts rows."""
    rows: np.ndarray

    def array(self) -> jax.Array:
        return jnp.stack(self.leaves) if len(self.leaves) > 1 else self.leaves[0]


def group_leaves(values: Sequence[jax.Array], layers: Sequence[int | None]) -> list[Group]:
    """Groups some leaves, given as the `value` and `layers` of each `Leaf`."""
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i, (x, n) in enumerate(zip(values, layers, strict=True)):
        # Across devices, leaves may be sharded in different ways, and stacking would move them.
        stack = n is None and x.size <= _SMALL_LEAF and on_one_device()
        groups[(x.shape, x.dtype) if stack else i].append(i)
    starts = np.cumsum([0, *row_counts(layers)])
    return [
        Group(
            leaves=[values[i] for i in members],
            by_row=len(members) > 1 or layers[members[0]] is not None,
            rows=np.concatenate([np.arange(starts[i], starts[i + 1]) for i in members]),
        )
        for alike in groups.values()
        for members in (alike[i : i + _MOST_STACKED] for i in range(0, len(alike), _MOST_STACKED))
    ]


def in_row_order(groups: Sequence[Group], results: Sequence[jax.Array]) -> jax.Array:
    """Joins the results of all groups, whose first axis counts rows, in flatten order."""
    order = np.argsort(np.concatenate([group.rows for group in groups]))
    packed = jnp.concatenate(results)
    return packed if (np.diff(order) == 1).all() else packed[order]
