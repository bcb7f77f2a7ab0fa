"""py-faster-rcnn's `fast_rcnn.bbox_transform`."""

from collections.abc import Sequence

import numpy as np

from caffe_lite.structures import boxes as box_arithmetic


def bbox_transform(ex_rois: np.ndarray, gt_rois: np.ndarray) -> np.ndarray:
    """Return the (R, 4) deltas from the (R, 4) boxes `ex_rois` to the (R, 4) boxes `gt_rois`."""
    return box_arithmetic.encode_boxes(ex_rois, gt_rois)


def bbox_transform_inv(boxes: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """Apply (R, 4K) `deltas` to (R, 4) `boxes`, and return (R, 4K) boxes of the deltas' dtype."""
    reference_boxes = boxes.astype(deltas.dtype)[:, None]
    decoded = box_arithmetic.decode_boxes(reference_boxes, _split_classes(deltas))
    return decoded.reshape(deltas.shape)


def clip_boxes(boxes: np.ndarray, im_shape: Sequence[float]) -> np.ndarray:
    """Clip (R, 4K) `boxes`, in place, to an image of shape (H, W, ...), and return them."""
    clipped = box_arithmetic.clip_boxes(_split_classes(boxes), im_shape[0], im_shape[1])
    boxes[...] = clipped.reshape(boxes.shape)
    return boxes


def _split_classes(rows: np.ndarray) -> np.ndarray:
    """Reshape (R, 4K) to (R, K, 4). K is explicit, because R may be 0."""
    return rows.reshape(len(rows), rows.shape[1] // 4, 4)
