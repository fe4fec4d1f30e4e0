"""Traces a jaxpr anew, with some equations changed and each still credited to its line."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_gradguard._jax.jaxprs import Equation, at_source, evaluate
from optax_gradguard._jax.primitives import as_call, equations, scan_sizes
from optax_gradguard._jax.replay.program import keep_finished


@dataclasses.dataclass(eq=False)
class Cell:
    """A value that changes in place. Loops, branches and calls carry it along."""

    value: Any


class Rewriter:
    """Rebuilds calls, loops and branches around what a subclass makes of the other equations."""

    def __init__(self, *cells: Cell) -> None:
        self._cells = cells

    def evaluate(self, jaxpr: Any, *inputs: Any) -> list[Any]:
        return evaluate(jaxpr, inputs, self.apply, self.constant)

    def constant(self, value: Any) -> Any:
        return value

    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        own = [x for x in operands if isinstance(x, Cell)]
        cells = list(dict.fromkeys([*self._cells, *own]))
        call = as_call(eqn, operands)
        with at_source(eqn, nested=False):
            if call:
                run = _carrying(cells, lambda: self.evaluate(call[0], *call[1]))
                return _unload(cells, named_call(run, params.get("name", name))(_values(cells)))
            if name == "scan":
                return self._scan(params, operands, cells)
            if name == "while":
                return self._while(params, operands, cells)
            if name == "cond":
                branches = [
                    _carrying(cells, lambda branch=branch: self.evaluate(branch, *operands[1:]))
                    for branch in params["branches"]
                ]
                return _unload(cells, lax.switch(operands[0], branches, _values(cells)))
        return self.apply_plain(eqn, operands)

    def apply_plain(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        """The results of an equation that is no call, loop or branch."""
        raise NotImplementedError

    def _scan(self, params: dict[str, Any], operands: list[Any], cells: list[Cell]) -> list[Any]:
        start, count = scan_sizes(params)
        slices = operands[start + count :]
        sliced_cells = [x for x in slices if isinstance(x, Cell)]
        cells = [cell for cell in cells if cell not in sliced_cells]

        def body(carry: list[Any], sliced: list[Any]) -> tuple[Any, Any]:
            pairs = zip(slices, sliced, strict=True)
            sliced = [Cell(x) if isinstance(whole, Cell) else x for whole, x in pairs]
            results = self.evaluate(params["jaxpr"], *operands[:start], *carry, *sliced)
            written = [x.value for x in sliced if isinstance(x, Cell)]
            return results[:count], (written, results[count:])

        def step(state: Any, sliced: list[Any]) -> tuple[Any, Any]:
            values, (carry, stacked) = _carrying(cells, body)(*state, sliced)
            return (values, carry), stacked

        state, stacked = lax.scan(
            step,
            (_values(cells), operands[start : start + count]),
            [x.value if isinstance(x, Cell) else x for x in slices],
            params["length"],
            params["reverse"],
        )
        return _unload(cells, state) + _unload(sliced_cells, stacked)

    def _while(self, params: dict[str, Any], operands: list[Any], cells: list[Cell]) -> list[Any]:
        start = params["cond_nconsts"]
        end = start + params["body_nconsts"]

        def running(carry: list[Any]) -> Any:
            return self.evaluate(params["cond_jaxpr"], *operands[:start], *carry)[0]

        def step(carry: list[Any]) -> list[Any]:
            goes_on = running(carry)
            following = self.evaluate(params["body_jaxpr"], *operands[start:end], *carry)
            return keep_finished(goes_on, following, carry)

        state = lax.while_loop(
            lambda state: jnp.any(_carrying(cells, running)(*state)[1]),
            lambda state: _carrying(cells, step)(*state),
            (_values(cells), operands[end:]),
        )
        return _unload(cells, state)


def retrace(rewrite: Callable[..., Any], jaxpr: Any, inputs: Sequence[Any]) -> Any:
    """The jaxpr of a function that rewrites another."""
    # This expands a library's primitives now. During the rewrite they would get its lines.
    equations(jaxpr)
    return jax.make_jaxpr(rewrite)(*inputs)


def named_call(function: Callable[..., Any], name: Any) -> Callable[..., Any]:
    """Keeps a call as an equation of its own, since that holds the caller's line."""

    def call(*operands: Any) -> Any:
        return function(*operands)

    call.__name__ = str(name)
    return jax.jit(call)


def _values(cells: Sequence[Cell]) -> list[Any]:
    return [cell.value for cell in cells]


def _unload(cells: Sequence[Cell], pair: tuple[Sequence[Any], Any]) -> Any:
    """Puts the first half of a pair into the cells, and returns the second."""
    for cell, value in zip(cells, pair[0], strict=True):
        cell.value = value
    return pair[1]


def _carrying(cells: Sequence[Cell], function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function that changes cells pure: it takes and returns their values first."""

    def pure(values: list[Any], *args: Any) -> tuple[list[Any], Any]:
        result = function(*_unload(cells, (values, args)))
        return _values(cells), result

    return pure
