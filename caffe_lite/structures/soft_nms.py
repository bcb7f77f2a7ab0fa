"""Soft-NMS (Bodla et al., 2017), which lowers the scores of overlapping boxes."""

import numpy as np

from caffe_lite.structures.boxes import compute_ious

LINEAR = 1
"""The value of TEST.SOFT_NMS that selects linear decay. Gaussian decay is 2."""

_GAUSSIAN_SIGMA = 0.5
_MIN_SCORE = 0.001


def apply_soft_nms(
    boxes: np.ndarray, scores: np.ndarray, method: int, iou_threshold: float
) -> list[tuple[int, float]]:
    """Repeatedly select the best box, and decay the scores of the boxes that overlap it.

    A box is dropped when an overlap leaves its score below 0.001.

    Args:
        boxes: (N, 4) boxes of one class.
        scores: (N,) scores.
        method: LINEAR multiplies a score by 1 - iou if iou exceeds `iou_threshold`. Any other
            value multiplies it by exp(-iou ** 2 / 0.5).
        iou_threshold: Used by the linear method only.

    Returns:
        The index and the decayed score of each selected box, in order of decreasing score.
    """
    selected = []
    indices = np.arange(len(boxes))
    while len(indices):
        best = scores.argmax()
        selected.append((int(indices[best]), float(scores[best])))
        ious = compute_ious(boxes[indices[[best]]], boxes[indices])[0]
        if method == LINEAR:
            scores = scores * np.where(ious > iou_threshold, 1 - ious, 1)
        else:
            scores = scores * np.exp(-(ious**2) / _GAUSSIAN_SIGMA)
        keep_mask = ((scores >= _MIN_SCORE) | (ious == 0)) & (indices != indices[best])
        indices = indices[keep_mask]
        scores = scores[keep_mask]
    return selected
