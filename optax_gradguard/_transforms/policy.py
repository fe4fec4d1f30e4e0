"""From verdicts to actions, and from actions to scaled gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_gradguard._core.manifest import Conduct
from optax_gradguard._core.rows import Leaf, Rows
from optax_gradguard._core.state import Action, GuardState
from optax_gradguard._jax.devices import has_reduction_mark
from optax_gradguard._jax.fences import fence_factors
from optax_gradguard._measure.bounds import Limit, check_limit, limit_at
from optax_gradguard._measure.norms import combine_norms
from optax_gradguard._text.escaping import list_paths
from optax_gradguard._transforms.masks import masked_rows
from optax_gradguard._transforms.moments import holds
from optax_gradguard._transforms.monitor import Inspection, Monitor

_ACTIONS = {action.name.lower(): action for action in Action}
# The factor of a row whose state is held too. It rides with the others, as none is negative.
_SKIPPED = -1.0
# A level that keeps coming back may be all that a model has left to learn from, while its other
# steps are near zero. So it is never scaled below this norm, half of what most recipes clip to.
_LEAST_RECURRING = 0.5
# A problem that is solved in one step shows the same fall as a first spike, and fresh moments would
# undo the solution. Only the scale tells them apart: a spike falls to an ordinary norm, and a
# solution from one. So a fall of the whole gradient, by this factor, is taken for real if the
# geometric mean of its two ends is below this norm. A spike of 1,000 times a norm of 0.01 is above.
_WHOLE_FALL = 20
_SOLVED = 0.2


class GuardDecision(NamedTuple):
    """What to do at one step."""

    actions: jax.Array
    """The `Action` that each row calls for."""
    factors: jax.Array
    """Each row's scale: 1 leaves it alone, 0 zeroes it, and -1 also holds its state."""
    starts: dict[int, jax.Array]
    """Each leaf's first row as a traced value, where that helps the compiler."""
    skip_step: jax.Array
    dropped: jax.Array
    """Whether a NaN or Inf cost the whole step: it is skipped, or with no `inner`, all zeros."""
    globally_clipped: jax.Array
    restart: jax.Array | None
    """The rows whose moments hold a spike from before they had a bound; None if none can."""

    def factor(self, leaf: Leaf) -> jax.Array:
        """The scale of this leaf's rows."""
        return leaf.take(self.factors, self.starts.get(leaf.first_row))

    def skips(self, leaf: Leaf) -> jax.Array:
        """Whether this leaf's rows are skipped on their own."""
        return self.factor(leaf) < 0

    def overruled(self, failed: jax.Array) -> "GuardDecision":
        """The decision as it stands if the step is skipped after all, for a NaN from `inner`."""
        return self._replace(
            skip_step=self.skip_step | failed,
            dropped=self.dropped | failed,
            globally_clipped=self.globally_clipped & ~failed,
        )


