"""The transformation that saves a run from its own optimizer."""

import functools
import inspect
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_gradguard._core.checks import require_state
from optax_gradguard._core.manifest import rows_differ, write_manifest
from optax_gradguard._core.paths import contents, flatten_with_keys
from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.stabilize_state import SPARE_SCALARS, StabilizeMemory, StabilizeState
from optax_gradguard._core.upgrading import HOW_TO_UPGRADE, is_outdated
from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import AxisName, device_mean, replicated
from optax_gradguard._jax.recomputing import with_copier
from optax_gradguard._jax.reductions import is_foldable
from optax_gradguard._measure.movement import LeafStep, measure_movement
from optax_gradguard._measure.norms import check_ord, row_norms
from optax_gradguard._signals import StepInputs
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._transforms import moments
from optax_gradguard._transforms.guard import Optimizer, guard_anomalous_norms
from optax_gradguard._transforms.rings import fill_slots
from optax_gradguard._transforms.stabilize import judging, limit, loss_watch, rate, record
from optax_gradguard._transforms.stabilize.applying import final_updates
from optax_gradguard._transforms.stabilize.inner import injected_rate, remembers_params
from optax_gradguard._transforms.stabilize.limit import MaxRatio, RatioBound
from optax_gradguard._transforms.stabilize.rollback import fresh_rollback, with_slope

_ONLY_LOOK = {"action": "flag", "on_nonfinite": "flag", "max_global_norm": None}


