"""Box arithmetic on NumPy arrays.

A box is x1, y1, x2, y2 along the last axis, in pixels counted from 0 with both ends included.
"""

import numpy as np


def encode_boxes(boxes: np.ndarray, target_boxes: np.ndarray) -> np.ndarray:
    """Return the (..., 4) deltas dx, dy, dw, dh from each of `boxes` to its target box."""
    centers, sizes = _compute_centers_and_sizes(boxes)
    target_centers, target_sizes = _compute_centers_and_sizes(target_boxes)
    return np.concatenate([(target_centers - centers) / sizes, np.log(target_sizes / sizes)], -1)


def decode_boxes(boxes: np.ndarray, deltas: np.ndarray, inclusive: bool = False) -> np.ndarray:
    """Apply (..., 4) `deltas` to (..., 4) `boxes`, and return the resulting boxes.

    By default, as in py-faster-rcnn, x2 and y2 are 1 larger than those of the box that
    `encode_boxes` encoded. With `inclusive`, as in the MATLAB release, this is its exact inverse.
    """
    centers, sizes = _compute_centers_and_sizes(boxes)
    with np.errstate(over="ignore", invalid="ignore"):  # Clipping moves infinities to the edge.
        new_centers = deltas[..., :2] * sizes + centers
        half_sizes = 0.5 * (np.exp(deltas[..., 2:]) * sizes)
        end_offset = 1 if inclusive else 0
        return np.concatenate([new_centers - half_sizes, new_centers + half_sizes - end_offset], -1)


def scale_boxes(boxes: np.ndarray, scale: float | np.ndarray, rounded: bool) -> np.ndarray:
    """Map (..., 4) boxes to a resized image, in float64.

    `scale` is one factor or one for each coordinate. The MATLAB release uses `rounded` boxes.
    """
    scaled = boxes.astype(np.float64) * scale
    return np.floor(scaled + 0.5) if rounded else scaled


def clip_boxes(boxes: np.ndarray, height: float, width: float) -> np.ndarray:
    """Clip (..., 4) boxes to an image of the specified size."""
    max_coordinates = np.array([width, height, width, height], boxes.dtype) - 1
    return np.maximum(np.minimum(boxes, max_coordinates), 0)


def flip_boxes(boxes: np.ndarray, width: int) -> np.ndarray:
    """Mirror (..., 4) boxes horizontally in an image of the specified width."""
    flipped = boxes.copy()
    flipped[..., [0, 2]] = width - 1 - boxes[..., [2, 0]]
    return flipped


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) boxes."""
    _, sizes = _compute_centers_and_sizes(boxes)
    return sizes.prod(-1)


def compute_intersections(boxes: np.ndarray, query_boxes: np.ndarray) -> np.ndarray:
    """Return the (N, M) areas of intersection of (N, 4) `boxes` and (M, 4) `query_boxes`."""
    top_left = np.maximum(boxes[:, None, :2], query_boxes[None, :, :2])
    bottom_right = np.minimum(boxes[:, None, 2:], query_boxes[None, :, 2:])
    return np.maximum(bottom_right - top_left + 1, 0).prod(-1)


def compute_ious(boxes: np.ndarray, query_boxes: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection over union of (N, 4) `boxes` and (M, 4) `query_boxes`."""
    intersections = compute_intersections(boxes, query_boxes)
    unions = compute_areas(boxes)[:, None] + compute_areas(query_boxes) - intersections
    return intersections / unions


def _compute_centers_and_sizes(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = boxes[..., 2:4] - boxes[..., :2] + 1
    return boxes[..., :2] + 0.5 * sizes, sizes
