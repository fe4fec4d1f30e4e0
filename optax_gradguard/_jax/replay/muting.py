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
from optax_gradguard._jax.primitives import as_call, scan_sizes

_CALLBACK = "io_callback"


def muted(jaxpr: Any) -> Any:
    """A jaxpr in which each `io_callback` whose result is not needed only returns zeros.

    If there is none, it is the same jaxpr.
    """
    if not _calls_back(jaxpr):
        return jaxpr
    return _mute(jaxpr, [True] * len(opened(jaxpr).outvars))[0]


def _calls_back(value: Any) -> bool:
    inner = (part for jaxpr in jaxprs_in(value) for part in walk(jaxpr))
    return any(eqn.primitive.name == _CALLBACK for part in inner for eqn in part.eqns)


def _mute(jaxpr: Any, wanted: Sequence[bool]) -> tuple[Any, list[bool]]:
    """Also gives the inputs on which the `wanted` outputs depend."""
    body = opened(jaxpr)
    needed, eqns = _variables(body.outvars, wanted), []
    for eqn in reversed(body.eqns):
        params, reads = _mute_equation(eqn, [var in needed for var in eqn.outvars])
        needed |= _variables(eqn.invars, reads)
        eqns.append(eqn.replace(params=eqn.params | params) if params else eqn)
    copy = map_jaxprs(lambda inner: inner.replace(eqns=eqns[::-1]), jaxpr)
    return copy if _calls_back(jaxpr) else jaxpr, [var in needed for var in body.invars]


def _variables(atoms: Sequence[Any], marks: Sequence[bool]) -> set[Any]:
    return {x for x, mark in zip(atoms, marks, strict=True) if mark and not is_literal(x)}


def _mute_equation(eqn: Equation, wanted: list[bool]) -> tuple[dict[str, Any], list[bool]]:
    """The parameters to replace, and the operands that are needed."""
    name, params = eqn.primitive.name, eqn.params
    if name == _CALLBACK and not any(wanted):
        zeros = functools.partial(_zeros, [var.aval for var in eqn.outvars])
        return {"callback": zeros}, [False] * len(eqn.invars)
    if name == "cond":
        branches, reads = zip(*(_mute(x, wanted) for x in params["branches"]), strict=True)
        reads = [*map(any, zip(*reads, strict=True))]
        return {"branches": branches}, [any(wanted) or any(reads), *reads]
    if name == "scan":
        body, reads = _mute_loop(params["jaxpr"], wanted, *scan_sizes(params))
        return {"jaxpr": body}, reads
    if name == "while":
        test, tested = _mute(params["cond_jaxpr"], [True])
        start = params["cond_nconsts"]
        wanted = [a or b for a, b in zip(wanted, tested[start:], strict=True)]
        body, reads = _mute_loop(params["body_jaxpr"], wanted, params["body_nconsts"], len(wanted))
        return {"cond_jaxpr": test, "body_jaxpr": body}, tested[:start] + reads
    call = (params["jaxpr"],) if name == "shard_map" else as_call(eqn, eqn.invars)
    if key := call and next((key for key, value in params.items() if value is call[0]), None):
        body, reads = _mute(params[key], wanted)
        return {key: body}, reads
    # A guard's measurements reach the alarm, and a write to a reference may be read later.
    is_kept = scopes.MEASURE in scopes_of([eqn]) or any(
        hasattr(atom.aval, "inner_aval") for atom in (*eqn.invars, *eqn.outvars)
    )
    inner = {key: map_jaxprs(muted, value) for key, value in params.items() if _calls_back(value)}
    return inner, [any(wanted) or is_kept] * len(eqn.invars)


def _mute_loop(body: Any, wanted: list[bool], start: int, count: int) -> tuple[Any, list[bool]]:
    """What one step reads of the carry, whose `count` inputs begin at `start`, is wanted too."""
    while True:
        copy, reads = _mute(body, wanted)
        carry = [a or b for a, b in zip(wanted[:count], reads[start:], strict=False)]
        if carry == wanted[:count]:
            return copy, [*reads[:start], *carry, *reads[start + count :]]
        wanted = carry + wanted[count:]


def _zeros(types: Sequence[Any], *_: Any) -> list[np.ndarray]:
    return [np.zeros(x.shape, x.dtype) for x in types]