class Policy:
    """The checked arguments that say what a guard does."""

    def __init__(
        self,
        monitor: Monitor,
        action: str,
        on_nonfinite: str | None,
        max_global_norm: Limit,
        mask: Any,
        has_inner: bool,
    ) -> None:
        self.on_exploding = _parse(action, "action", has_inner)
        self.on_nonfinite = self.on_exploding
        if on_nonfinite is not None:
            self.on_nonfinite = _parse(on_nonfinite, "on_nonfinite", has_inner)
        if self.on_nonfinite == Action.CLIP:
            self.on_nonfinite = Action.SKIP_STEP if has_inner else Action.ZERO
        check_limit(max_global_norm, "max_global_norm")
        if max_global_norm is not None and monitor.ord != 2:
            raise ValueError(
                f"`max_global_norm` clips the L2 norm, so it needs ord=2; got ord={monitor.ord:g}."
            )
        self.max_global_norm = max_global_norm
        self.mask = mask
        self.has_inner = has_inner
        # Only what can happen is compiled. With no bound too, a square that overflows is exploding.
        self.possible = {self.on_nonfinite, self.on_exploding}
        self.ord = monitor.ord
        self.uses_hindsight = monitor.upper.adapts and self.on_exploding != Action.FLAG
        if max_global_norm is not None or self.uses_hindsight:
            self.possible.add(Action.CLIP)
        self.acts = self.possible != {Action.FLAG}
        self.stops_nonfinite = self.on_nonfinite != Action.FLAG
        self.may_skip_step = has_inner and bool(self.possible - {Action.FLAG, Action.CLIP})

    def conduct(self, rows: Rows) -> Conduct:
        """What the manifest says of this policy. It also checks `mask` against the rows."""
        # An array may be traced at one call and not at the next, as under `inject_hyperparams`.
        bound = self.max_global_norm
        return Conduct(
            on_exploding=self.on_exploding.name.lower(),
            on_nonfinite=self.on_nonfinite.name.lower(),
            exempt=tuple(np.flatnonzero(~masked_rows(self.mask, rows)).tolist()),
            max_global_norm=float(bound) if isinstance(bound, int | float) else None,
        )

    def decide(
        self, found: Inspection, state: GuardState, bad_loss: jax.Array | None
    ) -> GuardDecision:
        """Chooses each row's action and factor, given the state before the step."""
        norms, nonfinite, count = found.norms, found.verdicts.nonfinite, state.steps_seen
        masked = masked_rows(self.mask, found.rows)
        exploding = found.verdicts.exploding & masked
        actions = jnp.where(exploding, np.uint8(self.on_exploding), np.uint8(Action.FLAG))
        actions = jnp.where(nonfinite, np.uint8(self.on_nonfinite), actions)
        dropped = jnp.any(nonfinite) & (self.on_nonfinite == Action.SKIP_STEP)
        if bad_loss is not None and self.stops_nonfinite:
            # No one leaf is at fault, and no other number can stand in for the loss.
            dropped |= bad_loss
        stopped = dropped | jnp.any(actions == int(Action.SKIP_STEP))
        zeroed, was_idle = actions > int(Action.CLIP), np.False_
        if self.has_inner and self.possible & {Action.ZERO, Action.SKIP_LEAF}:
            # Prodigy and its like divide by their first gradient, which must not be made all zeros.
            is_first = state.interventions.total_skips == count
            stopped |= is_first & zeroed.any() & (zeroed | (norms == 0)).all()
            if holds(state.inner_state, optax.ScaleByBeliefState):
                # ACProp divides by each leaf's own, so such a leaf starts again at its first.
                was_idle = (state.interventions.idle_streaks == count) & ~is_first & ~zeroed

        factors = jnp.where(actions == int(Action.CLIP), _shrink(norms, found.upper), 1)
        factors = jnp.where(actions > int(Action.CLIP), 0, factors)
        globally_clipped, restart = jnp.zeros((), bool), None
        if self.uses_hindsight and found.hindsight is not None:
            # Passed whole, a level that keeps coming back would drown all the other steps.
            recurs = found.hindsight.recurs & masked
            usual = combine_norms(found.baseline.usual.astype(norms.dtype), self.ord)
            together = combine_norms(jnp.where(recurs, norms * factors, 0), self.ord)
            scale = _shrink(together, jnp.maximum(usual, _LEAST_RECURRING))
            factors, globally_clipped = jnp.where(recurs, factors * scale, factors), scale < 1
            whole = combine_norms(norms, self.ord)
            solved = (usual > _WHOLE_FALL * whole) & (usual * whole < _SOLVED**2)
            restart = ((found.hindsight.began_with_spike & masked & ~solved) | was_idle) & ~stopped
        if self.max_global_norm is not None:
            remaining = combine_norms(jnp.where(nonfinite, 0, norms * factors), 2)
            scale = _shrink(remaining, limit_at(self.max_global_norm, count, norms.dtype))
            factors = jnp.where(nonfinite, factors, factors * scale)
            globally_clipped |= scale < 1
        globally_clipped &= ~stopped
        factors = jnp.where(stopped, 0, factors)
        factors = jnp.where(actions == int(Action.SKIP_LEAF), _SKIPPED, factors)
        starts = tuple(leaf.first_row for leaf in found.rows.leaves if self.acts)
        factors, traced_starts, skip_step, restart = fence_factors(
            factors, starts, stopped & self.has_inner, restart
        )
        return GuardDecision(
            actions, factors, traced_starts, skip_step, dropped, globally_clipped, restart
        )

    def scale(self, rows: Rows, decision: GuardDecision) -> Any:
        """Applies the factors to a tree."""
        if not self.acts:
            return rows.tree
        if marked := [leaf.path for leaf in rows.leaves if has_reduction_mark(leaf.value)]:
            raise TypeError(
                f"The guard cannot act on {list_paths(marked)}, whose PartitionSpec has `reduced` "
                "or `unreduced` axes: JAX allows too few operations on those. Use `jax.reshard` "
                "to give the gradients a plain spec first."
            )
        # XLA repeats this in each of `inner`'s loops, so the simplest form that will do is chosen.
        apply = _keep_or_zero
        if Action.CLIP in self.possible:
            apply = _scale if self.has_inner else _scale_if_asked
        return rows.map(lambda leaf: apply(leaf.value, decision.factor(leaf)))


def _parse(name: Any, argument: str, has_inner: bool) -> Action:
    if not isinstance(name, str) or name not in _ACTIONS:
        raise ValueError(f"`{argument}` must be one of {list(_ACTIONS)}; got {name!r}.")
    if name.startswith("skip") and not has_inner:
        raise ValueError(
            f"{argument}={name!r} needs `inner`: zeros in front of an optimizer still move its "
            "state and the parameters. Wrap the optimizer instead of chaining it: "
            f"guard_anomalous_norms(optax.adam(1e-3), {argument}={name!r})."
        )
    return _ACTIONS[name]


def _shrink(norm: jax.Array, bound: jax.Array) -> jax.Array:
    """The factor that brings a norm down to its bound, with no 0/0."""
    above = norm > bound
    return jnp.where(above, jnp.maximum(bound, 0) / jnp.where(above & (norm > 0), norm, 1), 1)


@jax.jit
def _keep_or_zero(gradient: jax.Array, factor: jax.Array) -> jax.Array:
    # A select, since 0 * NaN is NaN.
    return jnp.where(factor > 0, gradient, jnp.zeros((), gradient.dtype))


@jax.jit
def _scale(gradient: jax.Array, factor: jax.Array) -> jax.Array:
    # A small factor would underflow in half precision.
    wide = gradient.dtype if jnp.finfo(gradient.dtype).bits >= 32 else jnp.float32
    scaled = _keep_or_zero(gradient, factor).astype(wide) * factor.astype(wide)
    return scaled.astype(gradient.dtype)


@jax.jit
def _scale_if_asked(gradient: jax.Array, factor: jax.Array) -> jax.Array:
    # Multiplying by 1 would flush denormal numbers, which a guard with no `inner` must pass on.
    return jnp.where(factor == 1, gradient, _scale(gradient, factor))
