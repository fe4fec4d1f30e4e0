"""From an equation to the lines of Python that wrote it."""

import functools
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

from optax_gradguard._jax import jaxprs
from optax_gradguard._jax.jaxprs import Equation

Author = Literal["jax", "python", "ours", "framework", "library", "user"]
"""Whose code a file is. A library is any other installed package."""

_FRAMEWORKS = ("flax", "equinox", "optax", "haiku", "jaxtyping", "chex")
_PACKAGE = os.path.dirname(os.path.dirname(jaxprs.__file__))
# The code that traces a user's function, or its equations anew. A stack is cut off there.
_TRACERS = "_jax/jaxprs.py", "_jax/nests.py", "_jax/replay/", "debug/_calls/", "debug/_origins/"
_TRACER_PATHS = tuple(os.path.join(_PACKAGE, *part.split("/")) for part in _TRACERS)
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/](([^\\/]+).*)")
_JAX_FUNCTIONS = re.compile(r"[\\/]jax[\\/](.*[\\/])?(numpy|scipy|nn|random|ode|solves)\b")
_MACHINERY = ("jax", "python")
_TRACING = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic", "trace_to_jaxpr_nocache")


class Frame(NamedTuple):
    """One call in a Python stack."""

    file: str
    line: int
    function: str


def stack_of(path: Sequence[Equation]) -> list[Frame]:
    """The Python stack, outermost first, of the last of some nested equations."""
    return [
        Frame(code.co_filename, _line_at(code, offset), code.co_name)
        for eqn in path
        for code, offset in _calls(eqn)
    ]


def _calls(eqn: Equation) -> list[tuple[CodeType, int]]:
    """The code of each call in an equation's stack, outermost first, with the offset in it."""

    def is_within_trace(call: tuple[CodeType, int]) -> bool:
        # JAX caches traces, so the frames beyond the start of this one may be another caller's.
        code = call[0]
        return code.co_name not in _TRACING and not code.co_filename.startswith(_TRACER_PATHS)

    traceback = eqn.source_info.traceback
    calls = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return list(itertools.takewhile(is_within_trace, calls))[::-1]


@functools.lru_cache(maxsize=4096)
def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def without_borrowed_stacks(jaxpr: Any) -> Any:
    """A jaxpr in which no function of JAX has the stack of another program.

    While JAX applies a rule to an equation, it credits all that it traces to that equation's line.
    It caches those traces. So a later `jnp.where`, anywhere, can come with that line inside it.
    """
    if not any(map(_has_borrowed_stack, jaxprs.walk(jaxpr))):
        return jaxpr

    def clear(inner: Any) -> Any:
        is_borrowed, eqns = _has_borrowed_stack(inner), []
        for eqn in map(jaxprs.without_line, inner.eqns) if is_borrowed else inner.eqns:
            params = {key: jaxprs.map_jaxprs(clear, x) for key, x in eqn.params.items()}
            eqns.append(eqn.replace(params=params))
        return inner.replace(eqns=eqns)

    return jaxprs.map_jaxprs(clear, jaxpr)


def _has_borrowed_stack(jaxpr: Any) -> bool:
    """Whether a function of JAX has one stack for all its equations, and is not on it itself."""
    # JAX's solvers are left out: they run the user's own equations, each under its own stack.
    about = jaxpr.debug_info
    match = _JAX_FUNCTIONS.search(about.func_filename or "")
    if about.traced_for != "jit" or not match or match[2] in ("ode", "solves"):
        return False
    stacks = {tuple(stack_of([eqn])) for eqn in jaxpr.eqns}
    functions = {frame.function for stack in stacks for frame in stack}
    return len(stacks) == 1 and bool(functions) and about.func_name not in functions


def user_frames(stack: Sequence[Frame]) -> tuple[Frame, ...]:
    """Leaves out libraries. If all the code is installed, the outermost package is the user's."""
    if own := tuple(frame for frame in stack if author(frame.file) == "user"):
        return own
    installed = [frame for frame in stack if author(frame.file) == "library"]
    return tuple(f for f in installed if _package(f.file) == _package(installed[0].file))


def beneath_user(stack: Sequence[Frame]) -> Sequence[Frame]:
    """The calls that the user's innermost line led to."""
    own = user_frames(stack)[-1:]
    return list(itertools.takewhile(lambda frame: frame not in own, reversed(stack)))[::-1]


def library_frames(stack: Sequence[Frame]) -> tuple[Frame, ...]:
    """The calls beneath the user's line, down to the last in a library, or else in a framework."""
    frames = [f for f in beneath_user(stack) if author(f.file) in ("library", "framework")]
    libraries = tuple(frame for frame in frames if author(frame.file) == "library")
    return libraries or tuple(frames)


