"""What `stabilize` needs to know of the optimizer inside it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
import optax.contrib

from optax_gradguard._core.paths import flatten_with_keys
from optax_gradguard._core.rows import Rows
from optax_gradguard._jax.dependence import reads_values
from optax_gradguard._transforms.moments import fresh_state, holds

# These keep no copy of the params, but count on having arrived where they sent them.
_TRUST_THEIR_STEPS = (
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
    optax.contrib.DAdaptAdamWState,
)


def remembers_params(inner: Any, inner_state: Any, rows: Rows) -> bool:
    """Whether the optimizer would be out of step with the params if its update were scaled.

    One whose `init` reads the values of the params, and not only their shapes, keeps track of them.
    """
    return holds(inner_state, _TRUST_THEIR_STEPS) or reads_values(
        lambda tree: fresh_state(inner, Rows(tree), None), rows.map(lambda leaf: leaf.value)
    )


def injected_rate(inner_state: Any) -> jax.Array:
    """The highest `learning_rate` that `optax.inject_hyperparams` holds, or 0 if there is none."""
    ending = ".hyperparams", "['learning_rate']"
    rates = [x for keys, x in flatten_with_keys(inner_state) if keys[-2:] == ending]
    rates = [jnp.max(jnp.asarray(x, jnp.float32)) for x in rates]
    return jnp.max(jnp.stack([jnp.zeros((), jnp.float32), *rates]))
