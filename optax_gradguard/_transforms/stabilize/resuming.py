"""A rollback that the host makes, from a checkpoint."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from optax_gradguard._core.stabilize_state import StabilizeState
from optax_gradguard._core.upgrading import HOW_TO_UPGRADE, is_outdated, is_stabilize
from optax_gradguard._transforms.stabilize import loss_watch, rate


def resume_gently(restored_opt_state: Any, failed_opt_state: Any) -> Any:
    """The optimizer state with which to go on from a checkpoint, after a run has diverged.

    It has the checkpoint's moments and schedule, and a factor on the rate that is a fifth of the
    failed run's. Its record and its count of steps are the failed run's, with one more rollback.

    Args:
        restored_opt_state: The state of `stabilize` from the checkpoint, or a tree that holds it.
        failed_opt_state: The same tree, from the run that diverged.

    Returns:
        A tree like `restored_opt_state`. It shares arrays with both arguments.

    Examples:
        >>> tx, params = gg.stabilize(optax.adam(0.1)), jnp.ones(3)
        >>> saved = tx.init(params)
        >>> _, failed = tx.update(jnp.ones(3), saved, params)
        >>> updates, _ = tx.update(jnp.ones(3), gg.resume_gently(saved, failed), params)
        >>> print(f"{updates[0]:.3f}")
        -0.020
    """
    restored, structure = _flatten(restored_opt_state, "restored_opt_state")
    failed = [x for x in _flatten(failed_opt_state, "failed_opt_state")[0] if is_stabilize(x)]
    if _shapes([x for x in restored if is_stabilize(x)]) != _shapes(failed):
        raise ValueError(
            "`restored_opt_state` and `failed_opt_state` differ in their leaves or shapes. "
            "Both must come from the same optimizer and model."
        )
    rest = iter(failed)
    return structure.unflatten(_resume(x, next(rest)) if is_stabilize(x) else x for x in restored)


def _flatten(tree: Any, name: str) -> tuple[list[Any], Any]:
    nodes, structure = jax.tree.flatten(tree, is_leaf=is_stabilize)
    if not any(map(is_stabilize, nodes)):
        raise TypeError(
            f"`{name}` holds no state of `stabilize`; got a {type(tree).__name__}. Restore a "
            "checkpoint with `tx.init(params)` as its target, so that it keeps its types."
        )
    if any(is_stabilize(x) and is_outdated(x) for x in nodes):
        raise TypeError(f"`{name}`: {HOW_TO_UPGRADE}")
    return nodes, structure


def _shapes(states: list[StabilizeState]) -> list[tuple[int, ...]]:
    return [jnp.shape(x) for x in jax.tree.leaves(states)]


def _resume(restored: StabilizeState, failed: StabilizeState) -> StabilizeState:
    # A Flax optimizer keeps each array in a box, which the result must have too.
    structure = jax.tree.structure(restored)
    restored, failed = _unboxed(restored), _unboxed(failed)
    behind = restored.steps_seen > failed.steps_seen
    if not isinstance(behind, jax.core.Tracer) and jnp.any(behind):
        raise ValueError(
            f"`restored_opt_state` is at step {restored.steps_seen}, after `failed_opt_state` at "
            f"step {failed.steps_seen}. The checkpoint's state comes first."
        )
    rollbacks = failed.totals.rollbacks + 1
    guard, held = failed.guard_state, failed.memory.rate.held_load
    resumed = failed._replace(
        latest=failed.latest._replace(diverged=jnp.zeros_like(failed.latest.diverged)),
        totals=failed.totals._replace(
            rollbacks=rollbacks, diverged_since=jnp.zeros_like(failed.totals.diverged_since)
        ),
        guard_state=guard._replace(
            # The bounds that the failed run learned would let its own gradients through.
            ledger=guard.ledger._replace(baselines=restored.guard_state.ledger.baselines),
            inner_state=restored.guard_state.inner_state,
        ),
        memory=restored.memory._replace(
            rate=rate.after_rollback(restored.memory.rate._replace(held_load=held)),
            loss=loss_watch.after_rollback(restored.memory.loss),
            resumed_from=restored.steps_seen + 1,
        ),
    )
    return structure.unflatten(jax.tree.leaves(resumed))


def _unboxed(node: Any) -> Any:
    """The state with each box that holds one array replaced by that array."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return type(node)(*map(_unboxed, node))
    leaves = jax.tree.leaves(node)
    return leaves[0] if len(leaves) == 1 else node