def is_users_own(path: Sequence[Equation]) -> bool:
    """Whether the user asked for a loop or a custom rule, and no library for its own ends."""
    files = [frame.file for frame in beneath_user(stack_of(path))]
    in_library = any(author(f) in ("library", "ours") or is_in_package(f, "optax") for f in files)
    return not in_library and not jax_functions(path)


def is_in_own_backward_rule(stack: Sequence[Frame]) -> bool:
    """Whether a stack shows JAX calling the user's backward rule, as it does from JAX 0.12.2."""
    calls = [f for f in stack if f.function == "_flatten_bwd" or author(f.file) not in _MACHINERY]
    pairs = itertools.pairwise(calls)
    return any(a.function == "_flatten_bwd" and author(b.file) == "user" for a, b in pairs)


def library_functions(path: Sequence[Equation]) -> frozenset[str]:
    """The names of the framework functions, such as `softmax`, that an equation is part of."""
    names = [f.function for f in stack_of(path) if author(f.file) in ("jax", "framework")]
    return frozenset(name.lstrip("_") for name in (*names, *_jitted_library_calls(path)))


def jax_functions(path: Sequence[Equation]) -> frozenset[str]:
    """The functions of `jax.numpy`, `jax.scipy` and their like that an equation is written in."""
    below = itertools.takewhile(lambda f: author(f.file) in _MACHINERY, reversed(stack_of(path)))
    names = [frame.function for frame in below if _JAX_FUNCTIONS.search(frame.file)]
    for outer, inner in reversed(list(itertools.pairwise(path))):
        if writer_of([inner]) is not None:
            break
        names += [str(outer.params["name"])] if "name" in outer.params else []
    return frozenset(name.lstrip("_") for name in names)


def _jitted_library_calls(path: Sequence[Equation]) -> Iterator[str]:
    for outer, inner in itertools.pairwise(path):
        # A jitted library function may have left no frame, only its name.
        if "name" in outer.params and not user_frames(stack_of([inner])):
            yield str(outer.params["name"])


def writer_of(path: Sequence[Equation]) -> Frame | None:
    """The innermost call that is not JAX's own."""
    frames = (f for f in reversed(stack_of(path)) if author(f.file) not in _MACHINERY)
    return next(frames, None)


def is_ours(path: Sequence[Equation]) -> bool:
    """Whether one of this package's transformations computes an equation."""
    frame = writer_of(path)
    return frame is not None and author(frame.file) == "ours"


def begins_in_our_code(eqn: Equation) -> bool:
    """Whether a guard traced an equation by itself, which cuts the user's calls off its stack."""
    authors = (author(code.co_filename) for code, _ in _calls(eqn))
    return next((name for name in authors if name not in _MACHINERY), None) == "ours"


def place_of(path: Sequence[Equation]) -> Hashable:
    """The one call of a JAX operation that an equation stems from. Its derivatives share it."""
    place: list[tuple[CodeType, int]] = []
    for eqn in reversed(path):
        calls = _calls(eqn)
        outside = [
            i for i, (code, _) in enumerate(calls) if author(code.co_filename) not in _MACHINERY
        ]
        # What follows `bind` is the machinery of whichever transformation made the equation.
        inside = calls[outside[-1] if outside else 0 :]
        place += itertools.takewhile(lambda call: call[0].co_name != "bind", inside)
        if outside:
            break
    return tuple((code.co_filename, code.co_firstlineno, offset) for code, offset in place)


def short_name(file: str) -> str:
    """A file's path from the working directory, or from where it is installed."""
    match = _INSTALLED.match(file)
    return match[1] if match else file.removeprefix(os.getcwd() + os.sep)


def is_in_package(file: str, name: str) -> bool:
    roots = getattr(sys.modules.get(name), "__path__", ())
    return file.startswith(tuple(root + os.sep for root in roots))


def _package(file: str) -> str | None:
    match = _INSTALLED.match(file)
    return match[2] if match else None


@functools.cache
def author(file: str) -> Author:
    if is_in_package(file, "jax") or is_in_package(file, "jaxlib"):
        return "jax"
    if is_in_package(file, "optax_gradguard"):
        return "ours"
    if any(is_in_package(file, name) for name in _FRAMEWORKS):
        return "framework"
    if _package(file) is not None:
        return "library"
    standard = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep)
    return "python" if file.startswith((*standard, "<frozen ", "<@beartype")) else "user"


def calling_frame() -> Frame:
    """The line that called this package."""
    frame = sys._getframe(1)
    while frame.f_back and author(frame.f_code.co_filename) == "ours":
        frame = frame.f_back
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def is_inside_jax_function(select: Sequence[Equation]) -> bool:
    """Whether a select is part of a function such as `jnp.var`, and not one that was asked for."""
    return bool(jax_functions(select) - {"where", "select", "piecewise"})
