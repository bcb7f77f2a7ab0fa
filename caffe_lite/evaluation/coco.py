"""COCO's average precision, by the rules of pycocotools.

That library's time and memory grow with images times classes, whereas this module's grow with the
number of boxes. A `bbox` is COCO's (x, y, width, height).
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.datasets.dataset import Example
from caffe_lite.evaluation.detection_limits import compute_coco_max_detections
from caffe_lite.structures.class_matching import make_class_lookup
from caffe_lite.structures.detections import Detection, DetectionArray

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_AREA_RANGES = {
    "all": (0, 1e10),
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, 1e10),
}
_IOU_SELECTIONS = {"0.50:0.95": slice(None), "0.50": slice(0, 1), "0.75": slice(5, 6)}
"""The parts of `_IOU_THRESHOLDS` that the summary averages over, by their names in it."""


class CocoScores(NamedTuple):
    """The scores of a detector by COCO's rules.

    Attributes:
        class_aps: Each class's AP, averaged over IoU 0.5 to 0.95, or None if it has no objects.
        stats: The twelve statistics of `COCOeval.stats`. One that has no objects is -1.
        summary: Those statistics, as `COCOeval.summarize` prints them.
    """

    class_aps: dict[str, float | None]
    stats: list[float]
    summary: str

    @property
    def mean_ap_at_iou_50(self) -> float:
        """The mean AP at IoU 0.5."""
        return self.stats[1]


class _MatchInputs(NamedTuple):
    """The G objects, the D detections and the P candidate matches of one or more images."""

    gt_class_indices: np.ndarray  # (G,)
    gt_areas: np.ndarray  # (G,); -1 for an object that is always ignored
    gt_is_crowd: np.ndarray  # (G,)
    class_indices: np.ndarray  # (D,)
    areas: np.ndarray  # (D,)
    scores: np.ndarray  # (D,)
    ranks: np.ndarray  # (D,); by descending score within the image and class
    pairs: np.ndarray  # (P, 2); a detection and an object of its class, with an IoU of 0.5 or more
    pair_ious: np.ndarray  # (P,)


def compute_coco_scores(
    examples: Sequence[Example], detections: Sequence[Sequence[Detection]], classes: Sequence[str]
) -> CocoScores:
    """Score each annotated example's `detections`, ignoring labels that are not in `classes`."""
    max_detections = compute_coco_max_detections(examples)
    detection_limits = (1, 10, max_detections)  # COCO's maxDets: per image and class
    inputs = _collect_match_inputs(examples, detections, classes, max_detections)
    order = np.lexsort((-inputs.scores, inputs.class_indices))
    class_starts = np.searchsorted(inputs.class_indices[order], range(1, len(classes)))
    rows_by_class = np.split(order, class_starts)
    aps = {}
    recalls = {}
    for area_name, area_range in _AREA_RANGES.items():
        aps[area_name], recalls[area_name] = _score_area_range(
            inputs, rows_by_class, area_range, detection_limits
        )

    stats = []
    lines = []

    def add_statistic(name: str, values: np.ndarray, iou: str, area: str, limit: int) -> None:
        values = values[:, _IOU_SELECTIONS[iou]]
        stats.append(-1.0 if np.isnan(values).all() else float(np.nanmean(values)))
        lines.append(
            f" Average {name:<10} (A{name[0]}) @[ IoU={iou:<9} | area={area:>6} | "
            f"maxDets={limit:>3} ] = {stats[-1]:.3f}"
        )

    for iou in _IOU_SELECTIONS:
        add_statistic("Precision", aps["all"], iou, "all", max_detections)
    for area in "small", "medium", "large":
        add_statistic("Precision", aps[area], "0.50:0.95", area, max_detections)
    for index, limit in enumerate(detection_limits):
        add_statistic("Recall", recalls["all"][..., index], "0.50:0.95", "all", limit)
    for area in "small", "medium", "large":
        add_statistic("Recall", recalls[area][..., -1], "0.50:0.95", area, max_detections)
    class_aps = [None if np.isnan(ap) else ap for ap in aps["all"].mean(1).tolist()]
    return CocoScores(dict(zip(classes, class_aps)), stats, "\n".join(lines))


