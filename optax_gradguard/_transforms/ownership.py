"""Which arrays of an optimizer's state belong to which leaf of the params."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_gradguard._core.paths import Keys, flatten_with_keys
from optax_gradguard._core.rows import Leaf, Rows


def find_owners(state: Any, rows: Rows) -> dict[Keys, Leaf]:
    """Maps each array that has a leaf's shape, and whose path ends in its path, to that leaf.

    A path may end in those of several leaves: Adam's `.mu.weight` in both `.weight` and
    `.mu.weight`. An optimizer keeps whole copies of the tree, so the right place to cut the path
    is the one under which most of the leaves are found.
    """
    leaves = {leaf.keys: leaf for leaf in rows.leaves}

    def cuts(keys: Keys) -> Iterator[tuple[Keys, Leaf]]:
        return ((keys[:n], leaves[keys[n:]]) for n in range(len(keys) + 1) if keys[n:] in leaves)

    # What `optax.masked` left out, a leaf or a whole branch, still counts toward its copy.
    places = {keys[:n] for keys in leaves for n in range(1, len(keys) + 1)}
    whole = jax.tree.map(
        lambda _: 0, state, is_leaf=lambda node: isinstance(node, optax.MaskedNode)
    )
    found_under = collections.Counter(
        keys[:n]
        for keys, _ in flatten_with_keys(whole)
        for n in range(len(keys))
        if keys[n:] in places
    )
    owners = {}
    for keys, value in flatten_with_keys(state):
        _, leaf = max(cuts(keys), key=lambda cut: found_under[cut[0]], default=((), None))
        if leaf is not None and leaf.shape == np.shape(value) and not _is_count(value, leaf):
            owners[keys] = leaf
    return owners


def _is_count(value: Any, leaf: Leaf) -> bool:
    """If the params are one bare scalar, its shape and empty path also fit a count of steps."""
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    return not leaf.keys and not jnp.issubdtype(dtype, jnp.inexact)
