"""The transformation that looks and acts."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from optax_gradguard._core.checks import require_state
from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.state import Action, GuardState, Interventions
from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import AxisName, on_any_device
from optax_gradguard._measure.adaptive import adaptive
from optax_gradguard._measure.bounds import Bound, Limit
from optax_gradguard._transforms import moments
from optax_gradguard._transforms.extra_args import check_loss, made_safe, unchecked
from optax_gradguard._transforms.monitor import Describe, Inspection, Monitor
from optax_gradguard._transforms.policy import GuardDecision, Policy
from optax_gradguard._transforms.skipping import Skips, update_with_skips
from optax_gradguard._transforms.wrapping import Optimizer, as_transformation

ActionName = Literal["flag", "clip", "zero", "skip_leaf", "skip_step"]


def guard_anomalous_norms(
    inner: Optimizer | None = None,
    *,
    action: ActionName = "clip",
    on_nonfinite: ActionName | None = None,
    min_norm: Bound = 1e-8,
    max_norm: Bound = adaptive(),  # noqa: B008 (frozen)
    max_global_norm: Limit = None,
    mask: Any = None,
    ord: float | str = 2,
    stacked: Pattern | None = None,
    history: int = 0,
    axis_name: AxisName | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Tracks every leaf's norm, and protects `inner` from exploding and non-finite gradients.

    By default a leaf far above its own usual norm is clipped, and a step that holds a NaN or Inf
    is skipped: in its gradient, in a loss passed as `value`, or in what `inner` makes of another
    extra argument. Other steps reach `inner` unchanged. Vanishing leaves are only ever flagged.

    Args:
        inner: The optimizer to protect. A skip needs it, and protects nothing outside it.
        action: What happens to an exploding leaf. `"flag"` only records it, `"clip"` scales it
            down to its bound, and `"zero"` makes it zeros. `"skip_leaf"` gives it a zero update
            and keeps its moments. `"skip_step"` makes every update zero and keeps all of
            `inner`'s state.
        on_nonfinite: The action for a leaf that holds a NaN or Inf; None follows `action`. Here
            `"clip"` means `"skip_step"` with an `inner`, and `"zero"` without one. A loss
            that is not finite costs the whole step, unless this is `"flag"`.
        min_norm: A leaf strictly below this bound is flagged as vanishing. A bound is None, a
            number, a schedule, `adaptive(...)`, or a dict from pattern to one of those.
        max_norm: A leaf strictly above this bound is exploding. So is one whose square overflows
            its dtype, with any bound or none.
        max_global_norm: A number or schedule to which the L2 norm of all finite leaves is
            clipped, after the per-leaf action. For that alone, also pass `max_norm=None`.
        mask: A pattern or an optax mask, naming the leaves whose explosion is acted on. All
            leaves are still flagged, and `on_nonfinite` holds for all.
        ord: The order of the vector norm: a real number of at least 1, `inf`, or `"fro"` for 2.
        stacked: A pattern for leaves whose first axis counts layers. Each layer is then
            measured, judged and acted on alone.
        history: How many past steps to keep for `read_history`.
        axis_name: Inside `shard_map` or `pmap`, the axes whose devices work on one model. None
            means all of them, and `()` that each device has a model of its own.

    Returns:
        A transformation that forwards `params` and extra arguments to `inner`.

    Examples:
        >>> tx = gg.guard_anomalous_norms(optax.adam(1e-3))
        >>> params = {"w": jnp.ones(2)}
        >>> updates, opt_state = tx.update({"w": jnp.array([1.0, jnp.nan])}, tx.init(params))
        >>> updates["w"].tolist(), gg.read_report(opt_state).skipped
        ([0.0, 0.0], True)
    """
    optimizer = as_transformation(inner)
    monitor = Monitor(ord, min_norm, max_norm, stacked, history, axis_name)
    policy = Policy(monitor, action, on_nonfinite, max_global_norm, mask, inner is not None)

    def describe(rows: Rows) -> dict[str, Any]:
        return {"kind": "guard", "signal": "gradient", "conduct": policy.conduct(rows)}

    return assemble_guard(optimizer, monitor, policy, describe)


