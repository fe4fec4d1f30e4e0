"""The transformation that only looks."""

from typing import Any, Literal

import optax

from optax_gradguard._core.checks import require_state
from optax_gradguard._core.patterns import Pattern
from optax_gradguard._core.rows import Rows
from optax_gradguard._core.state import TrackState
from optax_gradguard._jax.devices import AxisName
from optax_gradguard._measure.bounds import Bound
from optax_gradguard._transforms.monitor import Monitor


def track_grad_norms(
    *,
    ord: float | str = 2,
    min_norm: Bound = 1e-8,
    max_norm: Bound = None,
    stacked: Pattern | None = None,
    history: int = 0,
    axis_name: AxisName | None = None,
    signal: Literal["gradient", "update", "weight"] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Records the norm of every leaf in the optimizer state, and passes the updates on unchanged.

    Args:
        ord: The order of the vector norm: a real number of at least 1, `inf`, or `"fro"` for 2.
        min_norm: A leaf strictly below this bound is flagged as vanishing. A bound is None, a
            number, a schedule, `adaptive(...)`, or a dict from pattern to one of those.
        max_norm: A leaf strictly above this bound is flagged as exploding. Unless this is None, so
            is one whose square overflows its dtype.
        stacked: A pattern for leaves whose first axis counts layers. Each layer is then
            measured and judged alone.
        history: How many past steps to keep for `read_history`.
        axis_name: Inside `shard_map`, the mesh axis or axes along which leaves may be shards.
        signal: What passes through the tracker, so that reports call it by its name. By default
            that is updates if the tracker follows an optimizer in a chain, and else gradients.

    Returns:
        A transformation whose state `read_report` reads.

    Examples:
        >>> tx = optax.chain(gg.track_grad_norms(), optax.adam(1e-3))
        >>> grads = {"w": jnp.array([3.0, 4.0])}
        >>> updates, opt_state = tx.update(grads, tx.init(grads))
        >>> gg.read_norms(opt_state)
        {"['w']": 5.0}
    """
    monitor = Monitor(
        ord, min_norm, max_norm, stacked, history, axis_name, judges_overflow=max_norm is not None
    )

    if signal not in ("gradient", "update", "weight", None):
        raise ValueError(f"`signal` must be 'gradient', 'update' or 'weight'; got {signal!r}.")

    def describe(rows: Rows) -> dict[str, Any]:
        return {"kind": "track", "signal": signal}

    def init(params: optax.Params) -> Any:
        _, state = monitor.init(params, describe)
        return state

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        del extra_args
        require_state(state, TrackState, "the `init` of `track_grad_norms`")
        rows, state = monitor.match(updates, state, params, describe)
        return updates, monitor.record(state, monitor.inspect(rows, state, params), describe)

    return optax.GradientTransformationExtraArgs(init, update)
