"""The values given to `set_postfix`, as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from optax_gradguard._text.escaping import printable
from optax_gradguard._text.numbers import jsonable


def check_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    """Checks a `metrics_to_show`."""
    if names is None:
        return None
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"`metrics_to_show` must be a list of names, or None; got {names!r}.")
    return tuple(names)


def chosen(metrics: Mapping[str, Any], names: Sequence[str] | None) -> Mapping[str, Any]:
    """The values with those names, whatever prefix they have."""
    if names is None:
        return metrics
    endings = tuple(f"/{name}" for name in names)
    return {key: value for key, value in metrics.items() if f"/{key}".endswith(endings)}


def describe(metrics: Mapping[str, Any]) -> str:
    """The values on one line."""
    # Significant digits, not decimals: a tiny value must not read as zero.
    pairs = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in jsonable(metrics).items()
    )
    return printable(", ".join(pairs))
