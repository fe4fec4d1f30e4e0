"""The one matcher behind every argument that takes a pattern."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from optax_gradguard._text.escaping import list_paths

Pattern = str | re.Pattern[str] | Sequence[str | re.Pattern[str]]
"""A glob over the whole path, a compiled regex (`search`), or a list of either."""

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*" """.strip()
_ANY_KEY = rf"""\[(?:{_QUOTED}|[^\]'"])*\]"""
_TOKEN = re.compile(
    rf"""
      (?P<any_key> \[\*\] )
    | (?P<index>   \[ (?: -?\d+ | <flat\ index\ \d+> ) \] )
    | (?P<key>     \[ (?: {_QUOTED} ) \] )
    | (?P<wild>    \*+ | \? | \[ !?+ \]?+ [^\]]* \] )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


def _translate(token: re.Match[str]) -> str:
    text = token.group()
    match token.lastgroup:
        case "any_key":
            return _ANY_KEY
        case "key":
            # A key may hold wildcards, or characters that only look like them.
            return rf"\[(?:{re.escape(text[1:-1])}|{_TOKEN.sub(_translate, text[1:-1])})\]"
        case "wild":
            anchored = fnmatch.translate(text)
            return anchored[: anchored.rindex(")") + 1]
        case _:
            return re.escape(text)


@functools.lru_cache(maxsize=256)
def _compile_glob(glob: str) -> re.Pattern[str]:
    return re.compile(rf"\A(?:{re.escape(glob)}|{_TOKEN.sub(_translate, glob)})\Z")


def is_pattern(value: Any) -> bool:
    """Whether `value` is a glob, a compiled regex, or a list of those."""
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | re.Pattern) for item in items)


def alternatives(pattern: Pattern, argument: str = "pattern") -> list[str | re.Pattern[str]]:
    """Lists the globs and regexes of a pattern, or raises a `TypeError` naming `argument`."""
    if not is_pattern(pattern):
        raise TypeError(
            f"`{argument}` takes a glob such as '*bias*', a compiled regex, or a list of those; "
            f"got {pattern!r}."
        )
    return [pattern] if isinstance(pattern, str | re.Pattern) else list(pattern)


def matcher(pattern: Pattern, stacked: Container[str] = ()) -> Callable[[str], bool]:
    """Compiles a pattern to a test of paths.

    Args:
        pattern: What to look for.
        stacked: The paths that are rows of a stacked leaf. They also match through that leaf.
    """
    regexes = [_compile_glob(p) if isinstance(p, str) else p for p in alternatives(pattern)]

    def matches(path: str) -> bool:
        names = (path, path[: path.rindex("[")]) if path in stacked else (path,)
        return any(regex.search(name) for regex in regexes for name in names)

    return matches


def require_matches(
    pattern: Pattern, paths: Sequence[str], argument: str, stacked: Container[str] = ()
) -> None:
    """Raises, with the closest paths, if any part of `pattern` matches none of `paths`."""
    if not paths:
        return
    for part in alternatives(pattern, argument) or [[]]:
        if any(map(matcher(part, stacked), paths)):
            continue
        text = part.pattern if isinstance(part, re.Pattern) else str(part)
        closest = difflib.get_close_matches(text.replace("*", ""), paths, n=3, cutoff=0)
        raise ValueError(
            f"The pattern {part!r} in `{argument}` matches no leaf. The closest paths are "
            f"{list_paths(closest)}. A glob must cover the whole path: try '*name*'."
        )
