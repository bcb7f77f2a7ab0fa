"""Fitting the input size and the anchors to a dataset's boxes."""

import logging
import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset, concatenate_objects
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.anchor_coverage import Anchors
from caffe_lite.imaging.transforms import compute_scale_factor
from caffe_lite.structures.anchors import generate_base_anchors

log = logging.getLogger("caffe_lite")

ANCHOR_BASE_SIZE = 16
"""The unit of anchor scales, in pixels."""
ALLOWED_BORDER = 10000
"""Every anchor is trained, as in later detectors, since an untrained one still makes proposals."""
MAX_SHORT_SIDE = 1024
"""Only objects that anchors would otherwise miss raise the short side beyond this."""

_DEFAULT_SHORT_SIDE = 384
"""Enough detail to distinguish most classes, at a size that a CPU trains quickly."""
_MIN_SHORT_SIDE = 160
_SIZE_MULTIPLE = 16
_STANDARD_ASPECT_RATIO = 5 / 3
"""That of py-faster-rcnn's 600 by 1000 pixels."""
_MAX_ASPECT_RATIO = 32
_MAX_INPUT_PIXELS = 22e6
_MAX_UPSCALING = 4

_PREFERRED_OBJECT_WIDTH = 36
"""In input pixels, which is over two feature cells. Narrower objects are often missed."""
_COVERED_CELLS = 1.75
"""Anchors overlap most objects of this many feature cells by IoU 0.5, and few of under one."""
_MIXED_SIZE_RATIO = 1 / _COVERED_CELLS
"""A lower quartile under this fraction of the median would measure less than one cell."""
_MIN_ANCHOR_SIZE = 12
_MIN_TARGET_SIZE = 16
_MIN_BOXES_PER_CLASS = 5
"""A class with fewer boxes may consist of labeling errors, so it cannot force a larger input."""

_SCALE_STEP = 1.6
"""The ratio of adjacent anchor sizes. A box halfway between two overlaps each by IoU 0.6."""
_MAX_SCALE_COUNT = 7
_RATIO_STEP = 2
_MAX_RATIO_COUNT = 5
_MAX_ANCHOR_RATIO = 16


@dataclass(frozen=True)
class AnchorFit:
    """The input size and the anchors for a dataset."""

    short_side: int
    max_size: int
    scales: tuple[float, ...]
    """The anchors' sizes, in units of ANCHOR_BASE_SIZE."""
    ratios: tuple[float, ...]
    """The anchors' heights divided by their widths."""
    min_proposal_size: int
    """RPN_MIN_SIZE, in the original image's pixels."""
    feat_stride: int

    def build_anchors(self) -> Anchors:
        """Return the anchors as the generated nets tile them."""
        base_anchors = generate_base_anchors(ANCHOR_BASE_SIZE, self.ratios, self.scales)
        return Anchors(base_anchors, self.feat_stride, ALLOWED_BORDER)


@dataclass(frozen=True)
class _BoxTable:
    """A dataset's G boxes that are not difficult, in the original images' pixels."""

    widths: np.ndarray
    heights: np.ndarray
    class_ids: np.ndarray
    image_sizes: np.ndarray
    """The (G, 2) height and width of each box's image. The arrays above are (G,)."""
    class_names: list[str]

    @property
    def narrow_sides(self) -> np.ndarray:
        return np.minimum(self.widths, self.heights)

    @property
    def sizes(self) -> np.ndarray:
        return np.sqrt(self.widths * self.heights)

    @property
    def effective_sizes(self) -> np.ndarray:
        """The sizes, limited because a thin box needs a nearby anchor however long it is."""
        return np.minimum(self.sizes, 2 * self.narrow_sides)

    @property
    def image_short_sides(self) -> np.ndarray:
        return self.image_sizes.min(axis=1)

    @property
    def image_aspect_ratio(self) -> float:
        """The 95th percentile of the images' long side divided by their short side."""
        return float(np.quantile(self.image_sizes.max(axis=1) / self.image_short_sides, 0.95))


class _ClassSize(NamedTuple):
    name: str
    box_size: float
    """A quantile of the sizes of the class's boxes, in pixels."""
    relative_size: float
    """The same quantile, as a fraction of the image's short side."""


