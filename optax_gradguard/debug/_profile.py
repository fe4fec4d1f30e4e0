"""`profile_call`: one call under the JAX profiler."""

import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from optax_gradguard._storage.files import local_path

P = ParamSpec("P")
T = TypeVar("T")


def profile_call(
    log_dir: str | os.PathLike[str], function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Calls `function(*args, **kwargs)` once under the JAX profiler, and returns its result.

    JAX returns before the device has finished, so the trace stays open until the result's arrays
    and all staged effects, such as callbacks, are done. It is closed even if `function` raises.
    A first call of a jitted function includes its compilation.

    Args:
        log_dir: the directory for the trace, which XProf and TensorBoard can open.
        function: what to profile.
        *args: its positional arguments.
        **kwargs: its keyword arguments.

    Returns:
        What `function` returns.

    Raises:
        TypeError: if `function` is not callable, or `log_dir` is not a path.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as log_dir:
        ...     print(gg.profile_call(log_dir, jnp.sum, jnp.ones((2, 3)), axis=1))
        [3. 3.]
    """
    if not callable(function):
        raise TypeError(
            f"`function` must be callable, got {type(function).__name__}. Pass the function and "
            "then its arguments, as in profile_call(log_dir, train_step, params, batch)."
        )
    # The profiler can write to a bucket, but `pathlib` spoils its address.
    folder = log_dir if isinstance(log_dir, str) else str(local_path(log_dir, "log_dir"))
    with jax.profiler.trace(folder):
        result = function(*args, **kwargs)
        jax.block_until_ready(result)
        jax.effects_barrier()
    return result