def assemble_guard(
    optimizer: optax.GradientTransformationExtraArgs,
    monitor: Monitor,
    policy: Policy,
    describe: Describe,
) -> optax.GradientTransformationExtraArgs:
    """Makes a guard of its checked parts."""

    def init(params: optax.Params) -> Any:
        rows, tracked = monitor.init(params, describe)
        return GuardState(
            *tracked,
            step_skipped=jnp.zeros((), bool),
            interventions=_no_interventions(rows.width),
            inner_state=optimizer.init(params),
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        require_state(
            state,
            GuardState,
            "the guard's `init`",
            "To guard a run that was saved without it, use "
            "`tx.init(params)._replace(inner_state=state)`.",
        )
        rows, state = monitor.match(updates, state, params, describe)
        found = monitor.inspect(rows, state, params)
        bad_loss = check_loss(extra_args, found.norms, monitor.axis_name)

        with jax.named_scope(scopes.ACT):
            decision = policy.decide(found, state, bad_loss)
            updates = policy.scale(rows, decision)
            extra_args, skips = prepare(extra_args, found, decision, bad_loss)
            before = state.inner_state
            restart = decision.restart if moments.can_restart(before, rows) else None
            if restart is not None:
                fresh = moments.fresh_state(optimizer, rows, params)
                before = moments.renew(before, fresh, rows, restart, None, decision.starts)

        def run_inner(gradients: optax.Updates) -> tuple[optax.Updates, optax.OptState]:
            return optimizer.update(gradients, before, params, **extra_args)

        if skips.step is None and skips.leaf is None:
            updates, inner_state = run_inner(updates)
        else:
            updates, inner_state, failed = update_with_skips(
                run_inner, updates, before, rows, skips
            )
            decision = decision if failed is None else decision.overruled(failed)

        if restart is not None and found.hindsight is not None:
            with jax.named_scope(scopes.ACT):
                updates = moments.hold_back(updates, rows, restart, decision.starts)
                # A restart waits for a step that is not skipped, and so must its row's new level.
                waits = (found.hindsight.began_with_spike & decision.skip_step)[None, None]
                found = found._replace(
                    baselines=jnp.where(waits, state.ledger.baselines, found.baselines)
                )

        tracked = monitor.record(
            state, found, describe, decision.skip_step, decision.dropped, bad_loss
        )
        interventions = _note(state.interventions, decision, tracked.steps_seen)
        return updates, GuardState(*tracked, decision.skip_step, interventions, inner_state)

    def prepare(
        extra_args: dict[str, Any],
        found: Inspection,
        decision: GuardDecision,
        bad_loss: jax.Array | None,
    ) -> tuple[dict[str, Any], Skips]:
        """Gives the extra arguments as `inner` gets them, and what may have to be skipped."""
        # A line search takes the gradient a second time, as `grad`, so that is treated alike.
        if "grad" in extra_args:
            twin = Rows(extra_args["grad"], monitor.stacked)
            if twin.paths == found.rows.paths:
                extra_args = extra_args | {"grad": policy.scale(twin, decision)}
        suspects, skips_steps = [], policy.may_skip_step
        if policy.has_inner and policy.stops_nonfinite:
            suspects = unchecked(extra_args)
            skips_steps |= bad_loss is not None or bool(suspects)
        skips = Skips(
            step=decision.skip_step if skips_steps else None,
            leaf=decision.skips if Action.SKIP_LEAF in policy.possible else None,
            anywhere=functools.partial(
                on_any_device, like=found.norms, axis_name=monitor.axis_name
            ),
            unchecked=suspects,
        )
        return made_safe(extra_args, decision.skip_step) if skips_steps else extra_args, skips

    return optax.GradientTransformationExtraArgs(init, update)


def _no_interventions(width: int) -> Interventions:
    return Interventions(
        actions=jnp.zeros(width, jnp.uint8),
        globally_clipped=jnp.zeros((), bool),
        total_skips=jnp.zeros((), jnp.int32),
        skip_streak=jnp.zeros((), jnp.int32),
        idle_streaks=jnp.zeros(width, jnp.int32),
        last_blamed=jnp.zeros(width, jnp.int32),
    )


@jax.named_scope(scopes.RECORD)
def _note(old: Interventions, decision: GuardDecision, step: jax.Array) -> Interventions:
    skipped = decision.skip_step
    blamed = decision.actions > int(Action.CLIP)
    return Interventions(
        actions=decision.actions,
        globally_clipped=decision.globally_clipped,
        total_skips=old.total_skips + skipped.astype(jnp.int32),
        skip_streak=jnp.where(skipped, old.skip_streak + 1, 0),
        idle_streaks=jnp.where(skipped | decision.dropped | blamed, old.idle_streaks + 1, 0),
        last_blamed=jnp.where(blamed, step, old.last_blamed),
    )
