"""The classification of one image's misses and confident false positives by their cause."""

from enum import Enum, StrEnum
from typing import NamedTuple

import numpy as np

from caffe_lite.evaluation.evaluator import Evaluation
from caffe_lite.evaluation.voc import IOU_THRESHOLD
from caffe_lite.structures.boxes import compute_ious
from caffe_lite.structures.class_matching import make_class_lookup
from caffe_lite.structures.detections import DetectionArray

SCORE_THRESHOLD = 0.5
"""The default of `detect --threshold`, so that the report shows what a user will see."""

_MIN_RELATED_IOU = 0.1
"""A detection with a lower IoU is unrelated to an object, rather than poorly localized on it."""


class BoxStatus(StrEnum):
    """The outcome for an object or a detection. Each value is a class of the style sheet."""

    GROUND_TRUTH = "ground-truth"
    MISSED = "missed"
    DIFFICULT = "difficult"
    DETECTION = "detection"
    FALSE_POSITIVE = "false-positive"


class ErrorType(Enum):
    """A group of errors. Each value is the heading of its gallery."""

    MISS = "Missed objects"
    WRONG_CLASS = "Wrong class"
    FALSE_POSITIVE = "False detections"


class LabeledBox(NamedTuple):
    """A box to draw: x1, y1, x2, y2 in the image's pixels, with its caption and its style."""

    box: np.ndarray
    text: str
    status: BoxStatus


class DetectionError(NamedTuple):
    """One error, with the boxes that illustrate it. `severity` orders the errors of one type."""

    type: ErrorType
    severity: tuple[float, ...]
    explanation: str
    boxes: list[LabeledBox]


class ImageAnalysis:
    """The objects of one evaluated image, and its detections above `SCORE_THRESHOLD`.

    Attributes:
        detections: The confident detections.
        ground_truth: The objects. The list is empty unless the dataset is annotated.
    """

    def __init__(self, evaluation: Evaluation, image_index: int) -> None:
        self._unknown_classes = evaluation.unknown_classes
        self._find_class_index = make_class_lookup(list(evaluation.curves))
        array = DetectionArray.from_detections(evaluation.detections[image_index])
        scores = array.rows[:, 4]
        rows = np.flatnonzero(scores > SCORE_THRESHOLD).tolist()
        self._labels = [array.labels[row] for row in rows]
        self._scores = scores[rows].tolist()
        self.detections: list[LabeledBox] = []
        for row, box in zip(rows, np.nan_to_num(array.rows[rows, :4])):
            is_false = evaluation.is_annotated and evaluation.false_positive_masks[image_index][row]
            status = BoxStatus.FALSE_POSITIVE if is_false else BoxStatus.DETECTION
            self.detections.append(
                LabeledBox(box, f"{array.labels[row]} {scores[row]:.2f}", status)
            )

        self.ground_truth: list[LabeledBox] = []
        self._match_scores: list[float | None] = []  # of each object's true positive, at any score
        objects = evaluation.dataset.examples[image_index].objects
        if objects and evaluation.is_annotated:
            matched_rows = evaluation.matched_detection_indices[image_index]
            self._match_scores = [float(scores[row]) if row >= 0 else None for row in matched_rows]
            statuses = map(_get_object_status, objects.difficult, self._match_scores)
            self.ground_truth = list(map(LabeledBox, objects.boxes, objects.names, statuses))

    def find_errors(self) -> list[DetectionError]:
        """Return the errors. An object that got the wrong class does not also count as a miss."""
        false_indices = _find_status(self.detections, BoxStatus.FALSE_POSITIVE)
        missed_indices = _find_status(self.ground_truth, BoxStatus.MISSED)
        if not (false_indices or missed_indices):
            return []
        ious = compute_ious(stack_boxes(self.detections), stack_boxes(self.ground_truth))
        is_same_class = np.equal.outer(
            [self._find_class_index(label) for label in self._labels],
            [self._find_class_index(gt_box.text) for gt_box in self.ground_truth],
        )
        same_class_ious = np.where(is_same_class, ious, 0)
        other_class_ious = np.where(is_same_class, 0, ious)

        errors = []
        misclassified_gt_indices = set()
        for index in false_indices:
            min_iou = max(IOU_THRESHOLD, same_class_ious[index].max(initial=0))
            if other_class_ious[index].max(initial=0) > min_iou:
                gt_index = int(other_class_ious[index].argmax())
                misclassified_gt_indices.add(gt_index)
                errors.append(self._explain_wrong_class(index, gt_index))
            else:
                errors.append(self._explain_false_positive(index, same_class_ious[index]))
        for gt_index in missed_indices:
            if gt_index not in misclassified_gt_indices:
                errors.append(self._explain_miss(gt_index, same_class_ious[:, gt_index]))
        return errors

    def _explain_wrong_class(self, index: int, gt_index: int) -> DetectionError:
        detection = self.detections[index]
        gt_box = self.ground_truth[gt_index]
        explanation = f"{gt_box.text} detected as {detection.text}"
        severity = (self._scores[index],)
        return DetectionError(ErrorType.WRONG_CLASS, severity, explanation, [gt_box, detection])

    def _explain_false_positive(self, index: int, ious: np.ndarray) -> DetectionError:
        detection = self.detections[index]
        best_iou = ious.max(initial=0)
        boxes = [detection]
        reason = "no such object is labeled here"
        if best_iou > _MIN_RELATED_IOU:
            boxes.insert(0, self.ground_truth[ious.argmax()])
            is_duplicate = best_iou > IOU_THRESHOLD
            reason = "a duplicate" if is_duplicate else f"poorly localized, IoU {best_iou:.2f}"
        explanation = f"{detection.text}: {reason}"
        return DetectionError(ErrorType.FALSE_POSITIVE, (self._scores[index],), explanation, boxes)

    def _explain_miss(self, gt_index: int, ious: np.ndarray) -> DetectionError:
        gt_box = self.ground_truth[gt_index]
        score = self._match_scores[gt_index]
        best_iou = ious.max(initial=0)
        unknown_class_indices = map(self._find_class_index, self._unknown_classes)
        boxes = [gt_box]
        if score is not None:
            reason = f"detected, but with a score of only {score:.2f}"
        elif best_iou > _MIN_RELATED_IOU:
            boxes.insert(0, self.detections[ious.argmax()])
            if best_iou > IOU_THRESHOLD:
                reason = "the nearest detection matched another object"
            else:
                reason = f"the nearest detection has IoU {best_iou:.2f}"
        elif self._find_class_index(gt_box.text) in unknown_class_indices:
            reason = "the detector has no such class"
        else:
            reason = "not detected"
        # The most severe miss is a large object with no matching detection at any score.
        area = float(np.prod(gt_box.box[2:] - gt_box.box[:2] + 1))
        severity = -(score or 0), area
        return DetectionError(ErrorType.MISS, severity, f"{gt_box.text}: {reason}", boxes)


def stack_boxes(boxes: list[LabeledBox]) -> np.ndarray:
    """Return the coordinates of `boxes` as an (N, 4) array."""
    return np.array([labeled_box.box for labeled_box in boxes]).reshape(-1, 4)


def _get_object_status(is_difficult: bool, match_score: float | None) -> BoxStatus:
    if is_difficult:
        return BoxStatus.DIFFICULT
    is_detected = match_score is not None and match_score > SCORE_THRESHOLD
    return BoxStatus.GROUND_TRUTH if is_detected else BoxStatus.MISSED


def _find_status(boxes: list[LabeledBox], status: BoxStatus) -> list[int]:
    return [index for index, labeled_box in enumerate(boxes) if labeled_box.status is status]
