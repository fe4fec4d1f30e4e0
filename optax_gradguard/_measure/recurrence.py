"""The memory of a higher level that keeps coming back, as that of an expert or of a second task.

Each row has one candidate for such a level. A far step near the candidate earns it credit, and
every other step costs a little, so that credit grows only if the level holds more than one step in
40. That is a cumulative sum test. Like the rest of the rule, it works on the logarithm of the norm.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

# What a step at the level earns, where any other step costs 1. This draws the line between a level
# and spikes at 2.5% of the steps, well clear of the 1% at which spikes must always be caught.
_EARNED = 40
# Random spikes on 1% of the steps get this far ahead of their cost about once in 30 million steps.
# A level on 4% of the steps does so within 20 returns.
_CREDIT_TO_LEARN = 8 * _EARNED
# A learned level is forgotten after this many steps without it.
_MOST_CREDIT = 1000
# One long burst earns much credit, so the level must also have come back this many times.
_RETURNS = 12
# Spikes of all sizes are no level, however often they come, so one that misses the candidate counts
# against it. One below it costs less, as the highest of several tasks' levels would cover the rest.
_COST_ABOVE = 60
_COST_BELOW = 4
# A step is near the candidate within this factor, which covers the usual noise of one task.
_NEAR = math.log(3.5)
# The candidate moves toward each step near it, so it rests on about the last five.
_RATE = 0.2

# Room for `_MOST_CREDIT` and `_RETURNS`. States store them, so they must never change.
_CREDIT_BITS, _RETURNS_BITS = 10, 4
_CODES = 2 ** (_CREDIT_BITS + _RETURNS_BITS + 1)


class Recurrence(NamedTuple):
    """Each row's candidate. All zeros mean that there is none."""

    level: jax.Array
    credit: jax.Array
    returns: jax.Array
    """How often it has come, up to `_RETURNS`. It stays one short until the credit convinces."""
    present: jax.Array
    """Whether the latest step was near it."""

    @property
    def is_learned(self) -> jax.Array:
        return self.returns >= _RETURNS

    def as_fraction(self) -> jax.Array:
        """All but the level, as a number below 1 with 15 bits. The state has no field for them."""
        rest = (self.present.astype(jnp.int32) << _RETURNS_BITS) + self.returns
        return ((rest << _CREDIT_BITS) + self.credit).astype(jnp.float32) / _CODES

    @classmethod
    def from_fraction(cls, level: jax.Array, fraction: jax.Array) -> "Recurrence":
        """The inverse of `as_fraction`."""
        code = (fraction * _CODES).astype(jnp.int32)
        credit, rest = code & (2**_CREDIT_BITS - 1), code >> _CREDIT_BITS
        return cls(level, credit, rest & (2**_RETURNS_BITS - 1), rest >= 2**_RETURNS_BITS)


def remember(
    old: Recurrence,
    log_norm: jax.Array,
    is_far: jax.Array,
    usual: jax.Array,
    reach: jax.Array,
) -> Recurrence:
    """Takes in one observation for each row.

    Args:
        old: The candidates so far.
        log_norm: The observation.
        is_far: Whether it is out of reach above the usual level.
        usual: That level.
        reach: How far above a level a step is still in bounds.
    """
    offset = log_norm - old.level
    hit = is_far & (jnp.abs(offset) < _NEAR) & (old.credit > 0)
    missed = is_far & ~hit & ~(old.is_learned & (offset <= reach))

    # While the candidate is itself the usual level, as in a long phase of a curriculum, it waits.
    is_usual = jnp.abs(old.level - usual) < reach / 2
    credit = old.credit + jnp.where(hit, _EARNED, jnp.where(is_usual, 0, -1))
    # A candidate that has seldom come back must not hold the place for long against another.
    challenged = jnp.minimum(credit, (old.returns + 1) * _EARNED)
    credit = jnp.where(missed, challenged - jnp.where(offset > 0, _COST_ABOVE, _COST_BELOW), credit)
    credit = jnp.clip(credit, 0, _MOST_CREDIT)

    most = jnp.where(old.is_learned | (credit >= _CREDIT_TO_LEARN), _RETURNS, _RETURNS - 1)
    returns = jnp.minimum(old.returns + (hit & ~old.present).astype(jnp.int32), most)
    level = jnp.where(hit, old.level + _RATE * offset, old.level)

    begins = is_far & (credit == 0)
    return Recurrence(
        level=jnp.where(begins, log_norm, level),
        credit=jnp.where(begins, _EARNED, credit),
        returns=jnp.where(credit == 0, begins.astype(jnp.int32), returns),
        present=hit | begins,
    )
