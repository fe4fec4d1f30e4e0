"""How an origin prints: a headline, the lines around the one at fault, and labelled facts."""

import linecache
import textwrap
from collections.abc import Sequence
from typing import Any

from optax_gradguard._jax.replay.source import Frame, library_frames, short_name, user_frames
from optax_gradguard._text.escaping import printable

# With these columns, lines of context and items to a list, an origin fits a screen of 24 lines.
_WIDTH = 88
_CONTEXT = 2
MAX_LISTED = 4

Fact = tuple[str, str]
"""A label and its text."""


def render(headline: str, file: str | None, line: int | None, facts: Sequence[Fact]) -> str:
    """The whole text, in which no path or line of source can steer a terminal."""
    lines = [headline, *_listing(file, line), ""]
    for label, text in facts:
        head = f"  {label:<11}"
        lines += textwrap.wrap(
            printable(text),
            _WIDTH,
            initial_indent=head,
            subsequent_indent=" " * len(head),
            break_on_hyphens=False,
            break_long_words=False,
        )
    return "\n".join(map(printable, lines))


def _listing(file: str | None, line: int | None) -> list[str]:
    if file is None or line is None or not linecache.getline(file, line).strip():
        return []
    numbers = range(max(line - _CONTEXT, 1), line + _CONTEXT + 1)
    texts = [linecache.getline(file, number).rstrip().expandtabs(4) for number in numbers]
    texts = textwrap.dedent("\n".join(texts)).rstrip().split("\n")
    return [""] + [
        f"  {'>' if number == line else ' '} {number:>4} | {shorten(text)}".rstrip()
        for number, text in zip(numbers, texts, strict=False)
    ]


def inside(frames: Sequence[Frame]) -> list[Fact]:
    """The place and the text of a library's innermost line, if there is one."""
    if not frames:
        return []
    file, line, _ = frames[-1]
    return [("inside", where(frames[-1])), ("", shorten(linecache.getline(file, line).strip()))]


def called_by(frames: Sequence[Frame]) -> list[Fact]:
    """The calls that led to the last frame, innermost first."""
    callers = few([where(frame) for frame in reversed(frames[:-1])])
    return list(zip(["called by", *[""] * len(callers)], callers, strict=False))


def place_fields(stack: Sequence[Frame], caller: Frame) -> dict[str, Any]:
    """The fields in which an origin says where it is, given the stack of its operation."""
    # Where the function is itself a framework's, the user's only line is the `caller` of ours.
    frames = user_frames(stack) or (caller,)
    file, line, _ = frames[-1]
    return {
        "file": file,
        "line": line,
        "source": linecache.getline(file, line).strip(),
        "frames": frames,
        "library_frames": library_frames(stack),
    }


def where(frame: Frame) -> str:
    return f"{short_name(frame.file)}:{frame.line} in {frame.function}"


def few(items: list[str]) -> list[str]:
    if len(items) <= MAX_LISTED:
        return items
    return [*items[: MAX_LISTED - 1], f"and {len(items) - MAX_LISTED + 1} more"]


def shorten(text: str) -> str:
    return text if len(text) <= 100 else text[:97] + "..."
