"""Anchor generation for region proposal networks."""

from collections.abc import Sequence

import numpy as np


def generate_base_anchors(
    base_size: float, ratios: Sequence[float], scales: Sequence[float]
) -> np.ndarray:
    """Generate the anchors of the cell at the origin, as py-faster-rcnn does.

    Args:
        base_size: The size in pixels of the square reference box, whose center the anchors share.
        ratios: Aspect ratios, height / width. Each reshapes the reference box to whole pixels.
        scales: Factors that enlarge each reshaped box.

    Returns:
        (A, 4) float32 boxes, ordered by ratio and then by scale.
    """
    aspect_ratios = np.asarray(ratios, np.float64)
    widths = np.round(np.sqrt(base_size * base_size / aspect_ratios))
    heights = np.round(widths * aspect_ratios)
    sizes = np.stack([np.outer(widths, scales).ravel(), np.outer(heights, scales).ravel()], axis=1)
    center = (base_size - 1) / 2
    half_extents = (sizes - 1) / 2
    return np.hstack([center - half_extents, center + half_extents]).astype(np.float32)


def generate_grid_anchors(
    base_anchors: np.ndarray, height: int, width: int, stride: float
) -> np.ndarray:
    """Shift the (A, 4) `base_anchors` to every cell of a feature map.

    Returns:
        (height * width * A, 4) float32 boxes, ordered by row, column and anchor, as in NHWC.
    """
    shifts = np.empty((height, width, 1, 4), np.float32)
    shifts[..., 0::2] = (np.arange(width, dtype=np.float32) * stride).reshape(1, width, 1, 1)
    shifts[..., 1::2] = (np.arange(height, dtype=np.float32) * stride).reshape(height, 1, 1, 1)
    return (shifts + base_anchors).reshape(-1, 4)
