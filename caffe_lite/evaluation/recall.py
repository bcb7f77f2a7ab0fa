"""The recall of region proposals, as py-faster-rcnn's `evaluate_recall` defines it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from caffe_lite.datasets.dataset import Example
from caffe_lite.structures.boxes import compute_ious

AREA_RANGES = {
    "all": (0, math.inf),
    "small": (0, 32),
    "medium": (32, 96),
    "large": (96, math.inf),
    "96-128": (96, 128),
    "128-256": (128, 256),
    "256-512": (256, 512),
    "512-inf": (512, math.inf),
}
"""py-faster-rcnn's ranges of the square root of an object's area. Both ends are included."""


@dataclass
class ProposalRecall:
    """The result of matching proposals one to one with G objects.

    Attributes:
        ious: (G,) float64. Each object's IoU with its proposal, or 0 if it has none.
    """

    ious: np.ndarray

    @property
    def average(self) -> float:
        """The mean recall over the IoU thresholds 0.5, 0.55, ..., 0.95."""
        return float(np.mean([self.compute_at_iou(step / 20) for step in range(10, 20)]))

    def compute_at_iou(self, iou: float) -> float:
        """Return the fraction of objects with at least this `iou`, or NaN if there are none."""
        return float(np.mean(self.ious >= iou)) if len(self.ious) else math.nan


def compute_proposal_recall(
    examples: Sequence[Example], limit: int | None = None, area: str = "all"
) -> ProposalRecall:
    """Match each example's proposals with its objects that are not difficult.

    Args:
        examples: Examples that have proposals.
        limit: The number of leading proposals to use in each image, or None for all.
        area: The key in `AREA_RANGES` of the objects to count.
    """
    min_area, max_area = (size**2 for size in AREA_RANGES[area])
    matched_ious = [np.empty(0)]
    for example in examples:
        assert example.proposals is not None
        if objects := example.objects:
            is_in_range = (objects.areas >= min_area) & (objects.areas <= max_area)
            gt_boxes = objects.boxes[is_in_range & ~objects.difficult]
            proposals = example.proposals[:limit].astype(np.float64)
            matched_ious.append(_match_greedily(compute_ious(gt_boxes, proposals)))
    return ProposalRecall(np.concatenate(matched_ious))


def _match_greedily(ious: np.ndarray) -> np.ndarray:
    """Pair objects with proposals by descending IoU, overwriting the (G, R) matrix `ious`."""
    matched_ious = np.zeros(len(ious))
    for _ in range(min(ious.shape)):
        gt_index, proposal_index = np.unravel_index(ious.argmax(), ious.shape)
        matched_ious[gt_index] = ious[gt_index, proposal_index]
        ious[gt_index] = -1
        ious[:, proposal_index] = -1
    return matched_ious
