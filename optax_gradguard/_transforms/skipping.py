"""An exact skip of an optimizer's step, or of some of its leaves.

The fast skip of `_jax/gating.py` is tried first. The plain skip here is a `lax.cond` around the
update, which needs nothing but JAX's stable API, and costs a copy of the state.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.paths import Keys, flatten_with_keys, has_norm
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._jax import scopes
from optax_gradguard._jax.gating import Gate, Traced, cast_like
from optax_gradguard._transforms.ownership import find_owners


class Skips(NamedTuple):
    """What is to be skipped at one step."""

    step: jax.Array | None
    """Whether to skip everything; None if that cannot happen."""
    leaf: Callable[[Leaf], jax.Array] | None
    """Whether to skip a leaf's rows; None if that cannot happen."""
    anywhere: Callable[[Any], jax.Array]
    """Whether a flag is set on any of the devices that must skip together."""
    unchecked: Sequence[Any] = ()
    """Arguments that may hold or make a NaN. If the update uses one, its results are checked."""


def update_with_skips(
    update: Callable[[Any], tuple[Any, Any]], gradients: Any, state: Any, rows: Rows, skips: Skips
) -> tuple[Any, Any, jax.Array | None]:
    """Runs `update(gradients)`, with zero updates and the old `state` for whatever is skipped.

    Args:
        update: The inner update, with its state and other arguments already bound.
        gradients: Its argument, with zeros for whatever is skipped.
        state: The inner state before the update.
        rows: The rows of `gradients`.
        skips: What to skip.

    Returns:
        The updates, the state, and whether the step was skipped because the check of its results
        failed. That is None if there was no check.
    """
    flat = _FlatUpdate(update, gradients, state)
    values, obstacle, checked = None, None, bool(skips.unchecked)
    try:
        traced = Traced(flat, flat.inputs)
        checked = any(map(traced.may_read, skips.unchecked))
        if skips.step is None or traced.can_run_in_vain():
            values = traced.run(_gates(flat, rows, skips.step, skips.leaf), skips.step)
    except Exception as error:
        # If the fault is the optimizer's own, the plain skip raises it again, before any warning.
        obstacle = f"{type(error).__name__}: {error}"
    if values is None:
        values = _skip_plainly(flat, rows, skips)
    if obstacle is not None:
        _warn_once(obstacle)

    failed = None
    if checked and skips.step is not None:
        failed = skips.anywhere(_any_spoiled(values, flat, rows))
        values = [Gate(failed, out.old)(x) for x, out in zip(values, flat.outputs, strict=True)]
    return *flat.rebuild(values), failed


class _Output(NamedTuple):
    keys: Keys
    type: jax.ShapeDtypeStruct
    old: Any
    """The value that a skip keeps, or None for an update."""


class _FlatUpdate:
    """An update as a function from the gradients to the updates and the state values that change.

    A call also notes what the `outputs` are.
    """

    def __init__(
        self, update: Callable[[Any], tuple[Any, Any]], gradients: Any, state: Any
    ) -> None:
        self.gradients, self.state = gradients, state
        self.inputs = [x for x in jax.tree.leaves(gradients) if _is_numeric(x)]
        self.outputs: list[_Output] = []
        self._update = update
        self._structure: Any = None
        self._unchanged: dict[int, Any] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        rest = iter(inputs)
        result = self._update(
            jax.tree.map(lambda x: next(rest) if _is_numeric(x) else x, self.gradients)
        )
        updates, new_state = map(flatten_with_keys, result)
        old_state = flatten_with_keys(self.state)
        if [keys for keys, _ in new_state] != [keys for keys, _ in old_state]:
            raise ValueError(
                "`inner` changes the structure of its state in `update`, so there is no old "
                "state to keep on a skip. Build the whole state in `inner.init`."
            )
        olds = [None] * len(updates) + [old for _, old in old_state]
        self._structure = jax.tree.structure(tuple(result))
        self.outputs, self._unchanged, changed = [], {}, []
        for i, ((keys, new), old) in enumerate(zip(updates + new_state, olds, strict=True)):
            if new is old or not _is_numeric(new):
                self._unchanged[i] = new
                continue
            new = jnp.asarray(new)
            changed.append(new)
            self.outputs.append(_Output(keys, jax.ShapeDtypeStruct(new.shape, new.dtype), old))
        return changed

    def rebuild(self, outputs: Sequence[Any]) -> tuple[Any, Any]:
        """Puts the results of a call back into `(updates, state)`."""
        rest = iter(outputs)
        count = self._structure.num_leaves
        values = [self._unchanged[i] if i in self._unchanged else next(rest) for i in range(count)]
        return jax.tree.unflatten(self._structure, values)


