"""Handwritten digits for the examples on batch normalisation. Needs scikit-learn."""

import numpy as np
from sklearn.datasets import load_digits

_pixels, _labels = load_digits(return_X_y=True)
_pixels = _pixels.astype(np.float32) / 16
_chosen = np.random.default_rng(0).integers(1400, size=(300, 32))

HELD_OUT = _pixels[1400:], _labels[1400:]


def batches_with_two_faults() -> list[tuple[np.ndarray, np.ndarray]]:
    """The 100th has one NaN pixel, and the 200th one example that is a million times too bright."""
    images = _pixels[_chosen]
    images[99, 0, 0] = np.nan
    images[199, 0] *= 1e6
    return list(zip(images, _labels[_chosen], strict=True))
