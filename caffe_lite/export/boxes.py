"""Symbolic box decoding and non-maximum suppression."""

import numpy as np

from caffe_lite.export.builder import INT64, MAX_INT64, Symbol, concatenate


def split_corners(boxes: Symbol) -> tuple[Symbol, Symbol]:
    """Split (..., 4) `boxes` into their top left and bottom right corners, each (..., 2)."""
    return boxes.slice_axis(-1, 0, 2), boxes.slice_axis(-1, 2, 4)


def decode_and_clip_boxes(
    boxes: Symbol, deltas: Symbol, image_size: Symbol, *, matlab_boxes: bool
) -> Symbol:
    """Apply `deltas` to `boxes` and clip the result, as `structures.boxes` does.

    Args:
        boxes: (..., 4) float32 reference boxes.
        deltas: (..., 4) float32, which broadcast against `boxes`.
        image_size: A float32 vector that begins with the image's height and width.
        matlab_boxes: The MATLAB_BOXES setting, which subtracts 1 from x2 and y2.
    """
    top_left, bottom_right = split_corners(boxes)
    center_deltas, size_deltas = split_corners(deltas)
    sizes = bottom_right - top_left + 1
    centers = center_deltas * sizes + (top_left + sizes * 0.5)
    half_sizes = size_deltas.apply_op("Exp") * sizes * 0.5
    top_left = centers - half_sizes
    bottom_right = centers + half_sizes - 1 if matlab_boxes else centers + half_sizes
    return concatenate([top_left, bottom_right], -1).clip(0, image_size.take([1, 0, 1, 0]) - 1)


def apply_nms(
    boxes: Symbol,
    scores: Symbol,
    iou_threshold: float,
    *,
    max_count: int = MAX_INT64,
    score_threshold: float | None = None,
) -> Symbol:
    """Run non-maximum suppression on each group of boxes independently.

    Args:
        boxes: (groups, R, 4) float32.
        scores: (groups, R) float32.
        iou_threshold: A box is suppressed if its IoU with a better box exceeds this.
        max_count: The maximum number of boxes to keep in each group.
        score_threshold: If given, only boxes with a higher score are kept.

    Returns:
        (D, 3) int64 rows of (group, 0, box index).
    """
    limits = [boxes.builder.make_int_vector(max_count), scores.make_constant([iou_threshold])]
    if score_threshold is not None:
        limits.append(scores.make_constant([score_threshold]))
    exclusive_boxes = boxes + np.array([0, 0, 1, 1])  # ONNX's boxes exclude x2 and y2.
    return exclusive_boxes.apply_op(
        "NonMaxSuppression", scores.expand_dims(1), *limits, dtype=INT64
    )


def convert_to_rois(boxes: Symbol) -> Symbol:
    """Prepend the image index 0 to (R, 4) `boxes`."""
    return boxes.apply_op("Pad", boxes.builder.make_int_vector(0, 1, 0, 0))