def _is_numeric(x: Any) -> bool:
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return x.dtype != jax.dtypes.float0
    return isinstance(x, int | float | complex)


def _gates(
    flat: _FlatUpdate,
    rows: Rows,
    skip_step: jax.Array | None,
    skip_leaf: Callable[[Leaf], jax.Array] | None,
) -> list[Gate]:
    """A gate for each output, which closes when the step, or the leaf that owns it, is skipped."""
    if skip_leaf is None:
        return [Gate(skip_step, out.old) for out in flat.outputs]
    closed = {leaf.keys: skip_leaf(leaf) for leaf in rows.leaves}
    if skip_step is not None:
        closed = {keys: own | skip_step for keys, own in closed.items()}
    of_updates, of_state = {leaf.keys: leaf for leaf in rows.leaves}, find_owners(flat.state, rows)

    def gate(out: _Output) -> Gate:
        leaf = (of_updates if out.old is None else of_state).get(out.keys)
        is_owned = leaf is not None and leaf.shape == out.type.shape
        return Gate(closed[leaf.keys] if leaf and is_owned else skip_step, out.old)

    return [*map(gate, flat.outputs)]


def _skip_plainly(flat: _FlatUpdate, rows: Rows, skips: Skips) -> list[Any]:
    def run() -> list[Any]:
        values = flat(*flat.inputs)
        gates = _gates(flat, rows, None, skips.leaf)
        return [gate(value) for gate, value in zip(gates, values, strict=True)]

    def stand_still() -> list[Any]:
        # Zeros made from a gradient are sharded as it is, and both branches must agree on that.
        like = {keys: x for keys, x in flatten_with_keys(flat.gradients) if _is_numeric(x)}
        return [
            jnp.zeros_like(like.get(keys, new), new.dtype, new.shape)
            if old is None
            else cast_like(old, new)
            for keys, new, old in flat.outputs
        ]

    is_known = not isinstance(skips.step, jax.core.Tracer)
    if is_known and (skips.step is None or not skips.step):
        # Outside `jit`, a `lax.cond` would be compiled anew at every step.
        return run()
    if not flat.outputs:
        jax.eval_shape(lambda: flat(*flat.inputs))
    return stand_still() if is_known else jax.lax.cond(skips.step, stand_still, run)


def _any_spoiled(values: Sequence[Any], flat: _FlatUpdate, rows: Rows) -> Any:
    """Whether an update, or a part of the state that was finite, holds a NaN or Inf."""
    owners = find_owners(flat.state, rows)
    spoiled = False
    for new, (keys, _, old) in zip(values, flat.outputs, strict=True):
        if not has_norm(new):
            continue
        # Line searches write Inf into scalars of their own on purpose, to mean "none".
        may_be_inf = old is not None and not new.ndim and keys not in owners
        if old is not None:
            is_news = jnp.isfinite(cast_like(old, new)) & (jnp.isnan(new) | (not may_be_inf))
            new = jnp.where(is_news, new, jnp.zeros_like(new))
        with jax.named_scope(scopes.MEASURE):
            spoiled |= ~jnp.isfinite(new).all()
    return spoiled


_warned: set[str] = set()


def _warn_once(obstacle: str) -> None:
    if obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f"The guard cannot use its fast skip with this optimizer on jax {jax.__version__} "
            f"({obstacle}). It uses a plain skip, which protects the run just as well, but is "
            "slower and copies the optimizer's state. A newer optax_gradguard may mend this.",
            RuntimeWarning,
            stacklevel=4,
        )
