"""The transformation that looks at a gradient's elements."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_gradguard import _limits as limits
from optax_gradguard._core.checks import check_count, check_number, require_state, require_static
from optax_gradguard._core.manifest import rows_at_update, write_manifest
from optax_gradguard._core.patterns import Pattern, alternatives
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.statistics import StatsState
from optax_gradguard._jax import scopes
from optax_gradguard._jax.devices import after_all, varying_axes
from optax_gradguard._measure.statistics import no_statistics, row_statistics
from optax_gradguard._text.escaping import list_paths

_STATIC_ARGS = ("histogram_bins", "every")


def track_grad_stats(
    *,
    threshold: float | jax.Array = 1e-6,
    histogram_bins: int = 0,
    every: int = 1,
    stacked: Pattern | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Records statistics of every leaf's elements, and passes the updates on unchanged.

    They are the mean and the largest absolute value, the fraction of elements that vanish, and
    optionally a histogram.

    Args:
        threshold: An element vanishes if its absolute value is strictly below this number.
        histogram_bins: The number of bins in each leaf's histogram, or 0 for none.
        every: Measure at the first update and then at every `every`-th. The updates between
            do not read the gradients.
        stacked: A pattern for leaves whose first axis counts layers. Each layer is then
            measured alone.

    Returns:
        A transformation whose state `read_stats` and `GradDiagnostics.update` read.

    Examples:
        >>> tx = optax.chain(gg.track_grad_stats(), optax.adam(1e-3))
        >>> grads = {"w": jnp.array([0.0, -4.0])}
        >>> updates, opt_state = tx.update(grads, tx.init(grads))
        >>> gg.read_stats(opt_state)["['w']"]
        {'mean_abs_grad': 2.0, 'max_abs_grad': 4.0, 'vanishing_frac': 0.5}
    """
    require_static(histogram_bins, "histogram_bins", _STATIC_ARGS)
    require_static(every, "every", _STATIC_ARGS)
    check_number(threshold, "threshold")
    bins = check_count(histogram_bins, "histogram_bins", least=0)
    every = check_count(every, "every", least=1)
    if stacked is not None:
        alternatives(stacked, "stacked")

    def init(params: optax.Params) -> StatsState:
        rows = Rows.at_init(params, stacked)
        limits.ROWS.check(len(rows.paths))
        return StatsState(
            steps_seen=jnp.zeros((), jnp.int32),
            measured_at=jnp.zeros((), jnp.int32),
            threshold_used=jnp.zeros((), rows.dtype),
            **no_statistics(rows.width, bins, rows.dtype)._asdict(),
            manifest=write_manifest(rows, kind="stats"),
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, StatsState]:
        del extra_args
        _require_fit(state, bins)
        rows = rows_at_update(updates, params, stacked, state.manifest, state.mean_abs.shape[-1])
        _require_whole(rows, state)
        with jax.named_scope(scopes.STATS):
            limit = jnp.asarray(threshold, state.threshold_used.dtype)
            state = _advance(state, rows.values, limit, layers=rows.layers, every=every)
            manifest = write_manifest(rows, previous=state.manifest, kind="stats")
            return updates, state._replace(manifest=manifest)

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnames=("layers", "every"))
def _advance(
    state: StatsState,
    values: Sequence[jax.Array],
    threshold: jax.Array,
    *,
    layers: tuple[int | None, ...],
    every: int,
) -> StatsState:
    step = jnp.asarray(optax.safe_increment(state.steps_seen))
    statistics = functools.partial(
        row_statistics,
        threshold=threshold,
        layers=layers,
        bins=_bins(state),
        dtype=state.mean_abs.dtype,
    )

    def measure() -> StatsState:
        found = after_all(statistics, values, state.steps_seen if every == 1 else None)
        return state._replace(measured_at=step, threshold_used=threshold, **found._asdict())

    if every == 1:
        return measure()._replace(steps_seen=step)
    is_due = state.steps_seen % every == 0
    return jax.lax.cond(is_due, measure, lambda: state)._replace(steps_seen=step)


def _bins(state: StatsState) -> int:
    return state.bin_edges.shape[-1] - 1


def _require_fit(state: Any, bins: int) -> None:
    require_state(state, StatsState, "the `init` of `track_grad_stats`")
    if _bins(state) != bins:
        raise ValueError(
            f"The state was made with histogram_bins={_bins(state)}, but this transformation has "
            f"histogram_bins={bins}. Replace that part of the state with a new one from `init`."
        )


def _require_whole(rows: Rows, state: StatsState) -> None:
    """Refuses to pass off one device's shard as the statistics of a whole leaf."""
    per_device = varying_axes(state.mean_abs)
    if split := [leaf.path for leaf in rows.leaves if varying_axes(leaf.value) - per_device]:
        raise ValueError(
            f"`track_grad_stats` needs whole leaves, but inside this `shard_map` the devices "
            f"differ in {list_paths(split)}. Average the gradients with `lax.pmean` first, or "
            "call `update` outside the `shard_map`, where sharded leaves are fine."
        )
