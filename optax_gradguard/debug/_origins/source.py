"""From an equation to the lines of Python that wrote it."""

import functools
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optax_gradguard._jax.jaxprs import Equation

_FRAMEWORKS = ("jax", "jaxlib", "flax", "equinox", "optax", "haiku", "jaxtyping", "chex")
_OUR_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_INSTALLED = re.compile(r"[\\/](?:site|dist)-packages[\\/]([^\\/]+)")


class Frame(NamedTuple):
    """One call in a Python stack."""

    file: str
    line: int
    function: str


def stack_of(path: Sequence[Equation]) -> list[Frame]:
    """The Python stack, outermost first, of the last of some nested equations."""
    return [frame for eqn in path for frame in reversed(list(_frames_within_trace(eqn)))]


def _frames_within_trace(eqn: Equation) -> Iterator[Frame]:
    # JAX caches traces, so the frames beyond the start of this one may be another caller's.
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        function = frame.function_name.rpartition(".")[2]
        starts_trace = function in ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")
        if starts_trace or frame.file_name.startswith(_OUR_DIRECTORY):
            return
        yield Frame(frame.file_name, frame.line_num, function)


def user_frames(stack: Sequence[Frame]) -> tuple[Frame, ...]:
    """Leaves out libraries. An installed package is the user's if the loss function is in it."""
    frames = [frame for frame in stack if not _is_framework(frame.file)]
    own = {None, _installed_package(frames[0].file)} if frames else set()
    return tuple(frame for frame in frames if _installed_package(frame.file) in own)


def library_functions(path: Sequence[Equation]) -> frozenset[str]:
    """The names of the framework functions, such as `softmax`, that an equation is part of."""
    names = [frame.function for frame in stack_of(path) if _is_framework(frame.file)]
    for outer, inner in itertools.pairwise(path):
        # A jitted library function may have left no frame, only its name.
        if "name" in outer.params and not user_frames(stack_of([inner])):
            names.append(str(outer.params["name"]))
    return frozenset(name.lstrip("_") for name in names)


def _installed_package(file: str) -> str | None:
    match = _INSTALLED.search(file)
    return match[1] if match else None


@functools.cache
def _is_framework(file: str) -> bool:
    roots = [
        root for name in _FRAMEWORKS for root in getattr(sys.modules.get(name), "__path__", ())
    ]
    if _installed_package(file) is None:
        roots += [sysconfig.get_path("stdlib"), os.path.dirname(os.__file__)]
    generated = file.startswith(("<frozen ", "<@beartype"))
    return generated or file.startswith(tuple(root + os.sep for root in roots))
