"""Early checks of the arguments that several transformations share."""

import math
import numbers
from typing import Any

import jax
import jax.core
import numpy as np


def require_static(value: Any, name: str, static_args: tuple[str, ...]) -> None:
    """Rejects a JAX array for an argument that decides what is compiled."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"`{name}` decides what is compiled, so it must be a Python value, not a JAX array. "
            f"With optax.inject_hyperparams, pass static_args={static_args!r}."
        )


def check_count(value: Any, name: str, least: int) -> int:
    """Returns `value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be a whole number, {least} or more; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be {least} or more; got {value!r}.")
    return int(value)


def check_number(value: Any, name: str, least: float = 0, expected: str = "a number") -> None:
    """Accepts a real scalar of at least `least`, and any traced scalar."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    is_real = value.dtype.kind in "iufV" if is_array else isinstance(value, numbers.Real)
    if not is_real or isinstance(value, bool) or np.shape(value):
        raise TypeError(f"`{name}` must be {expected}; got {value!r}.")
    number = concrete_number(value)
    if number is not None and (math.isnan(number) or number < least):
        raise ValueError(f"`{name}` must be {least} or more, and not NaN; got {number}.")


def concrete_number(value: Any) -> float | None:
    """The value of a number that is known now, or None for anything else."""
    known = isinstance(value, numbers.Real | jax.Array | np.ndarray | np.generic)
    if not known or isinstance(value, jax.core.Tracer):
        return None
    return float(np.asarray(value))


def require_state(state: Any, kind: Any, maker: str, remedy: str = "") -> None:
    """Refuses a state that is not of the `kind` which `maker` gives."""
    if not isinstance(state, kind):
        problem = f"`state` is a {type(state).__name__}, not what {maker} made."
        raise TypeError(f"{problem} {remedy}".rstrip())
