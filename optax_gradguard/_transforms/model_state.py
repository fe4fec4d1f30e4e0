"""The guard for what a model keeps besides its params, which no optimizer sees."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_gradguard._core.checks import require_state
from optax_gradguard._core.leaves import is_variable
from optax_gradguard._core.manifest import Conduct
from optax_gradguard._core.model_guard_state import ModelGuardState
from optax_gradguard._core.paths import flatten_with_keys, has_norm
from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Leaf, Rows, row_counts
from optax_gradguard._core.state import GuardState, TrackState
from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import AxisName
from optax_gradguard._measure.adaptive import Baseline, adaptive
from optax_gradguard._measure.bounds import Bound
from optax_gradguard._measure.norms import row_norms, widen
from optax_gradguard._measure.verdicts import judge
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._transforms.guard import assemble_guard
from optax_gradguard._transforms.monitor import Inspection, Monitor
from optax_gradguard._transforms.policy import Policy
from optax_gradguard._transforms.wrapping import as_transformation

_CONDUCT = Conduct(on_exploding="skip_step", on_nonfinite="skip_step")
# The old values are not stored, so a first change that is let in cannot be taken back. One of this
# many times a leaf's size must be confirmed. A smaller one fades nearly as soon as the start does.
_LARGEST_FIRST_CHANGE = 100
# So many batches must agree on such a change. Each more is one that a healthy run loses.
_CONFIRMING_BATCHES = 2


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
    25 steps is taken as the new normal. A first change of over 100 times a leaf's size is let in
    once two batches have asked for it. Keys and integers always take their new values.

    Args:
        max_norm: The bound on the norm of each leaf's change, as for `guard_anomalous_norms`.
            With None, only what is not finite is kept out.
        stacked: A pattern for leaves whose first axis counts layers, each to be judged alone.
        history: How many past steps to keep for `read_history`.
        axis_name: Inside `shard_map` or `pmap`, the axes whose devices work on one model. None
            means all of them, and `()` that each device has a model of its own.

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
    monitor = _ChangeMonitor(2, None, max_norm, stacked, history, axis_name)
    guard: Any = assemble_guard(
        as_transformation(None),
        monitor,
        Policy(monitor, "skip_step", None, None, None, has_inner=True),
        lambda _: {"kind": "model_state", "signal": "model_state", "conduct": _CONDUCT},
    )

    def init(stats: Any) -> ModelGuardState:
        return ModelGuardState(*guard.init(stats)[:-1])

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
        state = GuardState._make((*guard_state, optax.EmptyState()))
        _, judged = guard.update(changes, state, rows.map(lambda leaf: old[leaf.keys]))

        def choose(leaf: Leaf) -> jax.Array:
            new = jnp.asarray(leaf.value)
            return jnp.where(judged.step_skipped, jnp.asarray(old[leaf.keys], new.dtype), new)

        return rows.map(choose), ModelGuardState(*judged[:-1])

    return ModelGuard(init, update)


class _ChangeMonitor(Monitor):
    """Judges changes, given the old values as `params`. Their size stands in for a first bound."""

    def inspect(self, rows: Rows, state: TrackState | GuardState, params: Any) -> Inspection:
        found = super().inspect(rows, state, params)
        if found.hindsight is None or not rows.paths:
            return found
        with jax.named_scope(scopes.JUDGE):
            old = dict(flatten_with_keys(params))
            # An old Inf is no fault, so it must not reach the norm.
            finite = Rows(rows.map(lambda x: _finite(old[x.keys], x.value)), self.stacked)
            sizes = row_norms(finite, self.ord, self.axis_name, state.steps_seen)
            # A leaf that starts at zero counts as if it held ones.
            elements = [math.prod(x.shape[x.layers is not None :]) for x in rows.leaves]
            least = np.repeat(np.sqrt(elements), row_counts(rows.layers))
            bound = _LARGEST_FIRST_CHANGE * jnp.maximum(sizes, least.astype(sizes.dtype))
            adapts = Baseline(*found.baselines[1]).seen > 0
            unsure = adapts & (
                (found.baseline.seen < _CONFIRMING_BATCHES) | found.baseline.is_in_doubt
            )
            bound = jnp.minimum(found.upper, bound.astype(found.upper.dtype))
            upper = jnp.where(unsure, bound, found.upper)
            verdicts = judge(rows, found.norms, found.lower, upper)
        # A change is kept or not, so there is nothing to scale, and there are no moments.
        return found._replace(upper=upper, verdicts=verdicts, hindsight=None)


@jax.jit
def _finite(old: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(old), old, 0).astype(like.dtype)


@jax.jit
def _change(new: jax.Array, old: jax.Array) -> jax.Array:
    new = widen(new)
    # After an Inf, as when a running minimum starts, any finite value will do, and so will that
    # Inf. After a NaN there is nothing to protect.
    is_harmless = jnp.isnan(old) | (jnp.isinf(old) & jnp.isfinite(new))
    is_harmless |= new == old.astype(new.dtype)
    return jnp.where(is_harmless, 0, new - _finite(old, new))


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
