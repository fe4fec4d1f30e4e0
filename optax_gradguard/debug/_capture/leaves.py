"""From the leaves of a step's arguments to the entries of a capture, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from optax_gradguard._core.leaves import is_array, is_key, is_variable
from optax_gradguard._core.paths import flatten_with_keys
from optax_gradguard._jax.primitives import is_ref
from optax_gradguard._storage.captures import ARRAY_KINDS, Capture, SavedLeaf
from optax_gradguard._text.escaping import printable

_PYTHON = (bool, int, float, complex, str)


class ArgumentTypes(NamedTuple):
    """The arguments of a call, without their arrays."""

    entries: Sequence[SavedLeaf]
    """Those of arrays have no value yet."""
    like: Sequence[Any]
    """For an array its shape, dtype and sharding. Any other leaf is itself."""

    @classmethod
    def of(cls, paths: Sequence[str], leaves: Sequence[Any]) -> "ArgumentTypes":
        entries = [*map(_entry, paths, leaves)]
        like = [
            _type_of(x) if entry.kind in ARRAY_KINDS else x
            for entry, x in zip(entries, leaves, strict=True)
        ]
        return cls(entries, like)

    def filled(self, arrays: Sequence[Any]) -> list[SavedLeaf]:
        """The entries, given the arrays in the form of `plain_arrays`."""
        rest = iter(arrays)
        return [
            entry._replace(value=np.asarray(next(rest))) if entry.kind in ARRAY_KINDS else entry
            for entry in self.entries
        ]


def ties_of(tree: Any) -> list[int]:
    """For each nnx variable or other leaf, the first place that holds the same variable."""
    first: dict[int, int] = {}
    nodes = jax.tree.leaves(tree, is_leaf=is_variable)
    return [first.setdefault(id(x), i) if is_variable(x) else i for i, x in enumerate(nodes)]


def unflatten_tied(structure: Any, leaves: Sequence[Any], ties: Sequence[int]) -> Any:
    """Builds a tree in which tied weights are one variable again."""
    nodes, outline = jax.tree.flatten(jax.tree.unflatten(structure, leaves), is_leaf=is_variable)
    return jax.tree.unflatten(outline, [nodes[i] for i in ties])


def plain_arrays(leaves: Sequence[Any]) -> list[Any]:
    """The arrays among the leaves, with each typed key as its bits."""
    return [jax.random.key_data(x) if is_key(x) else x for x in leaves if is_array(x)]


def restore(capture: Capture, like: Any, name: str) -> Any:
    """The saved arguments, in the structure and with the shardings of `like`."""
    saved = {entry.path: entry for entry in capture.entries}
    given = {"".join(keys): leaf for keys, leaf in flatten_with_keys(like)}
    problems = [
        f"like{path}: expected {_describe(saved.get(path))}, got {_describe_like(given, path)}"
        for path in saved | given
        if path not in saved or path not in given or not _fits(saved[path], given[path])
    ]
    if problems:
        advice = "Pass the step's arguments as a tuple, with any keywords in one dict at its end."
        if capture.member:
            advice += " This is one member of a `vmap`, so its arrays have no batch axis."
        if capture.device:
            advice += " These are the blocks of one device, as the step saw them."
        lines = [f"`like` does not match {name}:", *(f"  {x}" for x in problems), advice]
        raise ValueError("\n".join(map(printable, lines)))
    leaves = [_value(saved[path], leaf) for path, leaf in given.items()]
    return unflatten_tied(jax.tree.structure(like), leaves, ties_of(like))


def _entry(path: str, leaf: Any) -> SavedLeaf:
    if type(leaf) in _PYTHON:
        return SavedLeaf(path, "python", leaf)
    if not is_array(leaf):
        return SavedLeaf(path, "object", None, type(leaf).__name__)
    if is_key(leaf):
        return SavedLeaf(path, "key", None, str(jax.random.key_impl(leaf)))
    if isinstance(leaf, jax.Array):
        return SavedLeaf(path, "weak" if jax.typeof(leaf).weak_type else "jax", None)
    return SavedLeaf(path, "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar", None)


def _type_of(x: Any) -> jax.ShapeDtypeStruct:
    sharding: Any = None
    if not isinstance(x, jax.core.Tracer):
        sharding = getattr(x, "sharding", None)
    elif any((traced := jax.typeof(x).sharding).spec):
        sharding = traced
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _has_shape(leaf: Any) -> bool:
    return is_array(leaf) or is_ref(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _saved_type(entry: SavedLeaf) -> Any:
    if entry.kind != "key":
        return entry.value
    return jax.eval_shape(lambda x: jax.random.wrap_key_data(x, impl=entry.detail), entry.value)


def _fits(entry: SavedLeaf, like: Any) -> bool:
    is_number = type(like) in (bool, int, float, complex)
    if entry.kind == "object":
        return not (_has_shape(like) or is_number)
    if entry.kind == "python":
        if isinstance(entry.value, str):
            return isinstance(like, str)
        return is_number or (_has_shape(like) and not like.shape)
    # `jit` turns a Python number into an array, and 64 bits into 32.
    saved = _saved_type(entry)
    if not _has_shape(like):
        return is_number and entry.kind != "key" and not saved.shape
    dtypes = [like.dtype]
    if isinstance(like.dtype, np.dtype):
        dtypes.append(jax.dtypes.canonicalize_dtype(like.dtype))
    dtype = saved.dtype
    if entry.kind.startswith("numpy") and not isinstance(like, np.ndarray | np.generic):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        dtypes = dtypes[-1:]
    return like.shape == saved.shape and str(dtype) in map(str, dtypes)


def _describe(entry: SavedLeaf | None) -> str:
    if entry is None:
        return "nothing"
    if entry.kind in ARRAY_KINDS:
        saved = _saved_type(entry)
        return f"{saved.dtype}{list(saved.shape)}"
    return f"a {entry.detail or type(entry.value).__name__}"


def _describe_like(given: dict[str, Any], path: str) -> str:
    if path not in given:
        return "nothing"
    like = given[path]
    return f"{like.dtype}{list(like.shape)}" if _has_shape(like) else f"a {type(like).__name__}"


def _value(entry: SavedLeaf, like: Any) -> Any:
    value = entry.value
    if entry.kind == "object":
        return like
    if entry.kind in ("python", "numpy", "numpy_scalar"):
        return value[()] if entry.kind == "numpy_scalar" else value
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise ValueError(
            f"like{printable(entry.path)} was saved as {value.dtype}, which JAX would round to 32 "
            'bits. Call `jax.config.update("jax_enable_x64", True)` first.'
        )
    sharding = None if is_ref(like) else _placement(getattr(like, "sharding", None))
    if sharding is not None:
        array = jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
    else:
        array = jnp.asarray(value)
    if entry.kind == "weak" and not value.shape:
        weak = jnp.asarray(value.item())
        array = weak if weak.dtype == array.dtype else array
    if entry.kind == "key":
        array = jax.random.wrap_key_data(array, impl=entry.detail)
    return jax.new_ref(array) if is_ref(like) else array


def _placement(sharding: Any) -> Any:
    """A sharding that an array can be given, over several devices or off them. Else None."""
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        # A traced array knows the axes of its mesh, but not the devices.
        if not any(sharding.spec):
            return None
        axes = sharding.mesh
        mesh = jax.make_mesh(axes.axis_sizes, axes.axis_names, axis_types=axes.axis_types)
        return NamedSharding(mesh, sharding.spec)
    is_special = sharding and (sharding.num_devices > 1 or sharding.memory_kind == "pinned_host")
    return sharding if is_special else None
