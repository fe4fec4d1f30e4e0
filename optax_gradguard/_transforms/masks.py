"""The guard's `mask`: a pattern, or a mask as optax takes it."""

from typing import Any

import jax
import jax.core
import numpy as np

from optax_gradguard._core.paths import flatten_with_keys
from optax_gradguard._core.patterns import is_pattern
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._text.escaping import list_paths

_EXPECTED = "`mask` takes a pattern, a tree of booleans, or a function from params to such a tree"


def masked_rows(mask: Any, rows: Rows) -> np.ndarray:
    """Marks the rows whose explosion is acted on."""
    if mask is None or not rows.paths:
        return np.ones(rows.width, bool)
    if is_pattern(mask):
        return rows.match(mask, "mask")
    # An Equinox module of booleans is callable too, but it is the mask itself.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(rows.tree)
    flags = dict(flatten_with_keys(mask))

    def is_marked(leaf: Leaf) -> bool:
        # One boolean may stand for a whole subtree.
        prefixes = (leaf.keys[:n] for n in range(len(leaf.keys) + 1))
        flag = next((flags[prefix] for prefix in prefixes if prefix in flags), None)
        if flag is None:
            raise ValueError(f"{_EXPECTED}; it has no entry for {list_paths([leaf.path])}.")
        if isinstance(flag, jax.core.Tracer):
            raise TypeError(
                f"{_EXPECTED}, and cannot be traced. With optax.inject_hyperparams, pass "
                "static_args=('ord', 'history', 'mask')."
            )
        if np.shape(flag) or np.asarray(flag).dtype != bool:
            raise TypeError(f"{_EXPECTED}; it has {flag!r} for {list_paths([leaf.path])}.")
        return bool(flag)

    return rows.where(is_marked)
