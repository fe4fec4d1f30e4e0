"""One call of the user's loss function, as a function of a flat list of arrays."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.paths import flatten_with_keys, has_norm


class Call:
    """Separates the arrays among the arguments from the rest, which are passed as they are.

    Attributes:
        arrays: the arrays. Those to differentiate come first.
        names: for each array, the argument's name and the path within it.
        paths: for each array to differentiate, its path within `params`.
    """

    def __init__(self, loss_fn: Callable[..., Any], args: Sequence[Any], has_aux: bool) -> None:
        self._loss_fn, self._has_aux = loss_fn, has_aux
        self._mesh = jax.sharding.get_abstract_mesh()
        self._leaves, self._tree = jax.tree.flatten(tuple(args))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self._leaves):
            raise TypeError(
                "find_nan_origin needs the values of `params` and `args`, but got tracers. "
                "Call it outside jit, grad and vmap."
            )
        labels = [
            (position, name, "".join(keys))
            for position, name in enumerate(_argument_names(loss_fn, len(args)))
            for keys, _ in flatten_with_keys(args[position])
        ]
        # Python floats in an Equinox module are settings, such as a dropout rate.
        nodes = jax.tree.leaves(args[0], is_leaf=lambda node: isinstance(node, eqx.Module))
        floats_train = not any(isinstance(node, eqx.Module) for node in nodes)
        trained, others = [], []
        for i, leaf in enumerate(self._leaves):
            if labels[i][0] == 0 and has_norm(leaf) and (floats_train or eqx.is_array(leaf)):
                trained.append(i)
            elif _is_numeric_array(leaf) or (isinstance(leaf, float) and math.isnan(leaf)):
                others.append(i)
        if not trained:
            raise ValueError(
                "`params` holds no floating-point array to differentiate. Pass the model's "
                "parameters first, as in find_nan_origin(loss_fn, params, batch)."
            )
        self._positions = trained + others
        self.arrays = [jnp.asarray(self._leaves[i]) for i in self._positions]
        self.names = [labels[i][1] + labels[i][2] for i in self._positions]
        self.paths = [labels[i][2] for i in trained]

    def loss(self, *arrays: Any) -> Any:
        leaves = list(self._leaves)
        for position, array in zip(self._positions, arrays, strict=True):
            leaves[position] = array
        result = self._loss_fn(*jax.tree.unflatten(self._tree, leaves))
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self._has_aux and not is_pair:
            raise TypeError("With `has_aux=True`, `loss_fn` must return a pair (loss, aux).")
        if is_pair and not self._has_aux:
            raise TypeError("`loss_fn` returned a pair. If that is (loss, aux), pass has_aux=True.")
        return result[0] if self._has_aux else result

    def trace(self, function: Callable[..., Any], *args: Any) -> Any:
        """The jaxpr of a function, under the mesh that was set when the user called."""
        with jax.sharding.use_abstract_mesh(self._mesh):
            return jax.make_jaxpr(function)(*args)

    def is_mask(self, position: int) -> bool:
        """Whether an array is an additive mask, of only zeros and -inf. A model may hold one."""
        array = np.asarray(self.arrays[position])
        return bool((array == 0).any() and ((array == 0) | (array == -np.inf)).all())


def _is_numeric_array(leaf: Any) -> bool:
    # A NumPy integer is passed as it is, like a Python one: it may be a size.
    if isinstance(leaf, np.ndarray | np.inexact):
        return has_norm(leaf) or leaf.dtype.kind in "biu"
    return isinstance(leaf, jax.Array)


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{i}]" for i in range(count)])[:count]
