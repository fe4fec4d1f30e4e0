"""From version 1 of the state of `stabilize`, which 0.2.0 stored, to today's.

Nothing else knows the fields of version 1. Its record and totals are the start of today's.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_gradguard._core.stabilize_state import RunTotals, StabilizeState, StepRecord

_OLD_FIELDS = {
    "UpdateRecord": "step has_loss loss weight_norms update_ratios asked_ratios limits uphill "
    "unmoved limited nonfinite diverged rolled_back_to",
    "UpdateTotals": "limited nonfinite first_nonfinite rollbacks last_rollback diverged_since",
    "LimitMemory": "least_sizes pull strain recent tightened calm_needed",
    "RollbackMemory": "snapshots taken_at trusted probe_step scores evidence",
    "Memory": "limit loss rollback restart_moments resumed_from",
}
OLD_PARTS: dict[str, Any] = {
    name: collections.namedtuple(name, fields) for name, fields in _OLD_FIELDS.items()
}
ADDED_FIELDS = frozenset(StepRecord._fields + RunTotals._fields) - {
    field for name in ("UpdateRecord", "UpdateTotals") for field in OLD_PARTS[name]._fields
}
"""The fields of a record or of the totals that a reader does not find in version 1."""

HOW_TO_UPGRADE = (
    "This state of `stabilize` is from optax_gradguard 0.2.0. With `fresh = tx.init(params)`, "
    "upgrade it in two lines:\n"
    '    stored = restore(gg.state_as_of(fresh, "0.2.0"))  # With your own way to restore.\n'
    "    opt_state = gg.upgrade_state(stored, fresh)"
)
_RELEASES = ("0.1.0", "0.2.0")


def is_stabilize(node: Any) -> bool:
    """Whether a node of a tree is a state of `stabilize`, of any version."""
    return isinstance(node, StabilizeState)


def is_outdated(state: StabilizeState) -> bool:
    """Whether a state is of version 1."""
    return not isinstance(state.latest, StepRecord)


def state_as_of(fresh: Any, release: str) -> Any:
    """The tree that an earlier release had, as a target to restore its checkpoint into.

    Args:
        fresh: Any tree that holds what `tx.init(params)` gives, or its shapes.
        release: The release that saved the checkpoint, such as `"0.2.0"`.

    Returns:
        The same tree, with each state whose format has changed in its old layout.

    Examples:
        >>> tx, params = gg.stabilize(optax.adam(0.1)), jnp.ones(3)
        >>> fresh = tx.init(params)
        >>> stored = gg.state_as_of(fresh, "0.2.0")  # Restore the checkpoint into this.
        >>> updates, opt_state = tx.update(params, gg.upgrade_state(stored, fresh), params)
    """
    if release not in _RELEASES:
        raise ValueError(f"`release` must be one of {list(_RELEASES)}; got {release!r}.")
    return jax.tree.map(lambda x: _as_old(x) if is_stabilize(x) else x, fresh, is_leaf=is_stabilize)


def upgrade_state(stored: Any, fresh: Any) -> Any:
    """Turns what an earlier release stored into a state that trains on.

    It keeps the inner state, the bounds, the totals, the ring and the snapshots. The factor on the
    rate is learned anew. A tree with nothing outdated comes back as it is.

    Args:
        stored: A tree that was restored into `state_as_of(fresh, release)`, or unpickled.
        fresh: The same tree, with what `tx.init(params)` gives.

    Examples:
        >>> fresh = gg.stabilize(optax.adam(0.1)).init(jnp.ones(3))
        >>> gg.read_report(gg.upgrade_state(gg.state_as_of(fresh, "0.2.0"), fresh)).rate_factor
        1.0
    """
    nodes, structure = jax.tree.flatten(stored, is_leaf=is_stabilize)
    news = [x for x in jax.tree.leaves(fresh, is_leaf=is_stabilize) if is_stabilize(x)]
    if len(news) != (count := sum(map(is_stabilize, nodes))):
        raise ValueError(
            f"`stored` holds {count} state(s) of `stabilize`, and `fresh` {len(news)}. Restore "
            'into `gg.state_as_of(fresh, "0.2.0")`, so that the stored tree keeps its types.'
        )
    rest = iter(news)
    return structure.unflatten(_as_new(x, next(rest)) if is_stabilize(x) else x for x in nodes)


def _in_box(function: Callable[..., Any], box: Any, *others: Any) -> Any:
    """Applies a function to arrays that may each be in a box, as in a Flax optimizer."""
    rest = [jax.tree.leaves(x)[0] for x in others]
    return jax.tree.map(lambda x: function(x, *rest), box)


def _another(box: Any) -> Any:
    """An array or a shape that is like this one, and shares no buffer or box with it."""
    return _in_box(lambda x: x.copy() if hasattr(x, "copy") else x, box)


def _narrowed(name: str, part: Any) -> Any:
    kind = OLD_PARTS[name]
    return part and kind._make(getattr(part, field) for field in kind._fields)


def _as_old(state: Any) -> Any:
    if is_outdated(state):
        return state
    memory, guard = state.memory, state.guard_state
    vectors = [_another(memory.rows.least_sizes) for _ in range(5)]
    return state._replace(
        latest=_narrowed("UpdateRecord", state.latest),
        ring=_narrowed("UpdateRecord", state.ring),
        totals=_narrowed("UpdateTotals", state.totals),
        guard_state=guard._replace(inner_state=state_as_of(guard.inner_state, "0.2.0")),
        memory=OLD_PARTS["Memory"](
            limit=OLD_PARTS["LimitMemory"](*vectors, memory.rate.steps),
            loss=memory.loss,
            rollback=_narrowed("RollbackMemory", memory.rollback),
            restart_moments=memory.rate.is_lowered,
            resumed_from=memory.resumed_from,
        ),
    )


def _as_new(old: Any, new: Any) -> Any:
    if not is_outdated(old):
        return old
    _require_alike(old, new)
    limit, watch, memory = old.memory.limit, old.memory.loss, new.memory

    def filled(box: Any, value: Any, function: Callable[[Any], Any] = lambda x: x) -> Any:
        return _in_box(lambda x, y: jnp.array(function(y), x.dtype), box, value)

    def widened(part: Any, like: Any) -> Any:
        return part and _another(like)._replace(**part._asdict())

    # Once a rollback had tightened the limit, the run was known to need smaller steps.
    held = filled(memory.rate.held_load, limit.tightened, lambda x: 5 * (x > 0).any(-1))
    totals = widened(old.totals, new.totals)._replace(
        first_loss=filled(new.totals.first_loss, watch.start),
        best_loss=filled(new.totals.best_loss, watch.best),
        first_loss_step=filled(new.totals.first_loss_step, watch.seen, lambda x: x > 0),
        # Only a full window gave a best. Its step was not kept, so the latest stands for it.
        best_loss_step=_in_box(
            lambda _, seen, step: jnp.where(seen == 16, step, 0),
            new.totals.best_loss_step,
            watch.seen,
            old.steps_seen,
        ),
    )
    scale = memory.rate.scale
    scale = _another(scale)._replace(
        seen=filled(scale.seen, watch.seen),
        start=filled(scale.start, watch.start),
        noise=filled(scale.noise, watch.noise),
        **{
            name: filled(getattr(scale, name), watch.window, lambda x: x[..., -1])
            for name in ("latest", "level", "best")
        },
    )
    restart = _in_box(
        lambda x, flag: jnp.broadcast_to(jnp.asarray(flag)[..., None], x.shape),
        memory.rows.restart,
        old.memory.restart_moments,
    )
    steps = filled(memory.rate.steps, old.steps_seen)
    inner = upgrade_state(old.guard_state.inner_state, new.guard_state.inner_state)
    return old._replace(
        latest=widened(old.latest, new.latest),
        ring=widened(old.ring, new.ring),
        totals=totals,
        guard_state=old.guard_state._replace(inner_state=inner),
        memory=memory._replace(
            rate=_another(memory.rate)._replace(steps=steps, scale=scale, held_load=held),
            rows=_another(memory.rows)._replace(least_sizes=limit.least_sizes, restart=restart),
            loss=watch,
            rollback=old.memory.rollback
            and type(memory.rollback)(*old.memory.rollback, _another(memory.rollback.slope)),
            resumed_from=old.memory.resumed_from,
            spare_scalars=_another(memory.spare_scalars),
        ),
    )


def _require_alike(old: Any, new: Any) -> None:
    def layout(state: Any) -> list[Any]:
        own = state.latest.limited, state.ring and state.ring.step
        return [state.memory.rollback is None, *map(jnp.shape, jax.tree.leaves(own))]

    if is_outdated(new) or layout(old) != layout(new):
        raise ValueError(
            "`fresh` must be today's `tx.init(params)`, with the leaves, `stacked`, `history` and "
            "`rollback` that `stored` was saved with. Upgrade first, and change those afterwards."
        )
