"""Names for leaves that every experiment logger accepts.

MLflow is the strictest: it takes few characters, at most 250 of them, and may use a key as a file
name on a disk that ignores case.
"""

import collections
import functools
import hashlib
import re

_WORD = re.compile(r"[A-Za-z0-9_-]+")
_LONGEST_NAME = 160
_LONGEST_PREFIX = 64


@functools.lru_cache(maxsize=16)
def scalar_names(paths: tuple[str, ...]) -> dict[str, str]:
    """Gives each path a distinct name: `['blocks'][0].weight` becomes `blocks.0.weight`."""
    names = {path: ".".join(_WORD.findall(path)) or "root" for path in paths}
    uses = collections.Counter(name.lower() for name in names.values())
    for path, name in names.items():
        if uses[name.lower()] > 1 or len(name) > _LONGEST_NAME:
            digest = hashlib.sha256(path.encode(errors="backslashreplace")).hexdigest()[:12]
            names[path] = f"{name[-_LONGEST_NAME:].lstrip('.')}-{digest}"
    return names


def scalar_prefix(prefix: str) -> str:
    """Checks a prefix, and ends it with a slash unless it is empty."""
    if prefix == "":
        return ""
    part = rf"{_WORD.pattern}(\.{_WORD.pattern})*"
    is_valid = isinstance(prefix, str) and re.fullmatch(rf"{part}(/{part})*/?", prefix)
    if not is_valid or len(prefix) > _LONGEST_PREFIX:
        raise ValueError(
            f"`prefix` may hold up to {_LONGEST_PREFIX} letters, digits, '_' and '-', with single "
            f"dots or slashes between them, as in 'train/grad'; got {prefix!r}."
        )
    return prefix.rstrip("/") + "/"


def subject_prefix(prefix: str, signal: str) -> str:
    """What the keys of a signal start with: such as `update/`, in place of the default `grad/`."""
    if signal == "gradient":
        return prefix
    return f"{'' if prefix == 'grad/' else prefix}{signal}/"
