"""Telling kinds of leaves and nodes apart."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array of numbers or keys."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, jax.Array)


def is_key(leaf: Any) -> bool:
    """Whether a leaf is an array of typed keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_flax(node: Any, *names: str) -> bool:
    """Whether a node is of a Flax class with one of these names. Flax need not be installed."""
    return any(name in names for _, name in _flax_bases(type(node)))


def is_nnx(node: Any) -> bool:
    """Whether a node is of any class of Flax nnx."""
    return any(module.startswith("flax.nnx") for module, _ in _flax_bases(type(node)))


def is_variable(node: Any) -> bool:
    """Whether a node is an nnx variable, which a model changes in place."""
    return is_flax(node, "Variable")


@functools.cache
def _flax_bases(cls: type) -> list[tuple[str, str]]:
    # The `__module__` of a proxy class may be a property.
    bases = ((str(c.__module__), c.__name__) for c in cls.__mro__)
    return [(module, name) for module, name in bases if module.startswith("flax.")]
