"""The one order of leaves, worst first."""

import numpy as np
from numpy.typing import ArrayLike


def worst_first(
    nonfinite: ArrayLike, exploding: ArrayLike, vanishing: ArrayLike, sizes: ArrayLike
) -> list[int]:
    """Ranks leaves by the first argument, equals by the second, and so on.

    Each argument has a score for each leaf: the higher, the worse. A NaN counts as 0.
    """
    scores = np.array([sizes, vanishing, exploding, nonfinite], np.float64)
    return np.lexsort(-np.nan_to_num(scores)).tolist()
