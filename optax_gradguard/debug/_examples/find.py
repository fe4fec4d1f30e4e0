"""`find_bad_examples`: from a batch with a NaN or a spike to the examples behind it."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optax_gradguard._core.rows import Rows
from optax_gradguard._measure.norms import combine_norms, row_norms
from optax_gradguard._text.escaping import list_paths
from optax_gradguard.debug._calls.arguments import plain_settings
from optax_gradguard.debug._calls.loss import LossCall
from optax_gradguard.debug._examples.batch import Arrays, Examples
from optax_gradguard.debug._examples.search import NothingCalm, Search


def find_bad_examples(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    *args: Any,
    has_aux: bool = False,
    axis: int = 0,
    wrt: Any = None,
) -> dict[int, float]:
    """Names the examples behind a NaN, an Inf or a spike in the gradient of one batch.

    Computes the gradient of `loss_fn(params, batch, *args)` a few dozen times, with other examples
    of the batch in the place of the suspects. The batch keeps its shape, so the loss is compiled
    once and batch normalisation works.

    An example is bad if it makes the loss or the gradient NaN or Inf, or the gradient's norm at
    least 10 times larger. Beside n < 30 others it takes 300 / n times. An ordinary example that a
    well-trained model gets wrong is not bad.

    Args:
        loss_fn: returns a scalar, and can be traced by `jax.jit`.
        params: any pytree, Equinox module or Flax model. Its floating-point arrays are
            differentiated.
        batch: an array or a pytree with all that belongs to the examples, labels and masks too.
            Leaves that lack `axis`, such as a scalar or a key, are passed as they are.
        *args: the other arguments of `loss_fn`, which are the same for every gradient.
        has_aux: whether `loss_fn` returns `(loss, aux)`. The `aux` is ignored.
        axis: the axis of the examples, in every leaf of `batch`.
        wrt: for an nnx model, the filter of what to differentiate. The default is `nnx.Param`.

    Returns:
        By the index of each bad example, worst first, the gradient's norm with it over that without
        it. Both leave out the other bad examples. The ratio is `inf` for a NaN or Inf. The dict is
        empty if the batch is finite and no example stands out.

    Raises:
        ValueError: if the loss or the gradient is not finite and no example can be singled out, as
            when the params are at fault. Also if the leaves of `batch` disagree on its size.
        TypeError: if `loss_fn` is not callable, its result does not agree with `has_aux`, or this
            is called under `jit`. Errors from `loss_fn` itself pass through unchanged.

    Examples:
        >>> def loss_fn(w, batch):
        ...     return jnp.mean((batch["x"] * w - batch["y"]) ** 2)
        >>> batch = {"x": jnp.ones(8), "y": jnp.ones(8).at[2].set(8001).at[5].set(jnp.nan)}
        >>> gg.find_bad_examples(loss_fn, 0.0, batch)
        {5: inf, 2: 1001.0}
    """
    with plain_settings():
        examples = Examples(batch, axis)

        # The examples come last, so that their arrays are the last of the call's.
        def with_leaves(params: Any, args: Sequence[Any], leaves: Sequence[Any]) -> Any:
            return loss_fn(params, examples.rebuild(leaves), *args)

        everyone = range(examples.size)
        leaves = examples.place(examples.only(everyone, ()))
        function = with_leaves if callable(loss_fn) else loss_fn
        call = LossCall(
            function, (params, args, leaves), has_aux, name="find_bad_examples", wrt=wrt
        )
        compiled, _ = call.compile(functools.partial(_loss_and_norm, call))

        def measure(arrays: Arrays) -> float:
            loss, norm = map(float, compiled(*call.arrays[: -len(arrays)], *examples.place(arrays)))
            return norm if math.isfinite(loss) and math.isfinite(norm) else math.inf

        search = Search(examples, measure)
        is_finite = math.isfinite(search.norm(everyone))
        try:
            found = search.run()
        except NothingCalm:
            if is_finite:
                raise ValueError(_NO_REPEATS) from None
            found = search.by_own_values()

    beside = _beside_batch(args, examples.size, axis)
    if is_finite:
        if examples.size == 1:
            warnings.warn(_ONLY_ONE, stacklevel=2)
        elif beside and not found:
            warnings.warn(f"No example stands out. {beside}", stacklevel=2)
        return found
    bad_params = _bad_params(call)
    if examples.size == 1 and examples.holds_nonfinite(0) and not bad_params:
        return {0: math.inf}
    if math.inf not in found.values():
        raise ValueError(f"{_NO_CULPRIT} {bad_params or beside or _NOTHING_FINITE} {_NEXT}")
    if bad_params:
        warnings.warn(f"{bad_params} These examples may only be those that read it.", stacklevel=2)
    return found


_NO_CULPRIT = "The loss or its gradient is not finite, but no example can be singled out."
_NOTHING_FINITE = (
    "Either every example that was tried fails, or the fault is in the params, in another "
    "argument, or in how the examples combine."
)
_NEXT = "find_nan_origin names the line or the input at fault."
_NO_REPEATS = (
    "The batch is finite, but cannot be searched: the loss or its gradient is not finite for any "
    "part of it. The loss must be safe when an example appears twice, and when some are missing."
)
_ONLY_ONE = (
    "The batch is finite. It has a single example, so a spike cannot be told from the usual."
)


def _loss_and_norm(call: LossCall, *arrays: Any) -> tuple[jax.Array, jax.Array]:
    loss, grads = jax.value_and_grad(call.loss, tuple(range(len(call.paths))))(*arrays)
    return loss, combine_norms(row_norms(Rows(grads), 2.0), 2.0)


def _bad_params(call: LossCall) -> str:
    with np.errstate(invalid="ignore"):
        paths = [
            "params" + path
            for i, path in enumerate(call.paths)
            if not np.isfinite(np.asarray(call.arrays[i])).all() and not call.is_mask(i)
        ]
    return f"There is a NaN or Inf in {list_paths(paths)}." if paths else ""


def _beside_batch(args: Sequence[Any], size: int, axis: int) -> str:
    """Labels that were passed beside the batch stay in place while the inputs move."""
    for position, x in enumerate(args):
        is_array = isinstance(x, jax.Array | np.ndarray) and -x.ndim <= axis < x.ndim
        if is_array and x.shape[axis] == size and not (x.shape == (2,) and x.dtype == np.uint32):
            return (
                f"args[{position}] is as long as the batch, but is not searched. If it belongs to "
                "the examples, as labels do, put it in `batch`."
            )
    return ""
