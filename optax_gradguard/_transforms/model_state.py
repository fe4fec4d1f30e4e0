"""The guard for what a model keeps besides its params, which no optimizer sees."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_gradguard._core.checks import require_state
from optax_gradguard._core.leaves import is_variable
from optax_gradguard._core.manifest import Conduct, write_manifest
from optax_gradguard._core.model_guard_state import ModelGuardState
from optax_gradguard._core.paths import flatten_with_keys, has_norm
from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._core.state import GuardState
from optax_gradguard._jax.devices import AxisName
from optax_gradguard._measure.adaptive import adaptive
from optax_gradguard._measure.bounds import Bound
from optax_gradguard._measure.norms import widen
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._transforms.guard import guard_anomalous_norms

_CONDUCT = Conduct(on_exploding="skip_step", on_nonfinite="skip_step")


class ModelGuard(NamedTuple):
    """What `guard_model_state` returns."""

    init: Callable[[Any], ModelGuardState]
    """`init(stats)` gives the guard's state."""
    update: Callable[[Any, ModelGuardState, Any], tuple[Any, ModelGuardState]]
    """`update(new_stats, guard_state, old_stats)` gives the values to keep, and the next state."""


def guard_model_state(
    *,
    max_norm: Bound = adaptive(factor=10.0),  # noqa: B008 (frozen)
    stacked: Pattern | None = None,
    history: int = 0,
    axis_name: AxisName | None = None,
) -> ModelGuard:
    """Keeps a bad batch out of batch statistics, running normalisers and averages.

    If any leaf turns non-finite, or changes by far more than it usually does, all leaves keep
    their old values, so that a mean and its variance stay in step. A large change that lasts for
    25 steps is taken as the new normal. Keys and integers always take their new values.

    Args:
        max_norm: The bound on the norm of each leaf's change, as for `guard_anomalous_norms`.
            With None, only what is not finite is kept out.
        stacked: A pattern for leaves whose first axis counts layers, each to be judged alone.
        history: How many past steps to keep for `read_history`.
        axis_name: Inside `shard_map`, the mesh axis or axes along which leaves may be shards.

    Returns:
        A pair of functions, `init(stats)` and `update(new_stats, guard_state, old_stats)`.

    Examples:
        >>> guard, old = gg.guard_model_state(), {"mean": jnp.zeros(2)}
        >>> new = {"mean": jnp.array([0.1, jnp.nan])}
        >>> stats, guard_state = guard.update(new, guard.init(old), old)
        >>> stats["mean"].tolist()
        [0.0, 0.0]
    """
    # The changes are judged as gradients would be, by a guard around no optimizer.
    judge: Any = guard_anomalous_norms(
        optax.identity(),
        action="skip_step",
        min_norm=None,
        max_norm=max_norm,
        stacked=stacked,
        history=history,
        axis_name=axis_name,
    )

    def as_ours(state: Any, rows: Rows, previous: jax.Array | None) -> ModelGuardState:
        manifest = write_manifest(
            rows, previous=previous, kind="model_state", signal="model_state", conduct=_CONDUCT
        )
        return ModelGuardState(*state[:-1])._replace(manifest=manifest)

    def init(stats: Any) -> ModelGuardState:
        return as_ours(judge.init(stats), Rows(stats, stacked), None)

    def update(new_stats: Any, guard_state: Any, old_stats: Any) -> tuple[Any, ModelGuardState]:
        require_state(
            guard_state,
            ModelGuardState,
            "the `init` of `guard_model_state`",
            "The order is `update(new_stats, guard_state, old_stats)`.",
        )
        rows = Rows(new_stats, stacked)
        old = _old_values(rows, old_stats)
        changes = rows.map(lambda leaf: _change(leaf.value, old[leaf.keys]))
        # Keys and integers are left out, as a skip would zero them.
        changes = jax.tree.map(lambda x: x if has_norm(x) else None, changes)
        _, judged = judge.update(changes, GuardState._make((*guard_state, optax.EmptyState())))

        def choose(leaf: Leaf) -> jax.Array:
            new = jnp.asarray(leaf.value)
            return jnp.where(judged.step_skipped, jnp.asarray(old[leaf.keys], new.dtype), new)

        return rows.map(choose), as_ours(judged, rows, guard_state.manifest)

    return ModelGuard(init, update)


@jax.jit
def _change(new: jax.Array, old: jax.Array) -> jax.Array:
    # Where the old value is not finite, as when a running minimum starts, any new one will do.
    new, known = widen(new), jnp.isfinite(old)
    return jnp.where(known, new - jnp.where(known, old, 0).astype(new.dtype), 0)


def _old_values(new: Rows, old_stats: Any) -> dict[Any, Any]:
    """The leaves of `old_stats` by their keys, once they are known to match the new ones."""
    if _variables(new.tree) & _variables(old_stats):
        raise ValueError(
            "`new_stats` and `old_stats` hold the same nnx variables, so the old values are gone. "
            "Copy them before the model runs: `old = nnx.clone(nnx.state(model, nnx.BatchStat))`."
        )
    old = dict(flatten_with_keys(old_stats))
    if wrong := [
        x.path for x in new.leaves if x.keys not in old or np.shape(old[x.keys]) != x.shape
    ]:
        raise ValueError(
            f"`old_stats` has no leaf of the same shape as `new_stats` at {list_paths(wrong)}. "
            "Pass the same tree, from before and after the step."
        )
    return old


def _variables(tree: Any) -> set[int]:
    """The identities of the nnx variables in a tree, which a model changes in place."""
    return {id(node) for node in jax.tree.leaves(tree, is_leaf=is_variable) if is_variable(node)}
