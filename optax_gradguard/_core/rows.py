"""Rows: the units that are measured and judged. A row is a leaf, or one layer of a stacked leaf."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.paths import Keys, contents, flatten_with_keys, has_norm
from optax_gradguard._core.patterns import Pattern, matcher, require_matches
from optax_gradguard._text.escaping import list_paths


def row_counts(layers: Iterable[int | None]) -> list[int]:
    """How many rows each of some leaves has, given its `layers`."""
    return [1 if count is None else count for count in layers]


def row_paths(path: str, layers: int | None) -> list[str]:
    """Names the rows of one leaf."""
    return [path] if layers is None else [f"{path}[{layer}]" for layer in range(layers)]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A leaf that has a norm, and where its rows sit in the packed vectors."""

    keys: Keys
    value: Any
    position: int
    """Its place among all the leaves of the tree, those without a norm too."""
    first_row: int
    layers: int | None
    """The length of its first axis if it is stacked."""

    @property
    def path(self) -> str:
        return "".join(self.keys)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.value)

    def take(self, vector: jax.Array, start: jax.Array | None = None) -> jax.Array:
        """Picks this leaf's part of a packed vector, ready to broadcast against the leaf.

        A traced `start` stands in for `first_row`.
        """
        count = 1 if self.layers is None else self.layers
        if start is None:
            part = jax.lax.slice_in_dim(vector, self.first_row, self.first_row + count)
        else:
            part = jax.lax.dynamic_slice_in_dim(vector, start, count)
        if self.layers is None:
            return jax.lax.squeeze(part, [0])
        return jax.lax.expand_dims(part, range(1, len(self.shape)))


class Rows:
    """The rows of one tree, in flatten order. Built while tracing, so it costs a step nothing."""

    def __init__(self, tree: Any, stacked: Pattern | None = None) -> None:
        self.tree = tree
        self.leaves: list[Leaf] = []
        self.paths: list[str] = []
        self.stacked: set[str] = set()
        is_stacked = matcher([] if stacked is None else stacked)
        for position, (keys, value) in enumerate(flatten_with_keys(tree)):
            value = contents(value)
            if not has_norm(value):
                continue
            path, layers = "".join(keys), None
            if is_stacked(path):
                if not np.shape(value):
                    raise ValueError(
                        f"`stacked` matches {list_paths([path])}, a scalar with no axis of layers. "
                        "Narrow the pattern to the leaves that `lax.scan` runs over."
                    )
                layers = np.shape(value)[0]
                self.stacked.update(row_paths(path, layers))
            self.leaves.append(Leaf(keys, value, position, len(self.paths), layers))
            self.paths += row_paths(path, layers)
        if repeated := [path for path, n in collections.Counter(self.paths).items() if n > 1]:
            raise ValueError(
                f"Several leaves have the path {list_paths(repeated)}. Give them distinct keys."
            )

    @classmethod
    def at_init(cls, params: Any, stacked: Pattern | None) -> "Rows":
        """Also checks that `stacked` matches something."""
        rows = cls(params, stacked)
        if stacked is not None:
            require_matches(stacked, [leaf.path for leaf in rows.leaves], "stacked")
        return rows

    @property
    def width(self) -> int:
        """The length of a packed vector. Never zero: Orbax refuses to save an empty array."""
        return max(len(self.paths), 1)

    @property
    def values(self) -> list[Any]:
        """The `value` of each leaf."""
        return [leaf.value for leaf in self.leaves]

    @property
    def layers(self) -> tuple[int | None, ...]:
        """The `layers` of each leaf, as a static argument for `jit`."""
        return tuple(leaf.layers for leaf in self.leaves)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The type of the norms: float64 if any leaf is that wide, else float32."""
        dtypes = {jnp.result_type(leaf.value) for leaf in self.leaves}
        wide = any(jnp.finfo(dtype).bits > 32 for dtype in dtypes)
        return np.dtype(np.float64 if wide else np.float32)

    def where(self, test: Callable[[Leaf], bool]) -> np.ndarray:
        """Marks the rows of the leaves that pass a test."""
        marks = np.zeros(self.width, bool)
        for leaf in self.leaves:
            count = 1 if leaf.layers is None else leaf.layers
            marks[leaf.first_row : leaf.first_row + count] = test(leaf)
        return marks

    def nonempty(self) -> np.ndarray:
        """Marks the rows that hold at least one element."""
        return self.where(lambda leaf: math.prod(leaf.shape) > 0)

    def match(self, pattern: Pattern, argument: str) -> np.ndarray:
        """Marks the rows that a pattern names. It is an error if it names none."""
        require_matches(pattern, self.paths, argument, self.stacked)
        return np.array([*map(matcher(pattern, self.stacked), self.paths)] or [False])

    def map(self, function: Callable[[Leaf], Any]) -> Any:
        """Rebuilds the tree with each leaf that has a norm replaced by `function(leaf)`."""
        values, structure = jax.tree.flatten(self.tree)
        for leaf in self.leaves:
            values[leaf.position] = function(leaf)
        return jax.tree.unflatten(structure, values)
