"""An exact skip of an optimizer's step, or of some leaves, that costs no copy of its state.

Choosing between the old and the new state after the update keeps both alive, and so does
`lax.cond`: either more than doubles the time of a step. Here the update is traced, and each new
state value is chosen at the equation that defines it. Later equations read the chosen value, so
XLA can overwrite the old buffer in place.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.paths import Keys, flatten_with_keys
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._jax.jaxprs import evaluate, is_literal, run_equation, walk

Gate = Callable[[Any], Any]


def update_with_skips(
    update: Callable[[Any], tuple[Any, Any]],
    gradients: Any,
    state: Any,
    rows: Rows,
    skip_step: jax.Array | None,
    skip_leaf: Callable[[Leaf], jax.Array] | None,
) -> tuple[Any, Any]:
    """Runs `update(gradients)`, with zero updates and the old `state` for whatever is skipped.

    Args:
        update: The inner update, with its state and other arguments already bound.
        gradients: Its argument.
        state: The inner state before the update.
        rows: The rows of `gradients`.
        skip_step: Whether to skip everything; None if that cannot happen.
        skip_leaf: Whether to skip a leaf's rows; None if that cannot happen.
    """
    traced = _Traced(update, gradients, state)
    # A skipped step must not print, write, or search for ever on a NaN.
    branches = skip_step is not None and (traced.jaxpr.effects or _has_while(traced.jaxpr.jaxpr))
    everywhere = None if branches else skip_step
    leaves = {leaf.keys: leaf for leaf in rows.leaves}
    conditions: dict[Keys, jax.Array] = {}

    def condition_for(keys: Keys, new: Any) -> jax.Array | None:
        leaf = _owner(keys, new, leaves)
        if skip_leaf is None or leaf is None:
            return everywhere
        if leaf.keys not in conditions:
            own = skip_leaf(leaf)
            conditions[leaf.keys] = own if everywhere is None else own | everywhere
        return conditions[leaf.keys]

    def run() -> list[Any]:
        gates = [_gate(condition_for(keys, new), old) for keys, new, old in traced.outputs]
        return _evaluate(traced.jaxpr, traced.inputs, gates, traced.update_count)

    def stand_still() -> list[Any]:
        stand_ins = {keys: x for keys, x in flatten_with_keys(gradients) if _is_numeric(x)}
        return [
            jnp.zeros_like(stand_ins.get(keys, new), new.dtype, new.shape)
            if old is None
            else _cast_like(old, new)
            for keys, new, old in traced.outputs
        ]

    if skip_step is None or not branches:
        return traced.rebuild(run())
    # Under `vmap` both branches run, so the search must not see the bad gradients either.
    traced.inputs = [_select(skip_step, None, x) for x in traced.inputs]
    return traced.rebuild(jax.lax.cond(skip_step, stand_still, run))


class _Traced:
    """An update as a jaxpr from the gradients to the updates and the state values that change."""

    def __init__(
        self, update: Callable[[Any], tuple[Any, Any]], gradients: Any, state: Any
    ) -> None:
        flat, structure = jax.tree.flatten(gradients)
        numeric = [i for i, x in enumerate(flat) if _is_numeric(x)]
        self.inputs = [flat[i] for i in numeric]
        self.outputs: list[tuple[Keys, jax.ShapeDtypeStruct, Any]] = []
        """The keys, the type and the old value (None for an update) of each output."""
        self.update_count = 0
        self._structure: Any = None
        self._fixed: dict[int, Any] = {}

        def flat_update(*inputs: Any) -> list[Any]:
            merged = dict(enumerate(flat)) | dict(zip(numeric, inputs, strict=True))
            result = update(jax.tree.unflatten(structure, merged.values()))
            updates, new_state = map(flatten_with_keys, result)
            old_state = flatten_with_keys(state)
            if [keys for keys, _ in new_state] != [keys for keys, _ in old_state]:
                raise ValueError(
                    "`inner` changes the structure of its state in `update`, so there is no old "
                    "state to keep on a skip. Build the whole state in `inner.init`."
                )
            olds = [None] * len(updates) + [old for _, old in old_state]
            self._structure = jax.tree.structure(tuple(result))
            changed = []
            for i, ((keys, new), old) in enumerate(zip(updates + new_state, olds, strict=True)):
                if new is old or not _is_numeric(new):
                    self._fixed[i] = new
                    continue
                new = jnp.asarray(new)
                changed.append(new)
                self.outputs.append((keys, jax.ShapeDtypeStruct(new.shape, new.dtype), old))
                self.update_count += old is None
            return changed

        self.jaxpr = jax.make_jaxpr(flat_update)(*self.inputs)

    def rebuild(self, outputs: Sequence[Any]) -> tuple[Any, Any]:
        """Puts the jaxpr's outputs back into `(updates, state)`."""
        rest = iter(outputs)
        count = self._structure.num_leaves
        values = [self._fixed[i] if i in self._fixed else next(rest) for i in range(count)]
        return jax.tree.unflatten(self._structure, values)


def _is_numeric(x: Any) -> bool:
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return x.dtype != jax.dtypes.float0
    return isinstance(x, int | float | complex)


def _owner(keys: Keys, value: Any, leaves: dict[Keys, Leaf]) -> Leaf | None:
    """The leaf that has this value's shape, and whose path is the longest ending of its path."""
    for start in range(len(keys) + 1):
        leaf = leaves.get(keys[start:])
        if leaf is not None and leaf.shape == value.shape:
            # The empty path of a bare scalar parameter also ends that of a shared count.
            is_count = not leaf.keys and not jnp.issubdtype(value.dtype, jnp.inexact)
            return None if is_count else leaf
    return None


def _cast_like(old: Any, new: Any) -> jax.Array:
    """An optimizer may widen its state at the first step, and a skipped step must do so too."""
    old = jnp.asarray(old)
    old = old if old.dtype == new.dtype else old.astype(new.dtype)
    return old if old.shape == new.shape else jnp.broadcast_to(old, new.shape)


@jax.jit
def _select(skip: jax.Array, old: Any, new: jax.Array) -> jax.Array:
    return jnp.where(
        skip, jnp.zeros_like(new, shape=()) if old is None else _cast_like(old, new), new
    )


def _gate(skip: jax.Array | None, old: Any) -> Gate:
    return lambda new: new if skip is None else _select(skip, old, new)


def _evaluate(
    closed: Any, inputs: Sequence[Any], gates: Sequence[Gate], update_count: int
) -> list[Any]:
    """Runs a jaxpr with a gate on each output. State outputs are gated where they are defined."""
    jaxpr = closed.jaxpr
    state_vars = [
        (var, i) for i, var in enumerate(jaxpr.outvars) if i >= update_count and not is_literal(var)
    ]
    uses = collections.Counter(var for var, _ in state_vars)
    early = {var: i for var, i in state_vars if uses[var] == 1}

    def apply(eqn: Any, operands: list[Any]) -> list[Any]:
        results = zip(eqn.outvars, run_equation(eqn, operands), strict=True)
        return [gates[early[var]](x) if var in early else x for var, x in results]

    gated = {early[var] for eqn in jaxpr.eqns for var in eqn.outvars if var in early}
    return [x if i in gated else gates[i](x) for i, x in enumerate(evaluate(closed, inputs, apply))]


def _has_while(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == "while" for inner in walk(jaxpr) for eqn in inner.eqns)
