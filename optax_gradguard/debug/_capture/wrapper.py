"""`capture` and `load_capture`: the step that failed, kept for a closer look."""

import contextlib
import dataclasses
import functools
import inspect
import textwrap
import types
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from optax_gradguard._core.checks import check_count
from optax_gradguard._jax.callbacks import wait_for_calls
from optax_gradguard._jax.replay.source import short_name
from optax_gradguard._storage.captures import Capture, find_capture, read_capture
from optax_gradguard._storage.files import local_path
from optax_gradguard._text.escaping import printable
from optax_gradguard.debug._calls.arguments import argument_names
from optax_gradguard.debug._capture.calling import ERROR_REASON, StepCaller
from optax_gradguard.debug._capture.leaves import restore, unflatten_tied
from optax_gradguard.debug._capture.pending import settle_all
from optax_gradguard.debug._capture.saving import Saver, summarise
from optax_gradguard.debug._origins.hints import BAD_INPUT, FROM_OUTSIDE
from optax_gradguard.debug._origins.origin import NanOrigin
from optax_gradguard.debug._origins.step import find_step_origin

_P = ParamSpec("_P")
_R = TypeVar("_R")


class CapturedStep(Generic[_P, _R]):
    """What `capture` returns. Call it as you would call the step."""

    def __init__(self, step_fn: Callable[_P, _R], saver: Saver) -> None:
        # Its signature lets `jax.jit` find `static_argnames` and `donate_argnames`.
        functools.update_wrapper(self, step_fn, updated=())
        self._caller = StepCaller(step_fn, saver)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self._caller.call(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Takes `self` as a method does, if the step would."""
        step_fn = self._caller.step_fn
        binds = hasattr(type(step_fn), "__get__") and not inspect.ismethod(step_fn)
        return types.MethodType(self, instance) if binds and instance is not None else self

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that this wrapper has saved, in order. It waits for running steps."""
        self._caller.pending.settle()
        wait_for_calls()
        return tuple(self._caller.saver.files.paths)

    def explain(self, index: int = 0) -> NanOrigin | None:
        """Runs `find_step_origin` on a step that this wrapper has saved.

        Args:
            index: Which of its captures, from 0.

        Returns:
            A `NanOrigin` to print. If the step has no NaN to trace, as when a finite spike was
            skipped, its `file` and `line` are `None` and its `hint` says what happened. If no
            step has failed, the result is `None`, with a warning.

        Raises:
            IndexError: If there are captures, but none with this `index`.
        """
        index = check_count(index, "index", least=0)
        paths, saver = self.paths, self._caller.saver
        if not paths and saver.first_failure:
            return _NoOrigin(f"A step failed, but could not be saved ({saver.first_failure}).")
        if not paths and saver.why_unwatched:
            return _NoOrigin(f"The step could not be watched. {saver.why_unwatched}")
        if not paths:
            warnings.warn(self._why_nothing(), stacklevel=2)
            return None
        if index >= len(paths):
            raise IndexError(
                f"`index` must be below {len(paths)}, the captures so far; got {index}."
            )

        saved, (argument_types, layout) = read_capture(paths[index]), saver.saved[index].call
        file = short_name(str(paths[index]))
        what = f"{_which_step(saved)} was saved as {file} for {summarise(saved.reasons)}."
        if jax.process_count() > 1:
            return _NoOrigin(f"{what} {_IN_ONE_PROCESS}")
        like = unflatten_tied(layout.structure, argument_types.like, layout.ties)
        args = restore(saved, like, str(paths[index]))
        has_raised = saved.reasons[0].startswith(ERROR_REASON)
        try:
            origin = _find_origin(self._caller.step_fn, args, layout.has_keywords)
        except Exception as error:
            if isinstance(error, NameError) and "unbound axis name" in str(error):
                return _NoOrigin(f"{what} {_NEEDS_THE_OTHERS}")
            if not has_raised:
                advice = _MUST_BE_TRACED if isinstance(error, jax.errors.JAXTypeError) else ""
                error.add_note(f"{what} {advice}")
                raise
            origin = None
        first_harm = next((i for i, x in enumerate(saver.saved) if x.is_harm), 0)
        if first_harm > index:
            what += f" `explain({first_harm})` takes the first step that did harm."
        elif index + 1 < len(paths):
            what += f" `explain({index + 1})` takes the next capture."
        if origin is None:
            only_skipped = all(reason.startswith("a skip") for reason in saved.reasons)
            why = _NO_NAN_BEFORE_ERROR if has_raised else _NOT_AGAIN
            return _NoOrigin(f"{what} {_FINITE_SKIP if only_skipped else why}")
        hint = origin.hint if index else origin.hint.replace(BAD_INPUT, FROM_OUTSIDE)
        member = (*saved.member, *origin.member)
        return dataclasses.replace(origin, member=member, hint=f"{hint} {what}")

    def _why_nothing(self) -> str:
        if not self._caller.calls:
            return "There is no capture to explain: the function from `capture` was never called."
        if jax.process_index():
            return "There is no capture to explain here. The mesh's first device saves for all."
        return (
            "There is no capture to explain: no step of this wrapper was skipped or returned a "
            "new NaN or Inf. To read the captures of an earlier run, use `load_capture`."
        )


def capture(
    step_fn: Callable[_P, _R], directory: str | PathLike[str], *, limit: int = 3
) -> CapturedStep[_P, _R]:
    """Wraps a training step, to save its arguments when it is skipped or returns a new NaN or Inf.

    Call the result in place of `step_fn`: from a Python loop, or under `jit`, `lax.scan` or `vmap`.
    What is saved is the arguments as they went in, even if the step donates or changes them. A
    save that fails gives a warning, and never stops the training. A step that raises is saved too,
    if it was called from Python, and its error goes on.

    Args:
        step_fn: Any function of pytrees. A skip is seen if the guard's state is among its results,
            or in an argument that it changes in place.
        directory: Where the files go. It is made at the first save. Earlier runs' files stay.
        limit: How many captures this wrapper keeps. Those of earlier runs do not count. A new kind
            of failure is always saved: in place of a repeat, or else as one of up to ten more.

    Returns:
        A function that does what `step_fn` does. Its `explain()` gives the origin of the first
        capture's NaN, and its `paths` are the files.

    Examples:
        >>> def step(weight, x):
        ...     return weight - 0.1 * jnp.log(x)
        >>> captured, weight = gg.capture(jax.jit(step), "captures"), jnp.ones(())
        >>> for x in jnp.array([2.0, -1.0, 3.0]):
        ...     weight = captured(weight, x)
        >>> origin = captured.explain()
        >>> origin.primitive, origin.operands, len(captured.paths)
        ('log', (-1.0,), 1)
    """
    if not callable(step_fn):
        raise TypeError(
            f"`step_fn` must be callable, got {type(step_fn).__name__}. Pass the function itself, "
            'as in capture(train_step, "captures").'
        )
    place = local_path(directory, "directory").absolute()
    if place.is_file():
        raise NotADirectoryError(f"`directory` must be a folder; {str(place)!r} is a file.")
    return CapturedStep(step_fn, Saver(place, check_count(limit, "limit", least=1)))


def load_capture(directory: str | PathLike[str], like: Any, *, index: int = 0) -> tuple[Any, ...]:
    """Gives back the arguments of a step that `capture` saved, in this process or another.

    Args:
        directory: What `capture` was given, for the latest run that saved anything there. Or the
            path of one file.
        like: A tuple of arguments for the step, with any keyword arguments in one dict at its end.
            It gives the structure, the shardings, and any leaf that is no array, number or
            string. Its arrays are not read: they may be donated, or `jax.ShapeDtypeStruct`s.
        index: Which capture of that run, from 0.

    Returns:
        A tuple like `like`, with the saved values.

    Raises:
        FileNotFoundError: If there is no such capture.
        ValueError: If `like` does not match, with every path that differs; or if the file is
            damaged, or from a newer release.

    Examples:
        >>> _ = gg.capture(jnp.divide, "divisions")(jnp.array([1.0, 2.0]), 0.0)
        >>> x, y = gg.load_capture("divisions", like=(jnp.zeros(2), 1.0))
        >>> x.tolist(), y
        ([1.0, 2.0], 0.0)
    """
    place, index = local_path(directory, "directory"), check_count(index, "index", least=0)
    if not isinstance(like, tuple | list) or hasattr(like, "_fields"):
        raise TypeError(
            f"`like` must be a tuple of the step's arguments, got {type(like).__name__}. For a "
            "step with one argument, pass `like=(state,)`."
        )
    settle_all()
    wait_for_calls()
    path = find_capture(place, index)
    saved = read_capture(path)
    args = restore(saved, tuple(like), str(path))
    if saved.device:
        warnings.warn(
            f"{printable(str(path))} holds only what device {list(saved.device)} saw inside "
            "`shard_map` or `pmap`. For whole arrays, put `capture` around the mapped function.",
            stacklevel=2,
        )
    return args


_FINITE_SKIP = (
    "Run again, it makes no NaN or Inf, so it was skipped for finite gradients, such as a spike. "
    "To name the examples behind them, pass the params and the batch from `load_capture` to "
    "`find_bad_examples`."
)
_NOT_AGAIN = (
    "Run again, it computes no NaN or Inf. It may return one as a placeholder or a mask, which "
    "is no fault. Otherwise it may read something that is not among its arguments, or round "
    "differently when it is compiled alone."
)
_NO_NAN_BEFORE_ERROR = (
    "Run again, it shows no NaN or Inf to trace. To look into the error, call the step with the "
    "arguments from `load_capture`."
)
_MUST_BE_TRACED = (
    "To explain it, pass the arguments from `load_capture` to `find_step_origin`, with only the "
    "part of the step that `jax.jit` can compile."
)
_IN_ONE_PROCESS = (
    "One of several processes cannot run it again alone. In a single process, pass the arguments "
    "from `load_capture` to `find_step_origin`."
)
_NEEDS_THE_OTHERS = (
    "It cannot run again alone, because it uses a collective across `vmap`, `shard_map` or "
    "`pmap`. Put `capture` around the mapped function instead."
)


class _NoOrigin(NanOrigin):
    """A step that failed, with no line to show for it."""

    def __init__(self, hint: str) -> None:
        super().__init__(phase="update", hint=printable(hint))

    def __str__(self) -> str:
        return textwrap.fill(self.hint, 88, break_long_words=False, break_on_hyphens=False)


def _which_step(saved: Capture) -> str:
    which = "The step" if saved.call is None else f"Call {saved.call}"
    if saved.member:
        which += f" of `vmap` member {', '.join(map(str, saved.member))}"
    if saved.device:
        which += f", as device {list(saved.device)} saw it,"
    return which


def _find_origin(step_fn: Callable[..., Any], args: Any, has_keywords: bool) -> NanOrigin | None:
    if not has_keywords:
        return find_step_origin(step_fn, *args)
    *positional, keywords = args

    def by_position(*values: Any) -> Any:
        named = dict(zip(keywords, values[len(positional) :], strict=True))
        return step_fn(*values[: len(positional)], **named)

    # An origin calls each argument by its name.
    names = [*argument_names(step_fn, len(positional)), *keywords]
    with contextlib.suppress(ValueError):
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        by_position.__dict__["__signature__"] = inspect.Signature(parameters)
    return find_step_origin(by_position, *positional, *keywords.values())
