"""Judging norms against bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_gradguard._core.rows import Rows
from optax_gradguard._core.state import Verdict


class VerdictMasks(NamedTuple):
    """A mask for each verdict. A row is in at most one."""

    exploding: jax.Array
    vanishing: jax.Array
    nonfinite: jax.Array

    def codes(self) -> jax.Array:
        """One `Verdict` for each row."""
        codes = jnp.zeros_like(self.exploding, jnp.uint8)
        for name, mask in self._asdict().items():
            codes = jnp.where(mask, int(Verdict[name.upper()]), codes)
        return codes


def judge(rows: Rows, norms: jax.Array, lower: jax.Array, upper: jax.Array) -> VerdictMasks:
    """Gives each row its verdict. Empty rows have none; where bounds cross, exploding wins."""
    nonfinite = ~jnp.isfinite(norms)
    judged = ~nonfinite & rows.nonempty()
    exploding = judged & (norms > upper)
    return VerdictMasks(exploding, judged & ~exploding & (norms < lower), nonfinite)