def fit_anchors(dataset: Dataset, cfg: Config, feat_stride: int = 16) -> AnchorFit:
    """Choose the input size and the anchors. A size that is assigned in `cfg` is kept.

    Raises:
        CaffeError: The dataset has no usable box, or no feasible input size makes its objects
            large enough for anchors that are `feat_stride` pixels apart.
    """
    boxes = _collect_boxes(dataset)
    short_side, max_size = _choose_input_size(boxes, cfg, feat_stride)
    image_sizes, size_indices = np.unique(boxes.image_sizes, axis=0, return_inverse=True)
    factors = np.array([compute_scale_factor(size, short_side, max_size) for size in image_sizes])
    box_factors = factors[size_indices.ravel()]

    smallest = _find_smallest_class(boxes, boxes.effective_sizes * box_factors, quantile=0.5)
    if smallest.box_size < _get_min_object_size(feat_stride) - 1:
        log.warning(
            "with a short side of %d and MAX_SIZE %d, a typical '%s' measures %.0f px, which is "
            "too small for anchors %d px apart. Raise TEST.SCALES and TEST.MAX_SIZE",
            short_side,
            max_size,
            smallest.name,
            smallest.box_size,
            feat_stride,
        )

    size_range = compute_balanced_quantiles(
        boxes.sizes * box_factors, boxes.class_ids, [0.03, 0.97]
    )
    min_scale, max_scale = np.maximum(size_range, _MIN_ANCHOR_SIZE) / ANCHOR_BASE_SIZE
    min_ratio, max_ratio = compute_balanced_quantiles(
        boxes.heights / boxes.widths, boxes.class_ids, [0.05, 0.95]
    )
    min_ratio = max(min_ratio, 1 / _MAX_ANCHOR_RATIO)
    max_ratio = min(max_ratio, _MAX_ANCHOR_RATIO)
    return AnchorFit(
        short_side=short_side,
        max_size=max_size,
        scales=_make_geometric_series(min_scale, max_scale, _SCALE_STEP, _MAX_SCALE_COUNT),
        ratios=_make_geometric_series(min_ratio, max_ratio, _RATIO_STEP, _MAX_RATIO_COUNT),
        min_proposal_size=int(np.clip(np.quantile(boxes.narrow_sides, 0.01) / 2, 1, 16)),
        feat_stride=feat_stride,
    )


def compute_balanced_quantiles(
    values: np.ndarray, class_ids: np.ndarray, quantiles: list[float]
) -> np.ndarray:
    """Return `quantiles` of the (G,) `values`, with equal weight for each class, as in mean AP."""
    weights = 1 / np.bincount(class_ids)[class_ids]
    return np.asarray(np.quantile(values, quantiles, weights=weights, method="inverted_cdf"))


def _collect_boxes(dataset: Dataset) -> _BoxTable:
    objects, image_indices = concatenate_objects(dataset.examples)
    is_usable = ~objects.difficult
    if not is_usable.any():
        raise CaffeError(
            f"{dataset.name}: nothing to train on: the dataset has no objects, or only difficult "
            "ones"
        )
    boxes = objects.boxes[is_usable]
    widths, heights = (boxes[:, 2:] - boxes[:, :2] + 1).T
    class_ids = objects.get_class_ids(dataset.classes)[is_usable]
    image_sizes = np.array([example.size for example in dataset.examples])[image_indices[is_usable]]
    return _BoxTable(widths, heights, class_ids, image_sizes, dataset.classes)


def _choose_input_size(boxes: _BoxTable, cfg: Config, feat_stride: int) -> tuple[int, int]:
    """Return the short side and MAX_SIZE."""
    user_values = cfg.get_assigned_values()
    user_scales = user_values.get("TEST.SCALES") or user_values.get("TRAIN.SCALES")
    user_max_size = user_values.get("TEST.MAX_SIZE") or user_values.get("TRAIN.MAX_SIZE")
    aspect_ratio = min(max(boxes.image_aspect_ratio, _STANDARD_ASPECT_RATIO), _MAX_ASPECT_RATIO)
    if user_scales:
        short_side = statistics.median_high(user_scales)
    else:
        short_side = _choose_short_side(boxes, aspect_ratio)
        if not user_max_size:
            short_side = _enlarge_for_small_objects(short_side, boxes, feat_stride)
    return short_side, user_max_size or _round_to_multiple(short_side * aspect_ratio)


def _choose_short_side(boxes: _BoxTable, aspect_ratio: float) -> int:
    # Each class counts equally in mean AP, so a class of small objects decides even if it is rare.
    relative_widths = boxes.narrow_sides / boxes.image_short_sides
    class_medians = [
        np.median(relative_widths[boxes.class_ids == class_id])
        for class_id in np.unique(boxes.class_ids)
    ]
    preferred_side = _PREFERRED_OBJECT_WIDTH / np.quantile(class_medians, 0.1, method="lower")
    native_side = float(np.median(boxes.image_short_sides))
    short_side = max(
        min(native_side, _DEFAULT_SHORT_SIDE), min(preferred_side, 2 * native_side), _MIN_SHORT_SIDE
    )
    # A panorama gets no more pixels than an ordinary photograph.
    max_short_side = MAX_SHORT_SIDE * math.sqrt(_STANDARD_ASPECT_RATIO / aspect_ratio)
    return _round_to_multiple(min(short_side, max_short_side))


