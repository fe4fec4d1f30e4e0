"""Which arrays of an optimizer's state belong to which leaf of the params."""

from typing import Any

import jax
import numpy as np
import optax

from optax_gradguard._core.paths import Keys, flatten_with_keys, has_norm
from optax_gradguard._core.rows import Leaf, Rows

# `inject_hyperparams` keeps dicts here, which may have the very keys that the params have.
_HYPERPARAMETERS = {".hyperparams", ".hyperparams_states"}


def find_owners(state: Any, rows: Rows) -> dict[Keys, Leaf]:
    """Maps each float array in a copy of the params' tree to the leaf at whose place it is.

    A branch of the state is such a copy if all that it holds is at a place of that tree. So a field
    that only shares a name with a parameter is in none. The outermost copy counts, as Adam's
    `.mu.mu.weight` ends in both `.mu.weight` and `.weight`. An array need not have its leaf's
    shape: it may be a factor, or one of a list of them.
    """
    leaves = {leaf.keys: leaf for leaf in rows.leaves}
    places = {keys[:n] for keys in _paths(rows.tree) for n in range(1, len(keys) + 1)}
    paths = _paths(state)
    arrays = {keys: value for keys, value in flatten_with_keys(state) if has_norm(value)}
    owners: dict[Keys, Leaf] = {}
    # The second pass finds lists of factors, as in SM3, by leaving off the index in the list.
    for shorten in (tuple, _without_index):
        cuts = ((keys[:n], shorten(keys[n:])) for keys in paths for n in range(len(keys)))
        no_copies = {branch for branch, place in cuts if place not in places}
        for keys in arrays.keys() - owners.keys():
            for n in range(len(keys) + 1):
                if n and keys[n - 1] in _HYPERPARAMETERS:
                    break
                leaf = None if keys[:n] in no_copies else leaves.get(shorten(keys[n:]))
                if leaf is not None and (leaf.keys or _fits(np.shape(arrays[keys]), leaf.shape)):
                    owners[keys] = leaf
                    break
    return owners


def _paths(tree: Any) -> list[Keys]:
    """Those of the leaves, and of what `optax.masked` left out: a leaf or a whole branch."""
    whole = jax.tree.map(lambda _: 0, tree, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    return [keys for keys, _ in flatten_with_keys(whole)]


def _without_index(keys: Keys) -> Keys:
    return keys[:-1] if keys and keys[-1][1:-1].isdigit() else keys


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Params that are one bare array have no path, so only the shape can tell a moment of it."""
    factors = [whole[:axis] + whole[axis + 1 :] for axis in range(len(whole))]
    return shape == whole or (bool(shape) and shape in factors)
