"""Rewrites a program without `shard_map` and explicit sharding, which a replay cannot step through.

A `shard_map` becomes a `vmap` over the shards, and arrays stay on their devices.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from optax_gradguard._jax.jaxprs import Equation, at_source, walk
from optax_gradguard._jax.nests import Sharded
from optax_gradguard._jax.primitives import bind_without_mesh, is_ref, listed_nest
from optax_gradguard._jax.replay.rewriting import Rewriter, named_call, retrace


def outside_mesh() -> contextlib.AbstractContextManager[Any]:
    """Leaves the mesh of `jax.set_mesh` for a while."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(Mesh(np.empty((), object), ()))


def unshard(jaxpr: Any, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A jaxpr that computes the same from the same lines, and the inputs as it takes them."""
    if not any(map(_has_mesh, walk(jaxpr))):
        return jaxpr, list(inputs)
    inputs = [_placed_automatically(x) for x in inputs]
    return retrace(functools.partial(_Unsharder().evaluate, jaxpr), jaxpr, inputs), inputs


def _has_mesh(jaxpr: Any) -> bool:
    atoms = [*jaxpr.invars, *jaxpr.constvars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    return any(_on_mesh(atom.aval) for atom in atoms) or any(
        isinstance(listed_nest(eqn), Sharded) for eqn in jaxpr.eqns
    )


def _on_mesh(value: Any) -> bool:
    sharding = getattr(value, "sharding", None)
    return isinstance(sharding, NamedSharding) and not sharding.mesh.empty


def _placed_automatically(array: Any) -> Any:
    if is_ref(array):
        return array
    if not isinstance(array, jax.Array):
        # JAX's own wrappers of constants remember the mesh that they were traced under.
        return np.asarray(array, jnp.result_type(array))
    if not _on_mesh(array):
        return array
    sharding: Any = array.sharding
    names = sharding.mesh.axis_names
    mesh = Mesh(sharding.mesh.devices, names, (AxisType.Auto,) * len(names))
    return jax.device_put(array, NamedSharding(mesh, sharding.spec))


class _Unsharder(Rewriter):
    def constant(self, value: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return _placed_automatically(value)

    def apply_plain(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        with at_source(eqn, nested=False):
            if isinstance(nest := listed_nest(eqn), Sharded):
                mapped = named_call(functools.partial(_map_shards, nest), eqn.primitive.name)
                return mapped(*nest.body.inputs(operands))
            return bind_without_mesh(eqn, operands)


def _map_shards(nest: Sharded, *operands: Any) -> list[Any]:
    def on_one_shard(*shards: Any) -> list[Any]:
        return _Unsharder().evaluate(nest.body.jaxpr, shards)

    function, sizes = on_one_shard, nest.axis_sizes
    splits = [_Split(spec, sizes) for spec in nest.in_specs]
    for axis in reversed(sizes):
        in_axes = tuple(0 if axis in split.axes else None for split in splits)
        function = jax.vmap(function, in_axes, axis_name=axis, axis_size=sizes[axis])
    results = function(*(split.apart(x) for split, x in zip(splits, operands, strict=True)))
    pairs = zip(nest.out_specs, results, strict=True)
    return [_Split(spec, sizes).together(x) for spec, x in pairs]


class _Split:
    """Between a whole array and its shards, stacked on leading axes in the order of the mesh."""

    def __init__(self, spec: Any, sizes: Mapping[Any, int]) -> None:
        parts = [part if isinstance(part, tuple) else (part,) for part in spec]
        self._parts = [[axis for axis in part if axis in sizes] for part in parts]
        self._sizes = sizes
        self.axes = [axis for axis in sizes if any(axis in part for part in self._parts)]

    def apart(self, array: Any) -> Any:
        if not self.axes:
            return array
        shape = []
        for dimension, size in enumerate(array.shape):
            counts = self._counts(dimension)
            shape += [*counts, size // math.prod(counts)]
        return jnp.moveaxis(array.reshape(shape), self._positions(), range(len(self.axes)))

    def together(self, shards: Any) -> Any:
        """Takes a leading axis for every axis of the mesh. Of replicas, the first is kept."""
        shards = shards[tuple(slice(None) if axis in self.axes else 0 for axis in self._sizes)]
        local = shards.shape[len(self.axes) :]
        shape = [size * math.prod(self._counts(dimension)) for dimension, size in enumerate(local)]
        return jnp.moveaxis(shards, range(len(self.axes)), self._positions()).reshape(shape)

    def _counts(self, dimension: int) -> list[int]:
        part = self._parts[dimension] if dimension < len(self._parts) else []
        return [self._sizes[axis] for axis in part]

    def _positions(self) -> list[int]:
        layout = [axis for part in self._parts for axis in (*part, None)]
        return [layout.index(axis) for axis in self.axes]
