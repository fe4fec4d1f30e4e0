"""From what a training step returned to Python floats."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np


def to_float(value: Any, name: str) -> float:
    """Waits for a value, and averages over its axes, such as the device axis of `pmap`."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"`{name}` is traced. Return it from the jitted step, and pass it after.")
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = jnp.mean(value.astype(float))
    if isinstance(value, int):
        return float(value)
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.float64) or not array.size:
        raise TypeError(f"`{name}` must be a real number, or an array of them; got {value!r:.80}.")
    with np.errstate(all="ignore"):
        return float(array.astype(np.float64).mean())
