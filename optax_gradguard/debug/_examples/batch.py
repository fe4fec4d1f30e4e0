"""A batch, and batches of the same shape that are made of its examples."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from optax_gradguard._core.leaves import is_array, is_key
from optax_gradguard._core.paths import flatten_with_keys, has_norm
from optax_gradguard._text.escaping import list_paths

Arrays = list[np.ndarray]
"""The leaves that hold examples, on the host, each with its examples on the first axis."""


class Examples:
    """Separates the leaves that hold examples from the rest, which are passed as they are.

    Attributes:
        size: the number of examples.
        leaves: the leaves that hold them.
    """

    def __init__(self, batch: Any, axis: int) -> None:
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            raise TypeError(f"`axis` must be a whole number; got {axis!r}.")
        self._axis = axis = int(axis)
        self._all, self._tree = jax.tree.flatten(batch)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self._all):
            raise TypeError(
                "find_bad_examples needs the values of its arguments, but got tracers. "
                "Call it outside jit, grad and vmap."
            )
        names = ["batch" + "".join(keys) for keys, _ in flatten_with_keys(batch)]
        arrays = {i: leaf for i, leaf in enumerate(self._all) if is_array(leaf)}
        if gone := [
            names[i] for i, x in arrays.items() if isinstance(x, jax.Array) and x.is_deleted()
        ]:
            raise ValueError(f"{list_paths(gone)} was donated. Keep a copy from before the step.")
        sizes = {i: x.shape[axis] for i, x in arrays.items() if -x.ndim <= axis < x.ndim}
        # A key from `jax.random.PRNGKey` is a pair of numbers, and no pair of examples.
        keys = {i for i, x in arrays.items() if x.shape == (2,) and x.dtype == np.uint32}
        if sizes.keys() - keys:
            sizes = {i: size for i, size in sizes.items() if i not in keys}
        if not sizes:
            raise ValueError(
                f"`batch` holds no array with an axis {axis}. Pass the examples stacked in arrays, "
                "and their axis as `axis`."
            )
        if len(set(sizes.values())) > 1:
            groups = [
                f"{size} in {list_paths([names[i] for i in sizes if sizes[i] == size])}"
                for size in dict.fromkeys(sizes.values())
            ]
            raise ValueError(
                f"The leaves of `batch` disagree on the number of examples along axis {axis}: "
                f"{'; '.join(groups)}. Pass what all examples share as a further argument."
            )
        self.size: int = next(iter(sizes.values()))
        if not self.size:
            raise ValueError(f"`batch` has no examples along axis {axis}.")
        rest = arrays.keys() - sizes.keys() - keys
        if unclear := [names[i] for i in sorted(rest) if self.size in arrays[i].shape]:
            raise ValueError(
                f"{list_paths(unclear)} has no axis {axis}, but another of the batch's size, "
                f"{self.size}. If it holds examples, give it that axis. If not, pass it as a "
                "further argument."
            )
        self._positions = list(sizes)
        self.leaves = [arrays[i] for i in sizes]
        self._arrays = [self._to_host(leaf) for leaf in self.leaves]

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        """The user's batch, with other leaves in it."""
        changed = dict(zip(self._positions, leaves, strict=True))
        return jax.tree.unflatten(self._tree, [changed.get(i, x) for i, x in enumerate(self._all)])

    def place(self, arrays: Arrays) -> list[Any]:
        """Leaves with the axes, types and shardings of the user's."""
        return [*map(self._to_device, arrays, self.leaves)]

    def only(self, kept: Sequence[int], fillers: Sequence[int]) -> Arrays:
        """Leaves some examples in their places, and fills the others with the fillers in turn."""
        index, is_gap = np.arange(self.size), np.ones(self.size, bool)
        is_gap[list(kept)] = False
        index[is_gap] = np.resize(np.asarray(fillers, int), is_gap.sum())
        return [x[index] for x in self._arrays]

    def mismatched(self, pool: Sequence[int], seed: int) -> Arrays:
        """A batch of the pool's examples, of which a few have parts of others, such as a label.

        It shows the gradient of ordinary examples that the model gets wrong.
        """
        rng, arrays = np.random.default_rng(seed), self.only(pool, pool)
        inputs = int(np.argmax([x.size for x in arrays]))
        count = max(min(4, self.size // 2), self.size // 64)
        for victim in rng.permutation(self.size)[:count]:
            for position, (x, whole) in enumerate(zip(arrays, self._arrays, strict=True)):
                if position != inputs:
                    x[victim] = _donor(whole, x[victim], pool, rng)
                elif len(arrays) == 1 and x[victim].size:
                    # One array holds inputs and targets alike. Every other number is changed, and
                    # the last one, which is where a label would be.
                    last = (-1,) * (x.ndim - 1)
                    label = _donor(whole[:, *last], x[victim, *last], pool, rng)
                    part = np.arange(x[victim].size)[::-1].reshape(x.shape[1:]) % 2 == 0
                    x[victim] = np.where(part, _donor(whole, x[victim], pool, rng), x[victim])
                    x[victim, *last] = label
        return arrays

    def mended(self, examples: Sequence[int]) -> Arrays:
        """The batch, with numbers from elsewhere in it for each NaN or Inf in some examples."""
        rng, arrays = np.random.default_rng(0), [x.copy() for x in self._arrays]
        is_chosen = np.isin(np.arange(self.size), examples)
        for x in filter(has_norm, arrays):
            is_finite = np.isfinite(x)
            holes = ~is_finite & is_chosen.reshape(-1, *[1] * (x.ndim - 1))
            if is_finite.any():
                x[holes] = rng.choice(x[is_finite], holes.sum())
        return arrays

    def holds_nonfinite(self, example: int) -> bool:
        return not all(np.isfinite(x[example]).all() for x in self._arrays if has_norm(x))

    def _to_host(self, leaf: Any) -> np.ndarray:
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        return np.moveaxis(array, self._axis % leaf.ndim, 0)

    def _to_device(self, array: np.ndarray, like: Any) -> Any:
        leaf: Any = np.moveaxis(array, 0, self._axis % like.ndim)
        if is_key(like):
            leaf = jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))
        return jax.device_put(leaf, like.sharding if getattr(like, "committed", False) else None)


def _donor(leaf: np.ndarray, own: Any, pool: Sequence[int], rng: np.random.Generator) -> Any:
    """Another example's part of a leaf, which differs from `own` if that can be had."""
    differs = (leaf != own).reshape(len(leaf), -1).any(axis=1)
    donors = np.intersect1d(np.flatnonzero(differs), pool)
    # The pool may be all of one class, or all padding. Beyond it, a part is taken only if it cannot
    # be the outlier itself: a class, a mask, or one of many that differ.
    is_whole = leaf.dtype.kind in "biu"
    is_common = is_whole and (leaf.size == len(leaf) or differs.sum() > max(2, len(leaf) // 8))
    if not donors.size and (is_common or ((leaf == 0) | (leaf == 1)).all()):
        donors = np.flatnonzero(differs)
        if not donors.size and leaf.size == len(leaf):
            # The whole batch is of one class, so the wrong label is that of a class next to it.
            return np.where(own == 0, 1, own.astype(int) - 1).astype(leaf.dtype)
    return leaf[rng.choice(donors)] if donors.size else own
