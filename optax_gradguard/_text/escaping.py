"""Users' paths and names, made safe for a message."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text stays text in a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def list_paths(paths: Sequence[str], limit: int = 5) -> str:
    """Joins the first few paths for a message."""
    shown = ", ".join(printable(path) or "(root)" for path in paths[:limit])
    return shown + (f" and {len(paths) - limit} more" if len(paths) > limit else "")
