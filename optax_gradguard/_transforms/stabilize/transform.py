"""The transformation that saves a run from its own optimizer."""

import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_gradguard._core.checks import require_state
from optax_gradguard._core.manifest import write_manifest
from optax_gradguard._core.paths import flatten_with_keys
from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.stabilize_state import Memory, StabilizeState
from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import AxisName, Shards
from optax_gradguard._jax.recomputing import with_copier
from optax_gradguard._measure.movement import LeafStep, Movement, is_large, measure_movement
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._transforms import moments
from optax_gradguard._transforms.guard import Optimizer, guard_anomalous_norms
from optax_gradguard._transforms.stabilize import limit, loss_watch, record
from optax_gradguard._transforms.stabilize.applying import final_updates, replicated
from optax_gradguard._transforms.stabilize.limit import MaxRatio, RatioBound
from optax_gradguard._transforms.stabilize.rollback import (
    SKIPS_IN_A_ROW,
    Course,
    fresh_rollback,
    steer,
)

_ONLY_LOOK = {"action": "flag", "on_nonfinite": "flag", "max_global_norm": None}


def stabilize(
    inner: Optimizer,
    *,
    max_ratio: MaxRatio = 0.01,
    rollback: bool = False,
    dry_run: bool = False,
    history: int = 0,
    stacked: Pattern | None = None,
    axis_name: AxisName | None = None,
    **guard_options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Guards the gradients, limits each leaf's update, and watches the loss.

    `update` needs `params`, and takes the loss as `value=`. Put it outside everything else that
    changes the updates, apart from freezing. No NaN or Inf from `inner` reaches the params.

    Args:
        inner: The whole optimizer, with its learning rate.
        max_ratio: The most that a leaf moves in one step, as a share of its own norm. A larger
            update is scaled down. It is a number, a schedule, None for no limit, or a dict from
            pattern to one of those. Weights with a root mean square under 0.1 count as that
            large, and a small leaf that starts at zero as larger still. The limit rises for a
            leaf whose gradient keeps asking it to grow, or to shrink.
        rollback: Keep two snapshots of the params. When the loss diverges, or 8 steps in a row
            are skipped, go back to one if it does better, and tighten the limit. Without
            `value=`, only skipped steps can start this.
        dry_run: Record everything and change nothing: the updates are `inner`'s own.
        history: How many past steps to keep for `read_history`.
        stacked: A pattern for leaves whose first axis counts layers. Each layer is then
            measured and limited alone.
        axis_name: Inside `shard_map`, the mesh axis or axes along which leaves may be shards.
        **guard_options: The other arguments of `guard_anomalous_norms`.

    Returns:
        A transformation that forwards `params` and extra arguments to `inner`.

    Examples:
        >>> tx = gg.stabilize(optax.sgd(100.0))
        >>> params, grads = {"w": jnp.array([3.0, 4.0])}, {"w": jnp.array([0.0, 1.0])}
        >>> updates, opt_state = tx.update(grads, tx.init(params), params, value=2.5)
        >>> print(f"{optax.tree.norm(updates):.2f}")  # A hundredth of 5, and not 100.
        0.05
    """
    if inner is None:
        raise TypeError("`inner` must be the optimizer, as in stabilize(optax.adamw(1e-3)).")
    for name, flag in (("rollback", rollback), ("dry_run", dry_run)):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"`{name}` must be True or False; got {flag!r}. With optax.inject_hyperparams, "
                "pass static_args=('history', 'rollback', 'dry_run')."
            )
    # `optax.inject_hyperparams` passes them on as one dict, under this name.
    guard_options |= guard_options.pop("guard_options", {})
    if unknown := sorted(
        guard_options.keys() - inspect.signature(guard_anomalous_norms).parameters
    ):
        raise TypeError(f"Neither stabilize nor guard_anomalous_norms takes {unknown[0]!r}.")
    bound = RatioBound(max_ratio, is_upper=True)
    shared = {"history": history, "stacked": stacked, "axis_name": axis_name}
    # Built in a dry run too, so that its options are checked.
    guard: Any = guard_anomalous_norms(inner, **shared, **guard_options)
    if dry_run:
        guard = guard_anomalous_norms(inner, **shared, **guard_options | _ONLY_LOOK)
    keeps_snapshots = rollback and not dry_run
    axes = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    describe = functools.partial(
        write_manifest, kind="stabilize", signal="update", dry_run=bool(dry_run)
    )

    def init(params: optax.Params) -> Any:
        guard_state = guard.init(params)
        rows = Rows(params, stacked)
        bound.assign(rows)
        return StabilizeState(
            steps_seen=jnp.zeros((), jnp.int32),
            manifest=describe(rows),
            latest=record.fresh_record((), rows),
            ring=record.fresh_record((history,), rows) if history else None,
            totals=record.fresh_totals(rows),
            guard_state=guard_state,
            memory=Memory(
                limit=limit.fresh_limit(rows.width),
                loss=loss_watch.fresh_watch(),
                rollback=fresh_rollback(params) if keeps_snapshots else None,
                restart_moments=jnp.zeros((), bool),
                resumed_from=jnp.zeros((), jnp.int32),
            ),
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        _check_state(state, history, keeps_snapshots)
        value = extra_args.get("value")
        loss = None if value is None else loss_watch.check_loss(value)
        rows = Rows(updates, stacked)
        weights = _weights_of(rows, params)
        step = jnp.asarray(optax.safe_increment(state.steps_seen))
        memory, guard_state = state.memory, state.guard_state

        if not dry_run:
            mend = jnp.any(state.latest.nonfinite)
            restart = jnp.broadcast_to(memory.restart_moments, (rows.width,))
            renewed = moments.renew(
                guard_state.inner_state, inner.init(params), rows, restart, mend
            )
            guard_state = guard_state._replace(inner_state=renewed)
        run_guard = functools.partial(guard.update, updates, guard_state, params, **extra_args)
        if any(is_large(leaf.value, leaf.layers) for leaf in rows.leaves):
            asked, guard_state, copy = with_copier(run_guard)
        else:
            (asked, guard_state), copy = run_guard(), lambda leaf: leaf

        with jax.named_scope(scopes.MEASURE):
            asked_rows = Rows(asked, stacked)
            if asked_rows.paths != rows.paths:
                raise ValueError("`inner` must return updates with the leaves of the gradients.")
            kept = moments.moments_by_leaf(guard_state.inner_state, rows)
            steps = list(map(LeafStep, weights, rows.values, asked_rows.values, kept))
            dtype = state.latest.weight_norms.dtype
            moved = measure_movement(steps, copy, rows.layers, dtype, axes, state.steps_seen)
            moved = replicated(moved)

        with jax.named_scope(scopes.JUDGE):
            memory, course = _judge_run(memory, params, step, loss, guard_state)
            trains = ~guard_state.step_skipped & ~course.steers
            rollbacks = state.totals.rollbacks + (course.rolled_back_to > 0).astype(jnp.int32)
            elements = _elements(rows, weights, axes)
            max_ratios = bound.at(rows, state.steps_seen)
            memory, allowed = _judge_rows(memory, moved, elements, max_ratios, trains)
            least = memory.limit.least_sizes.astype(dtype)
            tightened = limit.tighten(memory.limit, rollbacks)
            memory = memory._replace(
                limit=_choose(course.rolled_back_to > 0, tightened, memory.limit),
                restart_moments=jnp.any(moved.bad_moments) | course.arrives,
                resumed_from=jnp.zeros_like(memory.resumed_from),
            )

        with jax.named_scope(scopes.RECORD):
            rolled_back_to = jnp.maximum(course.rolled_back_to, state.memory.resumed_from)
            latest = record.describe_step(
                step, loss, moved, least, allowed, trains, memory.loss.diverged, rolled_back_to
            )
            new_state = StabilizeState(
                steps_seen=step,
                manifest=describe(rows, previous=state.manifest),
                latest=latest,
                ring=record.add_to_ring(state.ring, latest),
                totals=record.add_to_totals(state.totals, latest, rollbacks),
                guard_state=guard_state,
                memory=memory,
            )
        if dry_run:
            return asked, new_state
        with jax.named_scope(scopes.ACT):
            over = moved.update_norms > allowed
            factors = jnp.where(over, allowed, 1) / jnp.where(over, moved.update_norms, 1)
            return final_updates(asked_rows, factors, weights, memory.rollback, course), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _judge_run(
    memory: Memory, params: Any, step: jax.Array, loss: jax.Array | None, guard_state: Any
) -> tuple[Memory, Course]:
    """Watches the loss, and lets the rollback act on what it shows."""
    no, zero = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    watched, reading = memory.loss, loss_watch.Reading(healthy=~no, doubtful=no)
    if loss is not None:
        watched, reading = loss_watch.watch(memory.loss, loss)
    if memory.rollback is None:
        return memory._replace(loss=watched), Course(no, zero, zero, no, no)

    # The losses of a probe are those of two different models, so the watch leaves them out.
    watched = _choose(memory.rollback.probe_step == 0, watched, memory.loss)
    skipped, streak = guard_state.step_skipped, guard_state.interventions.skip_streak
    score = jnp.zeros((), jnp.float32) if loss is None else loss_watch.comparable(loss)
    rollback, course = steer(
        memory.rollback,
        params,
        step,
        score=jnp.where(skipped, loss_watch.WORST, score),
        loss=watched,
        alarm=watched.diverged | reading.doubtful | (streak >= SKIPS_IN_A_ROW),
        healthy=reading.healthy & ~skipped,
    )
    watched = _choose(course.acquitted, loss_watch.after_new_data(watched), watched)
    watched = _choose(course.arrives, loss_watch.after_rollback(watched), watched)
    return memory._replace(loss=watched, rollback=rollback), course


def _judge_rows(
    memory: Memory, moved: Movement, elements: np.ndarray, max_ratios: jax.Array, trains: jax.Array
) -> tuple[Memory, jax.Array]:
    """Returns the largest norm that each row's update may have."""
    learned = limit.set_least_sizes(memory.limit, moved.weight_norms, elements)
    learned = limit.follow_pull(learned, moved.outward, trains)
    sizes = jnp.fmax(moved.weight_norms, learned.least_sizes.astype(moved.weight_norms.dtype))
    asked = (moved.update_norms / sizes).astype(jnp.float32)
    learned, allowed = limit.hold_back(learned, asked, limit.in_force(learned, max_ratios), trains)
    taken = jnp.where(trains, jnp.minimum(asked, allowed), 0)
    learned = limit.follow_steps(learned, taken, calm=trains & ~memory.loss.diverged)
    return memory._replace(limit=learned), allowed.astype(sizes.dtype) * sizes


def _choose(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _elements(rows: Rows, weights: list[jax.Array], axes: AxisName | None) -> np.ndarray:
    """How many elements each row has, on all devices."""
    counts = [1 if n is None else n for n in rows.layers]
    sizes = [math.prod(leaf.shape[leaf.layers is not None :]) for leaf in rows.leaves]
    elements = np.repeat(np.array(sizes, np.float32), counts)
    for axis, split in Shards(weights, counts, axes).split.items():
        elements = np.where(split, elements * jax.lax.axis_size(axis), elements)
    return elements if elements.size else np.zeros(1, np.float32)


def _weights_of(rows: Rows, params: Any) -> list[jax.Array]:
    """The params that go with each leaf of the gradients."""
    if params is None:
        raise ValueError(
            "`stabilize` measures each update against its weights, so it needs `params`: "
            "call `tx.update(grads, opt_state, params)`."
        )
    found = dict(flatten_with_keys(params))
    if wrong := [
        leaf.path
        for leaf in rows.leaves
        if leaf.keys not in found or np.shape(found[leaf.keys]) != leaf.shape
    ]:
        raise ValueError(
            f"`params` has no leaf of the gradient's shape at {list_paths(wrong)}. "
            "Pass the tree that you differentiate."
        )
    return [jnp.asarray(found[leaf.keys]) for leaf in rows.leaves]


def _check_state(state: Any, history: int, keeps_snapshots: bool) -> None:
    require_state(
        state,
        StabilizeState,
        "the `init` of `stabilize`",
        "To go on from a guard's state, use `tx.init(params)._replace(guard_state=state, "
        "steps_seen=state.steps_seen)`. That of `inner` belongs in `guard_state.inner_state`.",
    )
    length = 0 if state.ring is None else state.ring.step.shape[-1]
    if length != history:
        raise ValueError(
            f"The state was made with history={length}, but this transformation has "
            f"history={history}. Take `ring` and `guard_state.ring` from `tx.init(params)`."
        )
    if (state.memory.rollback is not None) != keeps_snapshots:
        raise ValueError(
            "The state was made with another `rollback` or `dry_run` than this transformation "
            "has. Use `state._replace(memory=tx.init(params).memory)`."
        )
