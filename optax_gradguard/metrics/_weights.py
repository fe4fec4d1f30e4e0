"""Histograms of a model's parameters."""

import ast
import contextlib
import re
from typing import Any

import jax
import jax.core

from optax_gradguard._core.checks import check_count
from optax_gradguard._core.paths import contents, flatten_with_keys, has_norm
from optax_gradguard._measure.histograms import MetricsHistogram, histograms_of
from optax_gradguard._run.views.grad_stats import measure_histograms
from optax_gradguard._text.escaping import list_paths


def compute_weight_stats(
    params: Any, repattern: str | re.Pattern[str] = ".*", *, bins: int = 64
) -> dict[str, MetricsHistogram]:
    r"""Makes a histogram of each chosen leaf. Safe under `jit`, with `repattern` static.

    Args:
        params: Any pytree. Leaves that hold no floating-point numbers are left out.
        repattern: A regex, given to `re.match` with a dotted path such as `layers.0.weight`.
        bins: The number of bins.

    Returns:
        A dict with keys such as `layers/0/weight/histogram`. It is empty if no leaf matches.
        Outside `jit` the histograms are on the host, as NumPy arrays.

    Examples:
        >>> params = {"layers": [{"bias": jnp.zeros(2), "weight": jnp.ones((2, 2))}]}
        >>> list(gg.metrics.compute_weight_stats(params, r"layers\.\d+\.weight"))
        ['layers/0/weight/histogram']
    """
    bins = check_count(bins, "bins", least=1)
    try:
        regex = re.compile(repattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"`repattern` must be a regex such as '.*kernel', and static under `jit`; "
            f"got {repattern!r}: {error}. It is not a glob: write '.*' for '*'."
        ) from None
    leaves, owners = [], {}
    for keys, leaf in flatten_with_keys(params):
        names = [name for key in keys for name in _names(key)]
        leaf = contents(leaf)
        if not has_norm(leaf) or not regex.match(".".join(names)):
            continue
        name = "/".join([*names, "histogram"])
        if name in owners:
            raise ValueError(
                f"The leaves {list_paths([owners[name], ''.join(keys)])} would share the key "
                f"{name!r}. Rename one, or leave it out with `repattern`."
            )
        owners[name] = "".join(keys)
        leaves.append(leaf)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    histograms = (histograms_of if is_traced else measure_histograms)(leaves, bins)
    return dict(zip(owners, histograms, strict=True))


def _names(key: str) -> list[str]:
    """One piece of a path without its punctuation: `['a']` and `.a` both give `a`."""
    if not (key.startswith("[") and key.endswith("]")):
        return [key.removeprefix(".")]
    with contextlib.suppress(ValueError, SyntaxError):
        value = ast.literal_eval(key[1:-1])
        # The keys of a flattened Flax dict are tuples of names.
        return [*map(str, value)] if isinstance(value, tuple) else [str(value)]
    return [key[1:-1].removeprefix("<flat index ").removesuffix(">")]
