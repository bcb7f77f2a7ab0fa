"""py-faster-rcnn's `fast_rcnn.nms_wrapper`."""

import numpy as np

from caffe_lite.backends import get_cpu_ops
from caffe_lite.errors import CaffeError


def nms(dets: np.ndarray, thresh: float, force_cpu: bool = False) -> list[int]:
    """Return the indices of the detections that survive NMS, by descending score.

    Args:
        dets: (D, 5) rows of x1, y1, x2, y2 and score.
        thresh: The IoU threshold for suppression.
        force_cpu: Ignored, because this function always runs on the CPU.
    """
    if not len(dets):
        return []
    rows = np.asarray(dets, np.float32)
    if rows.ndim != 2 or rows.shape[1] < 5:
        raise CaffeError(f"nms takes rows of (x1, y1, x2, y2, score), not shape {rows.shape}")
    order = np.argsort(-rows[:, 4], kind="stable")
    sorted_boxes = rows[order, :4][None]
    box_counts = np.array([len(rows)], np.int32)
    survivor_counts = np.zeros(1, np.int32)
    ops = get_cpu_ops()
    with ops.activate():
        indices = ops.apply_nms(sorted_boxes, box_counts, float(thresh), len(rows), survivor_counts)
    return list(order[indices[0, : survivor_counts[0]]].tolist())
