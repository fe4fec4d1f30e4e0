"""Traces a jaxpr anew, with some equations changed and each still credited to its line."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from optax_gradguard._jax.jaxprs import Equation, at_source, evaluate
from optax_gradguard._jax.nests import Loop, Sharded, Switch
from optax_gradguard._jax.primitives import equations, nest_of


@dataclasses.dataclass(eq=False)
class Cell:
    """A value that changes in place. Loops, branches and calls carry it along."""

    value: Any


class Rewriter:
    """Rebuilds calls, loops and branches around what a subclass makes of the other equations.

    Every call comes out as a plain one, without its remat or its custom derivative. So the result
    is for running, and not for differentiating.
    """

    def __init__(self, *cells: Cell) -> None:
        self._cells = cells

    def evaluate(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        return evaluate(jaxpr, inputs, self.apply, self.constant)

    def constant(self, value: Any) -> Any:
        return value

    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        own = [x for x in operands if isinstance(x, Cell)]
        cells = list(dict.fromkeys([*self._cells, *own]))
        nest = nest_of(eqn)
        if nest is None or isinstance(nest, Sharded):
            return self.apply_plain(eqn, operands)
        with at_source(eqn, nested=False):
            if isinstance(nest, Loop):
                return self._loop(nest, operands, cells)
            runs = [
                _carrying(cells, functools.partial(body.run, operands, self.evaluate))
                for body in nest.bodies
            ]
            if isinstance(nest, Switch):
                return _unload(cells, lax.switch(operands[0], runs, _values(cells)))
            call = named_call(runs[0], eqn.params.get("name", eqn.primitive.name))
            return _unload(cells, call(_values(cells)))

    def apply_plain(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        """The results of an equation that is no call, loop or branch."""
        raise NotImplementedError

    def _loop(self, loop: Loop, operands: list[Any], cells: list[Cell]) -> list[Any]:
        consts, carry, arrays = loop.split(operands)
        sliced_cells = [x for x in arrays if isinstance(x, Cell)]
        cells = [cell for cell in cells if cell not in sliced_cells]

        def body(carry: list[Any], slices: list[Any]) -> tuple[Any, Any]:
            pairs = zip(arrays, slices, strict=True)
            slices = [Cell(x) if isinstance(whole, Cell) else x for whole, x in pairs]
            results = loop.take_step([*consts, *carry, *slices], self.evaluate)
            written = [x.value for x in slices if isinstance(x, Cell)]
            return results[: loop.num_carry], written + results[loop.num_carry :]

        def step(state: Any, slices: list[Any]) -> tuple[Any, Any]:
            values, (carry, outputs) = _carrying(cells, body)(*state, slices)
            return (values, carry), outputs

        test = _carrying(cells, lambda carry: loop.proceeds([*consts, *carry], self.evaluate))
        state, stacked = loop.repeat(
            step,
            lambda state: test(*state)[1],
            (_values(cells), carry),
            [x.value if isinstance(x, Cell) else x for x in arrays],
        )
        count = len(sliced_cells)
        return _unload(cells, state) + _unload(sliced_cells, (stacked[:count], stacked[count:]))


def retrace(rewrite: Callable[[Sequence[Any]], Any], jaxpr: Any, inputs: Sequence[Any]) -> Any:
    """The jaxpr of a function that rewrites another."""
    # This expands a library's primitives now. During the rewrite they would get its lines.
    equations(jaxpr)
    return jax.make_jaxpr(rewrite)(list(inputs))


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
