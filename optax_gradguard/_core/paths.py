"""Names for the leaves of a pytree."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_gradguard._core.leaves import is_flax

Keys = tuple[str, ...]
"""A path in pieces, such as `("['blocks']", "[0]", ".weight")`. Joined, it is the path."""


def _is_box(node: Any) -> bool:
    return is_flax(node, "Variable", "VariableState", "AxisMetadata")


def flatten_with_keys(tree: Any) -> list[tuple[Keys, Any]]:
    """Lists every leaf with its keys, in the order of `jax.tree.leaves`.

    The `.value` that a Flax box adds is left off, as nnx shows it at `init` and not at `update`.
    """
    found = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        keys = tuple(map(str, path))
        if not _is_box(node):
            found.append((keys, node))
            continue
        fields = jax.tree.leaves_with_path(node, is_leaf=lambda x, box=node: x is not box)
        for field, content in fields:
            prefix = keys + tuple(str(key) for key in field if str(key) != ".value")
            found += [(prefix + rest, leaf) for rest, leaf in flatten_with_keys(content)]
    return found


def contents(leaf: Any) -> Any:
    """The array that a mutable leaf holds: a `jax.Ref`, or a Flax variable with `hijax=True`."""
    names = "HijaxVariable", "AbstractVariable"
    if is_flax(getattr(leaf, "aval", None), *names) or is_flax(leaf, *names):
        leaf = leaf.get_value()
    return leaf[...] if isinstance(leaf, getattr(jax, "Ref", ())) else leaf


def has_norm(leaf: Any) -> bool:
    """Whether a leaf holds real or complex floating-point numbers."""
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def float_leaves(tree: Any) -> dict[str, Any]:
    """Maps the path of each leaf that has a norm to that leaf."""
    leaves = {"".join(keys): contents(leaf) for keys, leaf in flatten_with_keys(tree)}
    return {path: leaf for path, leaf in leaves.items() if has_norm(leaf)}
