"""The evaluation of a detector on a dataset, in whichever metric the dataset specifies."""

import functools
import logging
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from caffe_lite.datasets.dataset import Dataset
from caffe_lite.errors import format_list
from caffe_lite.evaluation.coco import CocoScores, compute_coco_scores
from caffe_lite.evaluation.detection_limits import describe_capped_detections
from caffe_lite.evaluation.detection_table import DetectionTable
from caffe_lite.evaluation.voc import IOU_THRESHOLD, PrecisionRecallCurve, match_detections
from caffe_lite.structures.class_matching import (
    build_class_list,
    find_missing_classes,
    make_class_lookup,
)
from caffe_lite.structures.detections import Detection

log = logging.getLogger("caffe_lite")

_METRIC_DESCRIPTIONS = {
    "voc07": f"IoU {IOU_THRESHOLD}, by VOC 2007's 11 points",
    "area": f"IoU {IOU_THRESHOLD}, by area under the curve",
    "coco": "IoU 0.50 to 0.95, by COCO's rules",
}


@dataclass
class Evaluation:
    """A dataset's detections and their matches to its objects.

    The matches follow VOC's rules, whatever the dataset's metric. They and `unknown_classes` are
    empty unless every example is annotated.

    Attributes:
        dataset: The evaluated dataset.
        detections: The detections of each example.
        unknown_classes: The dataset's classes that the detector lacks. Their objects are missed.
        curves: See `VocMatches`. It has the detector's classes, then `unknown_classes`.
        false_positive_masks: See `VocMatches`.
        matched_detection_indices: See `VocMatches`.
    """

    dataset: Dataset
    detections: Sequence[Sequence[Detection]]
    unknown_classes: list[str] = field(default_factory=list)
    curves: dict[str, PrecisionRecallCurve] = field(default_factory=dict)
    false_positive_masks: list[np.ndarray] = field(default_factory=list)
    matched_detection_indices: list[np.ndarray] = field(default_factory=list)

    @property
    def is_annotated(self) -> bool:
        """Whether the dataset has examples and all of them have annotations."""
        return bool(self.matched_detection_indices)

    @property
    def metric_description(self) -> str:
        """The IoU thresholds and the definition of AP, as a phrase for the user."""
        return _METRIC_DESCRIPTIONS[self.dataset.metric]

    @functools.cached_property
    def coco_scores(self) -> CocoScores:
        """The scores by COCO's rules, computed on first use."""
        return compute_coco_scores(self.dataset.examples, self.detections, list(self.curves))

    def compute_class_aps(self, eleven_point: bool | None = None) -> dict[str, float | None]:
        """Return the AP of each class by name, or None for a class without objects.

        Args:
            eleven_point: True for VOC 2007's AP, False for the area under the curve, and None for
                the dataset's metric.
        """
        if eleven_point is None:
            if self.dataset.metric == "coco" and self.curves:
                return self.coco_scores.class_aps
            eleven_point = self.dataset.metric == "voc07"
        return {
            name: curve.compute_ap(eleven_point) if curve.gt_count else None
            for name, curve in self.curves.items()
        }

    def compute_mean_ap(self, eleven_point: bool | None = None) -> float | None:
        """Return the mean of `compute_class_aps` over the classes with objects, or else None."""
        aps = [ap for ap in self.compute_class_aps(eleven_point).values() if ap is not None]
        return statistics.fmean(aps) if aps else None

    def log_results(self) -> None:
        """Log any warnings, then each class's AP and the mean, in py-faster-rcnn's format."""
        if not self.is_annotated:
            log.info("%s is not annotated, so there is no AP to report", self.dataset.name)
            return
        if lines := list(self._describe_unknown_classes()):
            log.warning("the detector was not trained on these classes:\n%s", "\n".join(lines))
        if message := describe_capped_detections(self.dataset.examples, self.detections):
            log.warning("%s", message)
        log.info("AP at %s:", self.metric_description)
        for name, ap in self.compute_class_aps().items():
            log.info("AP for %s = %s", name, format_ap(ap))
        if self.dataset.metric == "area":
            eleven_point_mean = self.compute_mean_ap(eleven_point=True)
            log.info("By VOC 2007's 11 points, the mean is %s", format_ap(eleven_point_mean))
        elif self.dataset.metric == "coco" and self.curves:
            log.info("%s", self.coco_scores.summary)
        log.info("Mean AP = %s", format_ap(self.compute_mean_ap()))

    def _describe_unknown_classes(self) -> Iterator[str]:
        """Yield a line for each unknown class, with its object count in each image."""
        find_class_index = make_class_lookup(self.unknown_classes)
        counts_by_class = [Counter[str]() for _ in self.unknown_classes]
        for example in self.dataset.examples:
            names = example.objects.names if example.objects else ()
            for class_index in map(find_class_index, names):
                if class_index >= 0:
                    counts_by_class[class_index][example.image_path.name] += 1
        for name, counts in zip(self.unknown_classes, counts_by_class):
            if counts:
                files = format_list(f"{file} ({count})" for file, count in counts.most_common())
                yield f"  '{name}': {counts.total()} in {files}"


def evaluate_detections(
    dataset: Dataset,
    detections: Sequence[Sequence[Detection]],
    classes: Sequence[str],
    *,
    table: DetectionTable | None = None,
) -> Evaluation:
    """Match `detections` to the objects of `dataset`.

    Args:
        dataset: The images and their objects.
        detections: The detections of each example.
        classes: The detector's class names, without the background.
        table: `DetectionTable(detections, classes)`, if the caller has built it already.
    """
    ground_truth = [example.objects for example in dataset.examples if example.objects is not None]
    if not ground_truth or len(ground_truth) < len(dataset.examples):
        return Evaluation(dataset, detections)
    gt_classes = build_class_list([name for objects in ground_truth for name in objects.names])
    unknown_classes = find_missing_classes(classes, dataset.classes)
    unknown_classes += find_missing_classes([*classes, *unknown_classes], gt_classes)
    all_classes = [*classes, *unknown_classes]
    if table is None:
        table = DetectionTable(detections, all_classes)
    matches = match_detections(ground_truth, table, all_classes)
    return Evaluation(dataset, detections, unknown_classes, *matches)


def format_ap(ap: float | None, digits: int = 4) -> str:
    """Format an average precision with `digits` decimals, or as "n/a" if it is None."""
    return "n/a" if ap is None else f"{ap:.{digits}f}"