def convert_to_coco_boxes(boxes: np.ndarray) -> np.ndarray:
    """Convert the first four columns of `boxes` from inclusive corners to (N, 4) bboxes."""
    return np.hstack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2] + 1])


def _score_area_range(
    inputs: _MatchInputs,
    rows_by_class: Sequence[np.ndarray],
    area_range: tuple[float, float],
    detection_limits: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the APs, as (classes, IoU thresholds), and the recalls, with an axis for the limits.

    Both are NaN for a class that has no object in `area_range`.
    """
    min_area, max_area = area_range
    is_counted = ~inputs.gt_is_crowd & (inputs.gt_areas >= min_area) & (inputs.gt_areas <= max_area)
    is_outside_range = (inputs.areas < min_area) | (inputs.areas > max_area)
    is_matched, is_true_positive = _match_detections(inputs, is_counted)
    gt_counts = np.bincount(inputs.gt_class_indices[is_counted], minlength=len(rows_by_class))

    aps = np.full((len(rows_by_class), len(_IOU_THRESHOLDS)), np.nan)
    recalls = np.full((*aps.shape, len(detection_limits)), np.nan)
    for class_index in np.flatnonzero(gt_counts).tolist():
        rows = rows_by_class[class_index]
        gt_count = gt_counts[class_index]
        ranks = inputs.ranks[rows]
        is_inside_range = ~is_outside_range[rows]
        for iou_index in range(len(_IOU_THRESHOLDS)):
            true_positives = np.flatnonzero(is_true_positive[iou_index, rows])
            false_positive_counts = np.cumsum(is_inside_range & ~is_matched[iou_index, rows])
            aps[class_index, iou_index] = _compute_ap(
                false_positive_counts[true_positives], gt_count
            )
            is_within_limit = ranks[true_positives, None] < detection_limits
            recalls[class_index, iou_index] = is_within_limit.sum(0) / gt_count
    return aps, recalls


def _compute_ap(false_positive_counts: np.ndarray, gt_count: int) -> float:
    """Return the 101-point AP, given the number of false positives before each true positive."""
    true_positive_counts = np.arange(1, len(false_positive_counts) + 1)
    precisions = true_positive_counts / (true_positive_counts + false_positive_counts)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    sample_indices = np.searchsorted(true_positive_counts / gt_count, _RECALL_THRESHOLDS)
    return float(np.append(envelope, 0)[sample_indices].mean())


def _match_detections(
    inputs: _MatchInputs, is_counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match detections to objects greedily, in order of descending score.

    A detection prefers a counted object, then the highest IoU, then the last object. Detections
    of equal rank differ in image or class and never compete, so they are all matched at once.

    Args:
        inputs: The candidate matches.
        is_counted: (G,) bool. False for an object that is ignored.

    Returns:
        Two (IoU thresholds, D) masks: the detections that matched any object, and those that
        matched a counted one.
    """
    detection_indices, gt_indices = inputs.pairs.T
    pair_ranks = inputs.ranks[detection_indices]
    order = np.lexsort(
        (-gt_indices, -inputs.pair_ious, ~is_counted[gt_indices], detection_indices, pair_ranks)
    )
    rank_starts = np.searchsorted(pair_ranks[order], range(inputs.ranks.max(initial=0) + 2))
    is_gt_taken = np.zeros((len(_IOU_THRESHOLDS), len(is_counted)), bool)
    is_matched = np.zeros((len(_IOU_THRESHOLDS), len(inputs.ranks)), bool)
    is_true_positive = np.zeros_like(is_matched)
    for start, stop in pairwise(rank_starts):
        if start == stop:
            continue
        pairs = order[start:stop]
        for iou_index, threshold in enumerate(_IOU_THRESHOLDS):
            is_available = ~is_gt_taken[iou_index, gt_indices[pairs]]
            candidates = pairs[(inputs.pair_ious[pairs] >= threshold) & is_available]
            # The first candidate of each detection is its preferred one.
            matches = candidates[np.diff(detection_indices[candidates], prepend=-1) != 0]
            matched_gt = gt_indices[matches]
            is_gt_taken[iou_index, matched_gt] = ~inputs.gt_is_crowd[matched_gt]
            is_matched[iou_index, detection_indices[matches]] = True
            is_true_positive[iou_index, detection_indices[matches]] = is_counted[matched_gt]
    return is_matched, is_true_positive


def _collect_match_inputs(
    examples: Sequence[Example],
    detections: Sequence[Sequence[Detection]],
    classes: Sequence[str],
    max_detections: int,
) -> _MatchInputs:
    find_class_index = make_class_lookup(classes)
    images = sorted(zip(examples, detections), key=lambda image: _get_tie_break_key(image[0]))
    parts = []
    pair_offsets = np.zeros(2, int)
    for example, image_detections in images:
        array = DetectionArray.from_detections(image_detections)
        part = _compute_image_inputs(example, array, find_class_index, max_detections)
        parts.append(part._replace(pairs=part.pairs + pair_offsets))
        pair_offsets += len(part.scores), len(part.gt_areas)
    return _MatchInputs(*map(np.concatenate, zip(*parts)))


def _compute_image_inputs(
    example: Example,
    detections: DetectionArray,
    find_class_index: Callable[[str], int],
    max_detections: int,
) -> _MatchInputs:
    if example.coco and example.coco.objects and example.coco.bboxes is not None:
        objects = example.coco.objects  # unrepaired, as pycocotools sees them
        gt_bboxes = example.coco.bboxes
    else:
        assert example.objects
        objects = example.objects
        gt_bboxes = convert_to_coco_boxes(objects.boxes)
    gt_class_indices = np.fromiter(map(find_class_index, objects.names), np.int32)

    class_indices = np.fromiter(map(find_class_index, detections.labels), np.int32)
    scores = detections.rows[:, 4]
    order = np.lexsort((-scores, class_indices))
    ranks = np.arange(len(order)) - np.searchsorted(class_indices[order], class_indices[order])
    is_scored = (ranks < max_detections) & (class_indices[order] >= 0)
    order = order[is_scored]
    bboxes = convert_to_coco_boxes(detections.rows[order])

    pairs = np.argwhere(class_indices[order, None] == gt_class_indices)
    ious = _compute_pair_ious(
        bboxes[pairs[:, 0]], gt_bboxes[pairs[:, 1]], objects.crowd[pairs[:, 1]]
    )
    is_candidate = ious >= _IOU_THRESHOLDS[0]
    return _MatchInputs(
        gt_class_indices=gt_class_indices,
        # COCO ignores an object whose area is in no range, which is what "difficult" means.
        gt_areas=np.where(objects.difficult | (gt_class_indices < 0), -1, objects.areas),
        gt_is_crowd=objects.crowd,
        class_indices=class_indices[order],
        areas=bboxes[:, 2] * bboxes[:, 3],
        scores=scores[order],
        ranks=ranks[is_scored].astype(np.int32),
        pairs=pairs[is_candidate],
        pair_ious=ious[is_candidate],
    )


def _compute_pair_ious(
    bboxes: np.ndarray, gt_bboxes: np.ndarray, is_crowd: np.ndarray
) -> np.ndarray:
    """Return each row's IoU. For a crowd, that is the fraction of the detection inside it."""
    starts = np.maximum(bboxes[:, :2], gt_bboxes[:, :2])
    ends = np.minimum(bboxes[:, :2] + bboxes[:, 2:], gt_bboxes[:, :2] + gt_bboxes[:, 2:])
    intersections = (ends - starts).clip(0).prod(1)
    areas = bboxes[:, 2] * bboxes[:, 3]
    unions = np.where(is_crowd, areas, areas + gt_bboxes[:, 2] * gt_bboxes[:, 3] - intersections)
    return np.divide(intersections, unions, out=np.zeros(len(unions)), where=intersections > 0)


def _get_tie_break_key(example: Example) -> tuple[Any, ...]:
    """Return the order in which pycocotools ranks equal scores, which is that of the image ids."""
    image_id = example.coco.id if example.coco else 0
    return example.part_index, type(image_id).__name__, image_id