def stabilize(
    inner: Optimizer,
    *,
    max_ratio: MaxRatio = "auto",
    rollback: bool = False,
    dry_run: bool = False,
    history: int = 0,
    stacked: Pattern | None = None,
    axis_name: AxisName | None = None,
    **guard_options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Guards the gradients, lowers a rate that is too high, and watches the loss.

    It learns one factor on the rate, which is 1 on a healthy run: see `Report.rate_factor`.
    `update` needs `params`, and takes the loss as `value=`. Put it outside everything else that
    changes the updates, apart from freezing. No NaN or Inf from `inner` reaches the params.

    An optimizer that remembers where it sent the params, such as a line search, schedule-free
    AdamW, SAM or Prodigy, would be wrong once scaled. The factor leaves its updates whole.

    Args:
        inner: The whole optimizer, with its learning rate.
        max_ratio: `"auto"` for the factor alone. A number adds a hard limit on each leaf's step,
            as a share of its own norm, and so does a schedule, or a dict from pattern to those.
            None turns the factor off too, until the first rollback.
        rollback: Keep two snapshots of the params. When the loss diverges, or 8 steps in a row
            are skipped, go back to one if it does better, and lower the factor. Without
            `value=`, only skipped steps can start this.
        dry_run: Record everything and change nothing: the updates are `inner`'s own.
        history: How many past steps to keep for `read_history`.
        stacked: A pattern for leaves whose first axis counts layers. Each layer is then
            measured and limited alone.
        axis_name: As for `guard_anomalous_norms`.
        **guard_options: The other arguments of `guard_anomalous_norms`.

    Returns:
        A transformation that forwards `params` and extra arguments to `inner`.

    Examples:
        >>> tx = gg.stabilize(optax.sgd(100.0))
        >>> params, grads = {"w": jnp.array([3.0, 4.0])}, {"w": jnp.array([0.0, 1.0])}
        >>> updates, opt_state = tx.update(grads, tx.init(params), params, value=2.5)
        >>> print(f"{gg.read_report(opt_state).rate_factor:.4f}")
        0.0015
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
    is_auto = isinstance(max_ratio, str) and max_ratio == "auto"
    bound = RatioBound(None if is_auto else cast(Any, max_ratio), True)
    shared = {"history": history, "stacked": stacked, "axis_name": axis_name}
    # Built in a dry run too, so that its options are checked.
    guard: Any = guard_anomalous_norms(inner, **shared, **guard_options)
    if dry_run:
        guard = guard_anomalous_norms(inner, **shared, **guard_options | _ONLY_LOOK)
    is_euclidean = check_ord(guard_options.get("ord", 2)) == 2
    keeps_snapshots = rollback and not dry_run
    axes = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    about: dict[str, Any] = {"kind": "stabilize", "signal": "update", "dry_run": bool(dry_run)}

    def init(params: optax.Params) -> Any:
        guard_state = guard.init(params)
        rows = Rows(params, stacked)
        bound.assign(rows)
        return StabilizeState(
            steps_seen=jnp.zeros((), jnp.int32),
            manifest=write_manifest(rows, **about),
            latest=record.fresh_record((), rows),
            ring=record.fresh_record((history,), rows) if history else None,
            totals=record.fresh_totals(rows),
            guard_state=guard_state,
            memory=StabilizeMemory(
                rate=rate.fresh_rate(),
                rows=limit.fresh_rows(rows),
                loss=loss_watch.fresh_watch(),
                rollback=fresh_rollback(params) if keeps_snapshots else None,
                resumed_from=jnp.zeros((), jnp.int32),
                spare_scalars=jnp.zeros(SPARE_SCALARS, jnp.float32),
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
        guard_state = state.guard_state
        if np.shape(state.latest.limited)[-1] == rows.width:  # If not, the guard says why.
            state = _for_rows(state, rows, rows_differ(state.manifest, rows, **about))
            if not dry_run:
                guard_state = _with_sound_moments(state, inner, rows, params)

        run_guard = functools.partial(guard.update, updates, guard_state, params, **extra_args)
        if any(is_foldable(leaf.value, leaf.layers) for leaf in rows.leaves):
            asked, guard_state, copy = with_copier(run_guard)
        else:
            (asked, guard_state), copy = run_guard(), lambda leaf: leaf

        with jax.named_scope(scopes.MEASURE):
            asked_rows = Rows(asked, stacked)
            if asked_rows.paths != rows.paths:
                raise ValueError("`inner` must return updates with the leaves of the gradients.")
            kept = moments.moments_by_leaf(guard_state.inner_state, rows)
            steps = list(map(LeafStep, weights, rows.values, asked_rows.values, kept))
            norms = guard_state.leaf_norms if is_euclidean else row_norms(rows, 2, axes, step)
            norms = norms.astype(state.latest.weight_norms.dtype)
            moved = replicated(measure_movement(steps, norms, copy, rows.layers, axes, step))
            loss = None if loss is None else device_mean(loss, norms, axes)

        with jax.named_scope(scopes.JUDGE):
            memory = state.memory
            if memory.rollback is not None:
                memory = memory._replace(rollback=with_slope(memory.rollback, rows, weights, axes))
            memory, course, level = judging.judge_run(memory, params, step, loss, guard_state)
            trains = ~guard_state.step_skipped & ~course.steers
            rollbacks = state.totals.rollbacks + (course.rolled_back_to > 0).astype(jnp.int32)
            left_whole = remembers_params(inner, guard_state.inner_state, rows)
            situation = judging.Situation(
                step=step,
                loss=loss,
                trust=judging.trust_in(guard_state),
                roundings=judging.roundings_of(rows, weights),
                max_ratios=bound.at(rows, state.steps_seen),
                trains=trains,
                has_factor=((rollbacks > 0) | (max_ratio is not None)) & (not left_whole),
                factor=state.latest.rate_factor,
            )
            memory, decision = judging.judge_step(memory, moved, situation, course, bool(dry_run))

        with jax.named_scope(scopes.RECORD):
            latest = state.latest._replace(
                step=step,
                has_loss=jnp.asarray(loss is not None),
                loss=jnp.zeros((), jnp.float32) if loss is None else loss,
                diverged=memory.loss.diverged,
                rolled_back_to=jnp.maximum(course.rolled_back_to, state.memory.resumed_from),
                rate_factor=decision.factor,
                peak_rate=jnp.fmax(state.latest.peak_rate, injected_rate(guard_state.inner_state)),
                left_whole=jnp.asarray(left_whole),
            )
            latest = record.describe_rows(
                latest, moved, memory.rows.least_sizes, decision.shares, decision.limits, trains
            )
            inputs = StepInputs(rows, asked_rows, params, extra_args, latest)
            latest, totals = fill_slots("stabilize", latest, state.totals, inputs)
            new_state = StabilizeState(
                steps_seen=step,
                manifest=write_manifest(rows, previous=state.manifest, **about),
                latest=latest,
                ring=record.add_to_ring(state.ring, latest),
                totals=record.add_to_totals(totals, latest, rollbacks, level),
                guard_state=guard_state,
                memory=memory._replace(resumed_from=jnp.zeros_like(memory.resumed_from)),
            )
        if dry_run:
            return asked, new_state
        with jax.named_scope(scopes.ACT):
            taken = final_updates(asked_rows, decision.shares, weights, memory.rollback, course)
            return taken, new_state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.named_scope(scopes.JUDGE)
def _for_rows(state: StabilizeState, rows: Rows, renamed: jax.Array) -> StabilizeState:
    """Forgets what is kept by position if that is of other rows, as after a rename."""
    kept = state.memory.rows
    is_unknown = renamed | (kept.sides[0, 0] == 0)
    kept = judging.choose(is_unknown, limit.fresh_rows(rows), kept)
    counts = {name: getattr(state.totals, name) for name in state.totals._fields[:3]}
    counts = {name: jnp.where(renamed, 0, x) for name, x in counts.items()}
    return state._replace(
        totals=state.totals._replace(**counts), memory=state.memory._replace(rows=kept)
    )


@jax.named_scope(scopes.ACT)
def _with_sound_moments(state: StabilizeState, inner: Any, rows: Rows, params: Any) -> Any:
    """The guard's state, with fresh values where `inner` made a NaN or a rollback has ended."""
    guard_state, fresh = state.guard_state, moments.fresh_state(inner, rows, params)
    restart, mend = state.memory.rows.restart, jnp.any(state.latest.nonfinite)
    renewed = moments.renew(guard_state.inner_state, fresh, rows, restart, mend)
    return guard_state._replace(inner_state=renewed)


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
        if leaf.keys not in found or np.shape(contents(found[leaf.keys])) != leaf.shape
    ]:
        raise ValueError(
            f"`params` has no leaf of the gradient's shape at {list_paths(wrong)}. "
            "Pass the tree that you differentiate."
        )
    return [jnp.asarray(contents(found[leaf.keys])) for leaf in rows.leaves]


def _check_state(state: Any, history: int, keeps_snapshots: bool) -> None:
    require_state(
        state,
        StabilizeState,
        "the `init` of `stabilize`",
        "To go on from a guard's state, use `tx.init(params)._replace(guard_state=state, "
        "steps_seen=state.steps_seen)`. That of `inner` belongs in `guard_state.inner_state`.",
    )
    if is_outdated(state):
        raise TypeError(HOW_TO_UPGRADE)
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
