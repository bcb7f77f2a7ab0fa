"""Pascal VOC's matching of detections to objects, and its two definitions of average precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffe_lite.datasets.dataset import Objects
from caffe_lite.evaluation.detection_table import DetectionTable, make_consecutive_slices
from caffe_lite.structures.boxes import compute_ious
from caffe_lite.structures.class_matching import make_class_lookup

IOU_THRESHOLD = 0.5
"""A detection matches an object only if their IoU is strictly above this value."""


@dataclass
class PrecisionRecallCurve:
    """The curve of one class, with a point for each of its D detections by descending score.

    Attributes:
        recall: (D,) float64. It is NaN if `gt_count` is 0.
        precision: (D,) float64.
        gt_count: The number of objects of the class that are not difficult.
    """

    recall: np.ndarray
    precision: np.ndarray
    gt_count: int

    @property
    def envelope(self) -> np.ndarray:
        """The highest precision at each point's recall or beyond, as (D,) float64."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]

    def compute_ap(self, eleven_point: bool) -> float:
        """Return VOC 2007's mean over 11 recalls, or else the area under the envelope."""
        if eleven_point:
            precisions = [
                self.precision[self.recall >= step * 0.1].max(initial=0) for step in range(11)
            ]
            return float(np.mean(precisions))
        return float(np.sum(np.diff(self.recall, prepend=0) * self.envelope))


class VocMatches(NamedTuple):
    """The result of `match_detections`.

    Attributes:
        curves: The curve of each class, by name.
        false_positive_masks: For each image, (D,) bool: whether each detection is a false positive.
        matched_detection_indices: For each image, (G,) int: the index of each object's true
            positive among the image's detections, or -1.
    """

    curves: dict[str, PrecisionRecallCurve]
    false_positive_masks: list[np.ndarray]
    matched_detection_indices: list[np.ndarray]


def match_detections(
    ground_truth: Sequence[Objects], table: DetectionTable, classes: Sequence[str]
) -> VocMatches:
    """Match each detection to the object of its class with which it has the highest IoU.

    An object's highest-scoring match is a true positive, and its other matches are false
    positives. A match of a difficult object is neither.

    Args:
        ground_truth: The objects of each image of `table`. There must be at least one image.
        table: The detections.
        classes: The classes of all objects. The list must start with `table.classes`.
    """
    # Objects are numbered across the dataset, so that only the IoUs need a loop over images.
    gt_names = (name for objects in ground_truth for name in objects.names)
    gt_class_indices = np.fromiter(map(make_class_lookup(classes), gt_names), int)
    is_difficult = np.concatenate([objects.difficult for objects in ground_truth]).astype(bool)
    gt_slices = make_consecutive_slices([len(objects.names) for objects in ground_truth])

    matched_gt_indices = np.full(len(table), -1)
    for objects, gt_slice, rows in zip(ground_truth, gt_slices, table.image_slices, strict=True):
        if objects.names and rows.stop > rows.start:
            is_same_class = table.class_indices[rows, None] == gt_class_indices[gt_slice]
            ious = np.where(is_same_class, compute_ious(table.boxes[rows], objects.boxes), 0)
            best_gt_indices = gt_slice.start + ious.argmax(1)
            matched_gt_indices[rows] = np.where(ious.max(1) > IOU_THRESHOLD, best_gt_indices, -1)

    rows_by_score = np.argsort(-table.scores, kind="stable")
    matched_rows = rows_by_score[matched_gt_indices[rows_by_score] >= 0]
    is_ignored = is_difficult[matched_gt_indices[matched_rows]]
    counted_rows = matched_rows[~is_ignored]
    detected_gt_indices, first_matches = np.unique(
        matched_gt_indices[counted_rows], return_index=True
    )
    true_positive_rows = counted_rows[first_matches]
    is_true_positive = np.zeros(len(table), bool)
    is_true_positive[true_positive_rows] = True
    is_false_positive = ~is_true_positive
    is_false_positive[matched_rows[is_ignored]] = False

    image_starts = np.searchsorted(table.image_indices, table.image_indices[true_positive_rows])
    detection_indices = np.full(len(gt_class_indices), -1)
    detection_indices[detected_gt_indices] = true_positive_rows - image_starts

    gt_counts = np.bincount(gt_class_indices[~is_difficult], minlength=len(classes)).tolist()
    rows_by_class = table.split_by_class(rows_by_score, len(classes))
    return VocMatches(
        curves={
            name: _compute_curve(is_true_positive[rows], is_false_positive[rows], gt_count)
            for name, rows, gt_count in zip(classes, rows_by_class, gt_counts)
        },
        false_positive_masks=[is_false_positive[rows] for rows in table.image_slices],
        matched_detection_indices=[detection_indices[gt_slice] for gt_slice in gt_slices],
    )


def _compute_curve(
    is_true_positive: np.ndarray, is_false_positive: np.ndarray, gt_count: int
) -> PrecisionRecallCurve:
    true_positive_counts = is_true_positive.cumsum()
    detection_counts = true_positive_counts + is_false_positive.cumsum()
    precision = true_positive_counts / np.maximum(detection_counts, 1)
    recall = true_positive_counts / gt_count if gt_count else np.full(len(precision), np.nan)
    return PrecisionRecallCurve(recall, precision, gt_count)
