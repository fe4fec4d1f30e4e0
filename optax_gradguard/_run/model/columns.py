"""Named values that only some steps have, such as scalars and events."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

# Up to this many names always get a plain dict, which is what pandas and the like take.
_FEW_NAMES = 256
# More names do so too while that takes at most this many cells for each value that they hold.
_CELLS_FOR_EACH_VALUE = 16


class Series(NamedTuple):
    """The values of one name, and the rising indices of the steps that have them."""

    indices: np.ndarray
    values: np.ndarray

    def where(self, marks: np.ndarray) -> "Series":
        return Series(self.indices[marks], self.values[marks])


class SparseColumns(Mapping[str, np.ndarray]):
    """Columns that are mostly NaN. Each is made when it is asked for, as all would not fit."""

    def __init__(self, names: Collection[str], series: Mapping[str, Series], length: int) -> None:
        self.names, self.series, self.length = names, series, length

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise KeyError(name)
        column = np.full(self.length, np.nan)
        if found := self.series.get(name):
            column[found.indices] = found.values
        return column

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def as_columns(
    names: Collection[str], series: Mapping[str, Series], length: int
) -> Mapping[str, np.ndarray]:
    """A column for each name, with NaN at the steps where it has no value."""
    columns, count = SparseColumns(names, series, length), sum(len(x[0]) for x in series.values())
    is_small = len(names) <= _FEW_NAMES + _CELLS_FOR_EACH_VALUE * count / (length + 1)
    return dict(columns) if is_small else columns


def series_of(columns: Mapping[str, np.ndarray]) -> Mapping[str, Series]:
    """The values that are not NaN, for each name that has any."""
    if isinstance(columns, SparseColumns):
        return columns.series
    arrays = {name: np.asarray(column, np.float64) for name, column in columns.items()}
    known = {name: np.flatnonzero(~np.isnan(column)) for name, column in arrays.items()}
    return {name: Series(i, arrays[name][i]) for name, i in known.items() if len(i)}


def latest_values(*parts: Series) -> Series:
    """One series from parts in any order, in which the later value of a step wins."""
    indices, values = map(np.concatenate, zip(*parts, strict=True))
    if (indices[1:] > indices[:-1]).all():
        return Series(indices, values)
    indices, places = np.unique(indices[::-1], return_index=True)
    return Series(indices, values[::-1][places])


def columns_at(columns: Mapping[str, np.ndarray], kept: np.ndarray) -> Mapping[str, np.ndarray]:
    """The columns at the marked steps."""
    if not isinstance(columns, SparseColumns):
        return {name: np.asarray(column)[kept] for name, column in columns.items()}
    places = np.cumsum(kept) - 1
    left = {name: x.where(kept[x.indices]) for name, x in columns.series.items()}
    series = {name: Series(places[i], values) for name, (i, values) in left.items() if len(i)}
    return SparseColumns(columns.names, series, int(kept.sum()))
