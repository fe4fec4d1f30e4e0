"""The values given to `set_postfix`, as text and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from optax_gradguard._text.escaping import printable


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


def plain(value: Any) -> Any:
    """A value in the types that strict JSON has."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    return value if value is None or isinstance(value, int) else str(value)


def describe(metrics: Mapping[str, Any]) -> str:
    """The values on one line."""
    # Significant digits, not decimals: a tiny value must not read as zero.
    pairs = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in plain(metrics).items()
    )
    return printable(", ".join(pairs))
