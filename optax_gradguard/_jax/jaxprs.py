"""The one walker and evaluator of jaxprs, for every supported JAX.

`jax.extend` makes no promise between releases. It is imported only where it is used, so that a
change in it cannot keep this package from being imported.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax.extend.core import JaxprEqn as Equation
else:
    Equation = Any

Apply = Callable[[Equation, list[Any]], Sequence[Any]]
"""Gives the results of an equation, from its operands."""


def opened(jaxpr: Any) -> Any:
    """A jaxpr without its constants. Newer JAX has one type for both forms."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_literal(atom: Any) -> bool:
    """Whether an operand of an equation is a constant, and not a variable."""
    from jax.extend.core import Literal

    return isinstance(atom, Literal)


def jaxprs_in(value: Any) -> Iterator[Any]:
    """The jaxprs that a value is or holds, such as the parameters of an equation."""
    if isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from jaxprs_in(item)
    elif hasattr(opened(value), "eqns"):
        yield opened(value)


def map_jaxprs(function: Callable[[Any], Any], value: Any) -> Any:
    """Copies a jaxpr, or a plain tuple that holds some, with `function` applied to each."""
    if type(value) is tuple:
        return tuple(map_jaxprs(function, item) for item in value)
    inner = opened(value)
    if not hasattr(inner, "eqns") or not hasattr(value, "replace"):
        return value
    return function(inner) if inner is value else value.replace(jaxpr=function(inner))


def walk(jaxpr: Any) -> Iterator[Any]:
    """Yields a jaxpr, and those within its equations at any depth, each of them once."""
    pending, seen = [opened(jaxpr)], set()
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            pending += [inner for eqn in current.eqns for inner in jaxprs_in(eqn.params)]


def at_source(eqn: Equation, *, nested: bool) -> contextlib.AbstractContextManager[Any]:
    """Credits new equations to this one's line and scopes, `nested` in the present ones or not."""
    from jax.extend import source_info_util

    scopes = eqn.source_info.name_stack
    if nested:
        scopes = source_info_util.current_name_stack() + scopes
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)


def scopes_of(path: Sequence[Equation]) -> str:
    """The named scopes and transformations around the last of some nested equations."""
    return "/".join(str(eqn.source_info.name_stack) for eqn in path)


def with_scope(eqn: Equation, name: str) -> Equation:
    """Copies an equation, with `name` as its only scope."""
    from jax.extend import source_info_util

    scopes = source_info_util.new_name_stack(name)
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=scopes))


def without_line(eqn: Equation) -> Equation:
    """Copies an equation, with its scopes but no Python stack."""
    from jax.extend import source_info_util

    blank = source_info_util.new_source_info()
    return eqn.replace(source_info=blank.replace(name_stack=eqn.source_info.name_stack))


def run_equation(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation to values, keeping its source line and named scopes."""
    bound: Any = eqn.primitive.get_bind_params(eqn.params)
    # Older JAX returns an equation's sub-functions apart from its parameters.
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    with at_source(eqn, nested=True), eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def evaluate(
    jaxpr: Any,
    inputs: Sequence[Any],
    apply: Apply = run_equation,
    convert: Callable[[Any], Any] = lambda value: value,
    constants: Sequence[Any] | None = None,
) -> list[Any]:
    """Goes through the equations of a jaxpr in order, and returns its outputs.

    Args:
        jaxpr: With or without constants.
        inputs: One for each of its inputs. They need not be arrays, if `apply` takes them.
        apply: Gives the results of each equation.
        convert: Turns each constant and literal into what `apply` takes.
        constants: To use in place of its own.
    """
    body = opened(jaxpr)
    given = map(convert, getattr(jaxpr, "consts", ()) if constants is None else constants)
    values = dict(zip([*body.constvars, *body.invars], [*given, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return convert(atom.val) if is_literal(atom) else values[atom]

    for eqn in body.eqns:
        values.update(zip(eqn.outvars, apply(eqn, [*map(read, eqn.invars)]), strict=True))
    return [*map(read, body.outvars)]
