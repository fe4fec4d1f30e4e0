"""Keeps a replay from repeating the user's side effects."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from optax_gradguard._jax import scopes
from optax_gradguard._jax.jaxprs import (
    Equation,
    is_literal,
    jaxprs_in,
    map_jaxprs,
    opened,
    scopes_of,
    walk,
)
from optax_gradguard._jax.nests import Body, Loop
from optax_gradguard._jax.primitives import listed_nest, touches_ref

_CALLBACK = "io_callback"


def muted(jaxpr: Any) -> Any:
    """A jaxpr in which each `io_callback` whose result is not needed only returns zeros.

    If there is none, it is the same jaxpr.
    """
    if not _calls_back(jaxpr):
        return jaxpr
    everything = set(range(len(opened(jaxpr).outvars)))
    return map_jaxprs(lambda inner: _mute(inner, everything)[0], jaxpr)


def _calls_back(value: Any) -> bool:
    inner = (part for jaxpr in jaxprs_in(value) for part in walk(jaxpr))
    return any(eqn.primitive.name == _CALLBACK for part in inner for eqn in part.eqns)


def _mute(jaxpr: Any, wanted: set[int]) -> tuple[Any, set[int]]:
    """Also gives the inputs on which the `wanted` outputs depend. Both go by position."""
    needed, eqns = _variables(jaxpr.outvars, wanted), []
    for eqn in reversed(jaxpr.eqns):
        params, read = _mute_equation(eqn, _positions(eqn.outvars, needed))
        needed |= _variables(eqn.invars, read)
        eqns.append(eqn.replace(params=eqn.params | params) if params else eqn)
    return jaxpr.replace(eqns=eqns[::-1]), _positions(jaxpr.invars, needed)


def _variables(atoms: Sequence[Any], positions: set[int]) -> set[Any]:
    return {atoms[i] for i in positions if not is_literal(atoms[i])}


def _positions(variables: Sequence[Any], among: set[Any]) -> set[int]:
    return {i for i, var in enumerate(variables) if var in among}


def _mute_equation(eqn: Equation, wanted: set[int]) -> tuple[dict[str, Any], set[int]]:
    """The parameters to replace, and the operands that are needed."""
    if eqn.primitive.name == _CALLBACK and not wanted:
        return {"callback": functools.partial(_zeros, [var.aval for var in eqn.outvars])}, set()
    copies: dict[int, Any] = {}

    def read_by(body: Body, wanted: set[int]) -> set[int]:
        copies[id(opened(body.jaxpr))], read = _mute(opened(body.jaxpr), wanted)
        return {body.positions[i] for i in read}

    operands = set(range(len(eqn.invars)))
    if (nest := listed_nest(eqn)) is None:
        # A guard's measurements reach the alarm, and a write to a reference may be read later.
        is_kept = scopes.MEASURE in scopes_of([eqn]) or touches_ref(eqn)
        read = operands if wanted or is_kept else set()
    elif isinstance(nest, Loop):
        read = read_by(nest.test, {0}) if nest.test else set()
        wanted = nest.with_carry(wanted | nest.in_carry(read), lambda x: read_by(nest.body, x))
        read |= read_by(nest.body, wanted)
        # If the loop takes no step, its carry comes out as it went in.
        read |= {nest.num_consts + i for i in wanted if i < nest.num_carry}
    else:
        read = {i for body in nest.bodies for i in read_by(body, wanted)}
        # What no body gets, such as the index of a branch, the operation reads itself.
        read |= operands.difference(nest.bodies[0].positions) if wanted or read else set()

    def copy(inner: Any) -> Any:
        return copies[id(inner)] if id(inner) in copies else muted(inner)

    return {key: map_jaxprs(copy, x) for key, x in eqn.params.items() if _calls_back(x)}, read


def _zeros(types: Sequence[Any], *_: Any) -> list[np.ndarray]:
    return [np.zeros(x.shape, x.dtype) for x in types]
