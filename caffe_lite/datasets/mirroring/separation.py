"""The separability of each pair of classes, before and after mirroring."""

import math
from typing import NamedTuple

import numpy as np

_RIDGE = 0.3
_MIN_Z_SCORE = 2.5
_MIN_REVERSAL = 0.5
"""Mirroring must reverse at least this fraction of the effect to count as a swap."""
_MIN_CLASS_SIZE = 3


class Separation(NamedTuple):
    """Statistics of the margin between each pair of classes, as square matrices.

    Values are negative where the classes are confused, and NaN where samples are too few.
    """

    effect: np.ndarray
    """The distance between the two classes' mean margins, in standard deviations."""
    z_score: np.ndarray


class Comparison(NamedTuple):
    """The separation of the original objects, and that of their mirror images."""

    original: Separation
    mirrored: Separation

    def find_swaps(self, min_effect: float) -> np.ndarray:
        """Return a square mask of the class pairs that are separable, and that mirroring reverses.

        A mirrored object that merely looks unfamiliar has an effect near 0, which is no swap.
        """
        pair_count = math.comb(len(self.original.effect), 2)
        min_z_score = math.sqrt(_MIN_Z_SCORE**2 + math.log(pair_count))
        return np.asarray(
            (self.original.effect >= min_effect)
            & (self.original.z_score >= min_z_score)
            & (self.mirrored.effect <= -_MIN_REVERSAL * np.minimum(self.original.effect, 4))
            & (self.mirrored.z_score <= -min_z_score)
        )


def compare_classes(features: np.ndarray, labels: np.ndarray) -> Comparison:
    """Fit kernel ridge regression to the originals, and score each object with itself left out.

    Args:
        features: (object count, 2, feature count), for each object and its mirror image.
        labels: (object count,) class indices, with every value from 0 to the maximum present.
    """
    originals = features[:, 0]
    mirrored = features[:, 1]
    distances = _compute_squared_distances(originals, originals)
    bandwidth = max(float(distances.mean()) / 2, 1e-6)
    kernel = np.exp(-distances / bandwidth, dtype=np.float64)
    mirrored_kernel = np.exp(-_compute_squared_distances(mirrored, originals) / bandwidth)
    inverse = np.linalg.inv(kernel + _RIDGE * np.eye(len(labels)))
    targets = np.eye(labels.max() + 1)[labels]
    coefficients = inverse @ targets
    # Leaving out sample i subtracts inverse[:, i] times residuals[i] from the coefficients.
    residuals = coefficients / inverse.diagonal()[:, None]
    self_weights = (mirrored_kernel * inverse).sum(axis=1, keepdims=True)
    mirrored_scores = mirrored_kernel @ coefficients - self_weights * residuals
    return Comparison(
        _measure_separation(targets - residuals, labels),
        _measure_separation(mirrored_scores, labels),
    )


def _compute_squared_distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    norms = (rows**2).sum(axis=1)[:, None] + (columns**2).sum(axis=1)
    return np.asarray(np.maximum(norms - 2 * rows @ columns.T, 0))


def _measure_separation(scores: np.ndarray, labels: np.ndarray) -> Separation:
    counts = np.bincount(labels)
    margins = scores[np.arange(len(labels)), labels, None] - scores
    margins_by_class = [margins[labels == label] for label in range(len(counts))]
    means = np.array([rows.mean(axis=0) for rows in margins_by_class])
    variances = np.array([rows.var(axis=0) for rows in margins_by_class]) + 1e-6
    sizes = np.where(counts >= _MIN_CLASS_SIZE, counts, np.nan)[:, None]
    variances *= sizes / (sizes - 1)
    gap = means + means.T
    t_score = gap / np.sqrt(variances / sizes + (variances / sizes).T)
    # Wallace's approximation turns Student's t into a normal deviate.
    degrees_of_freedom = sizes + sizes.T - 2
    z_score = np.sign(gap) * np.sqrt(
        (degrees_of_freedom - 0.5) * np.log1p(t_score**2 / degrees_of_freedom)
    )
    return Separation(gap / np.sqrt((variances + variances.T) / 2), z_score)
