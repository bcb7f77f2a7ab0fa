"""The coverage of a dataset's ground-truth boxes by an RPN's anchors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from caffe_lite.datasets.dataset import Dataset, Example, concatenate_objects
from caffe_lite.imaging.transforms import compute_scale_factor

COVERAGE_IOU_THRESHOLDS = 0.5, 0.7


class AnchorGrid(Protocol):
    """The anchors of one feature map. `Anchors` and the built-in AnchorTargetLayer are grids."""

    @property
    def base_anchors(self) -> np.ndarray:
        """(A, 4) boxes of the cell at the origin."""

    @property
    def feat_stride(self) -> float:
        """The distance between adjacent cells, in pixels of the resized image."""

    @property
    def allowed_border(self) -> float:
        """The distance by which an anchor may cross the image's edge and still be trained."""


@dataclass
class Anchors:
    """An `AnchorGrid` that belongs to no net."""

    base_anchors: np.ndarray
    feat_stride: float
    allowed_border: float = 0


@dataclass
class AnchorCoverage:
    """The fit of anchors to a dataset's G boxes that are not difficult, in the dataset's order.

    Attributes:
        best_ious: (G,) float64. Each box's highest IoU with an anchor that fits inside its image.
        class_ids: (G,) int. Each box's class, counted from 1.
        examples_without_anchors: The images that no anchor fits inside.
    """

    best_ious: np.ndarray
    class_ids: np.ndarray
    examples_without_anchors: list[Example]

    def format_summary(self) -> str:
        """Return one line with the covered fraction at each threshold, and the median IoU."""
        ious = self.best_ious
        if not len(ious):
            return "There are no boxes for anchors to cover"
        fractions = " and ".join(
            f"{np.mean(ious >= threshold):.1%} at IoU {threshold}"
            for threshold in COVERAGE_IOU_THRESHOLDS
        )
        return f"Of {len(ious)} boxes, anchors cover {fractions}; median IoU {np.median(ious):.2f}"


def compute_anchor_coverage(
    dataset: Dataset, levels: Sequence[AnchorGrid], *, short_side: int, max_size: int
) -> AnchorCoverage:
    """Find each box's best anchor over all `levels`, in closed form and without decoding images.

    Args:
        dataset: The images and their boxes.
        levels: The anchors of each feature map.
        short_side: The size in pixels to which an image's shorter side is scaled.
        max_size: The limit on a scaled image's longer side.
    """
    examples = dataset.examples
    index_by_size: dict[tuple[int, int], int] = {}
    image_size_indices = np.array(
        [index_by_size.setdefault(example.size, len(index_by_size)) for example in examples], int
    )
    scales = np.array([compute_scale_factor(size, short_side, max_size) for size in index_by_size])
    objects, image_indices = concatenate_objects(examples)
    is_used = ~objects.difficult
    box_size_indices = image_size_indices[image_indices[is_used]]

    # The first axis of these arrays is (x, y).
    image_sizes = np.rint(np.array(list(index_by_size)).reshape(-1, 2).T[::-1] * scales)
    scaled_boxes = np.ascontiguousarray(objects.boxes[is_used].T) * scales[box_size_indices]
    box_min, box_max = np.split(scaled_boxes, 2)
    box_areas = (box_max - box_min + 1).prod(axis=0)
    box_centers = (box_min + box_max) / 2

    best_ious = np.zeros(len(box_size_indices))
    has_anchor = np.zeros(len(index_by_size), bool)
    for level in levels:
        stride = level.feat_stride
        border = level.allowed_border
        for anchor_min, anchor_max in level.base_anchors.astype(np.float64).reshape(-1, 2, 2, 1):
            # The range of cells at which this anchor lies inside an image of each size.
            first_cell = np.maximum(np.ceil((-border - anchor_min) / stride), 0)
            max_shift = np.minimum(image_sizes + border - anchor_max, image_sizes)
            last_cell = np.ceil(max_shift / stride) - 1
            anchor_fits = (first_cell <= last_cell).all(axis=0)
            has_anchor |= anchor_fits

            # Along each axis the intersection shrinks with the distance between the centers,
            # so the nearest valid cell has the highest IoU.
            nearest_cell = np.rint((box_centers - (anchor_min + anchor_max) / 2) / stride)
            shift = np.clip(nearest_cell, first_cell, last_cell[:, box_size_indices]) * stride
            intersection_min = np.maximum(box_min, anchor_min + shift)
            intersection_max = np.minimum(box_max, anchor_max + shift)
            intersections = np.maximum(intersection_max - intersection_min + 1, 0).prod(axis=0)
            intersections *= anchor_fits[box_size_indices]
            unions = box_areas + (anchor_max - anchor_min + 1).prod() - intersections
            best_ious = np.maximum(best_ious, intersections / unions)

    uncovered_indices = np.flatnonzero(~has_anchor[image_size_indices])
    return AnchorCoverage(
        best_ious,
        class_ids=objects.get_class_ids(dataset.classes)[is_used],
        examples_without_anchors=[examples[index] for index in uncovered_indices],
    )