def _enlarge_for_small_objects(short_side: int, boxes: _BoxTable, feat_stride: int) -> int:
    """Return `short_side`, raised if necessary until anchors can cover the smallest class.

    The class's median box must be covered. Where a class mixes sizes, its lower quartile is
    covered too, if that is feasible.
    """
    median = _find_smallest_class(boxes, boxes.effective_sizes, quantile=0.5)
    quartile = _find_smallest_class(boxes, boxes.effective_sizes, quantile=0.25)
    min_size = _get_min_object_size(feat_stride)
    native_side = median.box_size / median.relative_size
    max_side = min(
        math.sqrt(_MAX_INPUT_PIXELS / boxes.image_aspect_ratio), _MAX_UPSCALING * native_side
    )
    is_mixed = quartile.relative_size < _MIXED_SIZE_RATIO * median.relative_size
    smallest = quartile if is_mixed and max_side * quartile.relative_size >= min_size else median
    target_side = max(_COVERED_CELLS * feat_stride, _MIN_TARGET_SIZE) / smallest.relative_size
    if target_side <= short_side:
        return short_side

    feasible_side = _SIZE_MULTIPLE * math.ceil(min(target_side, max_side) / _SIZE_MULTIPLE)
    enlarged_side = max(feasible_side, short_side)
    resized_box_size = enlarged_side * smallest.relative_size
    if resized_box_size < min_size:
        raise CaffeError(
            f"class '{smallest.name}' is too small for any anchor: its typical box measures "
            f"{smallest.box_size:.0f} px in images with a short side of {native_side:.0f} px. At "
            f"the largest default input size (short side {enlarged_side}) that is "
            f"{resized_box_size:.0f} px, and anchors {feat_stride} px apart need at least "
            f"{min_size}. Cut the images into tiles, or choose the size yourself with --set "
            f"TEST.SCALES [{_round_to_multiple(target_side)}]"
        )
    if enlarged_side > max(short_side, MAX_SHORT_SIDE):
        log.info(
            "Many boxes of '%s' measure only %.0f px, so the input's short side is %d px, and an "
            "iteration processes %.0f times the pixels of the default %d. Images cut into tiles "
            "would train faster",
            smallest.name,
            smallest.box_size,
            enlarged_side,
            (enlarged_side / _DEFAULT_SHORT_SIDE) ** 2,
            _DEFAULT_SHORT_SIDE,
        )
    return enlarged_side


def _find_smallest_class(boxes: _BoxTable, box_sizes: np.ndarray, *, quantile: float) -> _ClassSize:
    """Rank the classes by a `quantile` of their (G,) `box_sizes`, and return the 10th percentile.

    With up to ten classes, that is the smallest.
    """
    class_ids, counts = np.unique(boxes.class_ids, return_counts=True)
    relative_sizes = box_sizes / boxes.image_short_sides
    candidates = [
        _ClassSize(
            boxes.class_names[class_id - 1],
            float(np.quantile(box_sizes[boxes.class_ids == class_id], quantile)),
            float(np.quantile(relative_sizes[boxes.class_ids == class_id], quantile)),
        )
        for class_id in class_ids[counts >= min(_MIN_BOXES_PER_CLASS, counts.max())]
    ]
    candidates.sort(key=lambda candidate: candidate.relative_size)
    return candidates[(len(candidates) - 1) // 10]


def _get_min_object_size(feat_stride: int) -> int:
    return max(feat_stride, _MIN_ANCHOR_SIZE)


def _round_to_multiple(pixels: float) -> int:
    return _SIZE_MULTIPLE * round(pixels / _SIZE_MULTIPLE)


def _make_geometric_series(
    first: float, last: float, step: float, max_count: int
) -> tuple[float, ...]:
    """Return values of two significant digits from `first` to `last`, about `step` times apart."""
    count = min(1 + math.ceil(abs(math.log(last / first, step)) - 0.25), max_count)
    values = np.geomspace(first, last, count) if count > 1 else [math.sqrt(first * last)]
    return tuple(sorted({float(f"{value:.2g}") for value in values}))
