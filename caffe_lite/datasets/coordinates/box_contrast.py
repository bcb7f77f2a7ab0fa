"""The color contrast between a box and its surroundings, as evidence that it holds an object."""

import numpy as np

_SAMPLE_POSITIONS = (np.arange(24) + 0.5) / 16 - 0.25
"""Sample positions along an axis, as fractions of the box: 16 inside it and 4 on each side.
A fixed count gives boxes of every size the same sampling noise."""
_IS_WITHIN_SPAN = (_SAMPLE_POSITIONS > 0) & (_SAMPLE_POSITIONS < 1)
_IS_INSIDE = np.logical_and.outer(_IS_WITHIN_SPAN, _IS_WITHIN_SPAN)
_MIN_SAMPLES = 32
_MAX_BOXES = 32
_LEVEL_COUNT = 3
"""The number of histogram bins for each color channel."""
_MIN_LEVEL_WIDTH = 8


def measure_contrast(image: np.ndarray, boxes: np.ndarray) -> float:
    """Return the mean distance, from 0 to 1, between the color histograms in and around `boxes`.

    Args:
        image: (H, W, 3) uint8.
        boxes: (G, 4) x1, y1, x2, y2, with G > 0. Only the first 32 are measured.
    """
    return float(np.mean([_measure_box(image, box) for box in boxes[:_MAX_BOXES]]))


def _measure_box(image: np.ndarray, box: np.ndarray) -> float:
    x1, y1, x2, y2 = box
    rows = y1 + _SAMPLE_POSITIONS * (y2 - y1 + 1)
    columns = x1 + _SAMPLE_POSITIONS * (x2 - x1 + 1)
    has_row = (rows >= 0) & (rows < image.shape[0])
    has_column = (columns >= 0) & (columns < image.shape[1])
    is_inside = _IS_INSIDE[np.ix_(has_row, has_column)].ravel()
    if min(is_inside.sum(), (~is_inside).sum()) < _MIN_SAMPLES:
        return 0
    samples = image[np.ix_(rows[has_row].astype(int), columns[has_column].astype(int))]
    colors = samples.reshape(-1, 3).astype(int)
    level_width = np.maximum(np.ptp(colors, axis=0) // _LEVEL_COUNT + 1, _MIN_LEVEL_WIDTH)
    bins = (colors - colors.min(axis=0)) // level_width @ _LEVEL_COUNT ** np.arange(3)
    difference = _compute_histogram(bins[is_inside]) - _compute_histogram(bins[~is_inside])
    return float(np.abs(difference).sum() / 2)


def _compute_histogram(bins: np.ndarray) -> np.ndarray:
    return np.bincount(bins, minlength=_LEVEL_COUNT**3) / len(bins)
