"""Carries the marks of bad elements through the comparisons that look at them.

Functions such as `jnp.median` and `jnp.hypot` write a fresh NaN or Inf wherever a comparison saw
one. Marking the flags that they select with keeps the trail whole.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from optax_gradguard.debug._origins.elements import NAN, regions, shape_of
from optax_gradguard.debug._origins.program import Op

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "not"})
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})


def is_flag(op: Op) -> bool:
    return len(op.outputs) == 1 and getattr(op.eqn.outvars[0].aval, "dtype", None) == np.bool_


def mark_flags(
    op: Op, operands: Sequence[Any], marks: Sequence[np.ndarray | None]
) -> np.ndarray | None:
    """The marks of a boolean result, given those of the operands."""
    shape = shape_of(op.eqn.outvars[0])
    known = [np.zeros((), np.int8) if m is None else m for m in marks]
    if op.name == "ne" and op.inputs[0] == op.inputs[1]:
        parts = [known[0] * (known[0] == NAN)]
    elif op.name in _COMPARISONS:
        parts = known
    elif op.name in ("and", "or"):
        # A flag makes no difference where the other one settles the result by itself.
        settles = [
            (np.asarray(x) == (op.name == "or")) & (m == 0)
            for x, m in zip(operands, known, strict=True)
        ]
        parts = [known[0] * ~settles[1], known[1] * ~settles[0]]
    elif op.name in ("reduce_and", "reduce_or"):
        axes = tuple(op.eqn.params["axes"])
        parts = [known[0].max(axes, initial=0), (known[0] == NAN).any(axes) * np.int8(NAN)]
    elif op.name in _RESHAPES and regions(op, (0,) * len(shape)) is not None:
        parts = [np.asarray(op.run([known[0]])[0])]
    else:
        return None
    merged = functools.reduce(lambda a, b: np.where((a == NAN) | (b == 0), a, b), parts)
    return np.broadcast_to(merged.astype(np.int8), shape) if merged.any() else None
