"""The histogram of an array, as a value that can be returned from `jit` and stored."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_gradguard._core.checks import check_count
from optax_gradguard._jax.devices import with_auto_axes
from optax_gradguard._measure.binning import Binned, bin_arrays
from optax_gradguard._text.numbers import jsonable

Array = jax.Array | np.ndarray

_REQUIRED = ("bin_counts", "bin_edges", "size", "min", "max", "sum", "sum_squares")
_COUNTS = ("bin_counts", "size", "nonfinite")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MetricsHistogram:
    """The distribution of an array's elements. A pytree, so `jit` and `vmap` can return it.

    All but `nonfinite` describes the finite elements, and is 0 if there are none.

    Attributes:
        bin_counts: The exact count of each bin. A bin holds its left edge, and the last both.
        bin_edges: One more than there are bins, increasing.
        size: The number of finite elements, which is the sum of `bin_counts`.
        min: The least of them.
        max: The greatest.
        sum: Their sum.
        sum_squares: The sum of their squares.
        nonfinite: The number of elements that are NaN or Inf.
        moments: The mean and standard deviation, measured apart because the sums can cancel or
            overflow. If None, they are worked out from the sums.

    Examples:
        >>> values = jnp.array([1.0, 2.0, 3.0, jnp.nan])
        >>> histogram = gg.metrics.MetricsHistogram.from_array(values, bins=2)
        >>> histogram.numpy_histogram()
        (array([1, 2]), array([1., 2., 3.]))
        >>> float(histogram.mean), int(histogram.nonfinite)
        (2.0, 1)
    """

    bin_counts: Array
    bin_edges: Array
    size: Array | int
    min: Array | float
    max: Array | float
    sum: Array | float
    sum_squares: Array | float
    nonfinite: Array | int = 0
    moments: Array | None = None

    @classmethod
    def from_array(cls, arr: Any, bins: int = 64) -> "MetricsHistogram":
        """Counts the elements in equal bins, from the least to the greatest. Safe under `jit`.

        Args:
            arr: An array of any shape and numeric type. Complex numbers count as magnitudes.
            bins: The number of bins, as a Python int.
        """
        bins = check_count(bins, "bins", least=1)
        if isinstance(arr, np.ndarray) and arr.dtype.kind in "iu":
            # Without x64, JAX would wrap large integers around.
            arr = arr.astype(np.float64)
        try:
            values = jnp.asarray(arr)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"`arr` must be an array of numbers; got a {type(arr).__name__}. "
                "For a pytree, use `compute_weight_stats`."
            ) from error
        return histograms_of([values], bins)[0]

    @property
    def mean(self) -> Any:
        """The mean of the finite elements."""
        return self._per_element(self.sum) if self.moments is None else self.moments[..., 0]

    @property
    def variance(self) -> Any:
        """Their variance, as `numpy.var` defines it."""
        if self.moments is None:
            return jnp.maximum(self._per_element(self.sum_squares) - self.mean**2, 0)
        return self.std**2

    @property
    def std(self) -> Any:
        """Their standard deviation."""
        return jnp.sqrt(self.variance) if self.moments is None else self.moments[..., 1]

    def numpy_histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The counts and edges on the host, as `numpy.histogram` returns them."""
        return np.array(self.bin_counts, np.int64), np.array(self.bin_edges, np.float64)

    def replace(self, **changes: Any) -> "MetricsHistogram":
        """A copy with some fields changed. New sums or a new size also decide `mean` and `std`."""
        if changes.keys() & {"size", "sum", "sum_squares"}:
            changes.setdefault("moments", None)
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """The fields as Python numbers and lists."""
        return {name: np.asarray(x).tolist() for name, x in jax.device_get(vars(self)).items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "MetricsHistogram":
        """Reads what `to_dict` made, into NumPy arrays."""
        if not isinstance(data, Mapping):
            raise TypeError(f"`data` must be a dict made by `to_dict`; got {type(data).__name__}.")
        known = [field.name for field in dataclasses.fields(cls)]
        missing = [name for name in _REQUIRED if data.get(name) is None]
        unknown = [name for name in data if name not in known]
        if missing or unknown:
            fault = f"lacks {missing}" if missing else f"has the unknown keys {unknown}"
            raise ValueError(f"`data` {fault}. Pass a dict made by `to_dict`.")
        fields: Any = {name: _read(name, x) for name, x in data.items() if x is not None}
        *batch, bins = fields["bin_counts"].shape or (0,)
        last_axes = {"bin_counts": [bins], "bin_edges": [bins + 1], "moments": [2]}
        for name, array in fields.items():
            if array.shape != (shape := (*batch, *last_axes.get(name, []))):
                raise ValueError(f"`{name}` must have shape {shape}; got {array.shape}.")
        return cls(**fields)

    def to_json(self) -> str:
        """The fields as strict JSON. A sum that overflowed becomes the string `"Infinity"`."""
        return json.dumps(jsonable(self.to_dict()))

    @classmethod
    def from_json(cls, text: str | bytes) -> "MetricsHistogram":
        """Reads what `to_json` made."""
        return cls.from_dict(json.loads(text))

    def _per_element(self, total: Any) -> jax.Array:
        total = jnp.asarray(total, float)
        return total / jnp.maximum(jnp.asarray(self.size, float), 1)


def unpack(binned: Binned) -> MetricsHistogram:
    """Names the parts of one histogram's arrays, on the device or on the host."""
    counts, edges, summary = binned
    return MetricsHistogram(
        bin_counts=counts[:-1],
        bin_edges=edges,
        size=counts[:-1].sum(),
        min=summary[0],
        max=summary[1],
        sum=summary[2],
        sum_squares=summary[3],
        nonfinite=counts[-1],
        moments=summary[4:],
    )


@functools.partial(jax.jit, static_argnames="bins")
def histograms_of(arrays: list[jax.Array], bins: int) -> list[MetricsHistogram]:
    """One histogram for each array."""

    def count(arrays: list[jax.Array]) -> list[MetricsHistogram]:
        arrays = jax.lax.stop_gradient(arrays)
        return [unpack(binned) for binned in bin_arrays(arrays, [False] * len(arrays), bins)]

    return with_auto_axes(count, arrays)(arrays)


def _read(name: str, value: Any) -> np.ndarray:
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` must hold numbers; got {value!r:.80}.") from None
    if name not in _COUNTS:
        return array
    if not all(math.isfinite(n) and n >= 0 and n == int(n) for n in array.flat):
        raise ValueError(f"`{name}` must hold whole numbers, 0 or more; got {value!r:.80}.")
    return array.astype(np.int64)
