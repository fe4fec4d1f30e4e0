"""What statistics and histograms share: real elements, and a mean that does not overflow."""

import jax
import jax.numpy as jnp

# Scaled by this, the sum of up to 2**40 of the largest floats is finite.
_SHRINK = 2.0**-40


def as_real(x: jax.Array) -> jax.Array:
    """The elements as float32 or float64. Complex numbers give their magnitudes."""
    if jnp.iscomplexobj(x):
        return jnp.abs(x)
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def mean_terms(x: jax.Array) -> list[jax.Array]:
    """What to sum for `safe_mean`. A sum overflows long before a mean does, so there are two."""
    return [x, x * _SHRINK]


def safe_mean(total: jax.Array, shrunk_total: jax.Array, size: jax.Array) -> jax.Array:
    """The mean, from the sums of `mean_terms`; or 0 for no elements."""
    size = jnp.maximum(size, 1).astype(total.dtype)
    return jnp.where(jnp.isfinite(total), total / size, shrunk_total / (size * _SHRINK))
