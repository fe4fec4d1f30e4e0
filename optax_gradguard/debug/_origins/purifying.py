"""Rewrites a program so that it can be run again and again, and shows all that goes wrong in it.

Mutable references become plain values. Prints, logs, captures and a library's runtime errors are
left out. A bad value that a guard keeps from the results is added to one more result, the alarm.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_gradguard._core.paths import has_norm
from optax_gradguard._jax import scopes
from optax_gradguard._jax.jaxprs import (
    Equation,
    at_source,
    evaluate,
    is_literal,
    opened,
    run_equation,
    scopes_of,
)
from optax_gradguard._jax.primitives import (
    CALLBACKS,
    NEW_REFS,
    PRINTS,
    REF_ACCESS,
    bodies,
    is_ref,
    is_runtime_check,
)
from optax_gradguard._jax.replay.rewriting import Cell, Rewriter, named_call, retrace
from optax_gradguard._jax.replay.source import is_in_package, writer_of

_OTHER_GUARDS = (("optax", "_conditionality.py"), ("numpyro", "optim.py"))


def purify(jaxpr: Any, inputs: Sequence[Any], *, alarm: bool = False) -> Any:
    """A jaxpr without effects.

    With `alarm` it has more results: the floats in the references that it closes over, and at last
    a number that is bad if a guard met a bad value.
    """
    total = Cell(jnp.zeros((), jnp.float32))
    purifier = _Purifier(total if alarm else None)
    if not alarm and not purifier.changes_any(jaxpr):
        return jaxpr

    def run(inputs: Sequence[Any]) -> list[Any]:
        results = purifier.evaluate(jaxpr, inputs)
        return (
            [*results, *filter(has_norm, purifier.outside_values()), total.value]
            if alarm
            else results
        )

    return retrace(run, jaxpr, inputs)


class _Purifier(Rewriter):
    def __init__(self, alarm: Cell | None) -> None:
        super().__init__(*([alarm] if alarm else []))
        self._alarm = alarm
        self._outside: dict[int, tuple[Any, Cell]] = {}
        self._changes: dict[int, tuple[Any, bool]] = {}

    def changes_any(self, jaxpr: Any) -> bool:
        body = opened(jaxpr)
        if id(body) not in self._changes:
            changes = any(self._changes_equation(eqn) or self._is_guard(eqn) for eqn in body.eqns)
            self._changes[id(body)] = body, changes
        return self._changes[id(body)][1]

    def _changes_equation(self, eqn: Equation) -> bool:
        if eqn.effects or is_runtime_check(eqn) or scopes.HOST in scopes_of([eqn]):
            return True
        return any(map(self.changes_any, bodies(eqn)))

    def _is_guard(self, eqn: Equation) -> bool:
        """Whether an equation looks at values in order to skip the step if they are bad."""
        if self._alarm is None:
            return False
        if scopes.MEASURE in scopes_of([eqn]):
            return True
        if eqn.primitive.name != "is_finite" and eqn.params.get("name") != "isfinite":
            return False
        frame = writer_of([eqn])
        return frame is not None and any(
            is_in_package(frame.file, package) and frame.file.endswith(file)
            for package, file in _OTHER_GUARDS
        )

    def evaluate(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        seen: set[Any] = set()

        def apply(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
            if self._is_guard(eqn):
                self._watch(eqn, list(_entering(eqn, operands, seen)))
            return self.apply(eqn, operands)

        return evaluate(jaxpr, inputs, apply, self.constant)

    def _watch(self, eqn: Equation, values: list[Any]) -> None:
        assert self._alarm is not None
        with at_source(eqn, nested=False):
            for x in values:
                bad = jnp.abs(lax.select(jnp.isfinite(x), jnp.zeros_like(x), x))
                self._alarm.value += bad.astype(jnp.float32).sum()

    def constant(self, value: Any) -> Any:
        if not is_ref(value):
            return value
        # A reference from outside is only read, so the user's own keeps its value.
        if id(value) not in self._outside:
            with jax.ensure_compile_time_eval():
                self._outside[id(value)] = value, Cell(value[...])
        return self._outside[id(value)][1]

    def outside_values(self) -> list[Any]:
        return [cell.value for _, cell in self._outside.values()]

    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name in PRINTS:
            return []
        calls_host = eqn.primitive.name in CALLBACKS | {"custom_vmap_call"}
        if calls_host and scopes.HOST in scopes_of([eqn]):
            return [jnp.ones(var.aval.shape, var.aval.dtype) for var in eqn.outvars]  # pyright: ignore
        if self._changes_equation(eqn):
            return super().apply(eqn, operands)
        return run_equation(eqn, operands)

    def apply_plain(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in NEW_REFS:
            aval: Any = eqn.outvars[0].aval
            return [Cell(operands[0] if operands else jnp.zeros(aval.shape, aval.dtype))]
        cells = [x for x in operands if isinstance(x, Cell)]
        if not cells:
            return run_equation(eqn, operands)
        access = functools.partial(_access, eqn, [isinstance(x, Cell) for x in operands])
        arrays = [x.value if isinstance(x, Cell) else x for x in operands]
        with at_source(eqn, nested=False):
            values, results = named_call(access, REF_ACCESS)(*arrays)
        for cell, value in zip(cells, values, strict=False):
            cell.value = value
        return results


def _entering(eqn: Equation, operands: list[Any], seen: set[Any]) -> Iterator[Any]:
    """The floats that a guard's equation is the first to read, and that no other has made."""
    for atom, x in zip(eqn.invars, operands, strict=True):
        if not is_literal(atom) and atom not in seen and has_norm(x):
            seen.add(atom)
            yield x
    seen.update(eqn.outvars)


def _access(eqn: Equation, are_refs: list[bool], *arrays: Any) -> tuple[list[Any], list[Any]]:
    """Reads or writes copies of some references. Returns what they then hold, and the results."""
    if eqn.primitive.name == "freeze":
        return [], list(arrays)
    operands = [jax.new_ref(x) if flag else x for x, flag in zip(arrays, are_refs, strict=True)]
    results = run_equation(eqn, operands)
    return [x[...] for x, flag in zip(operands, are_refs, strict=True) if flag], results
