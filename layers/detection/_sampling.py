"""Random sampling of boxes by their IoU with the ground truth.

For one image, gt_boxes is (G, 5): x1, y1, x2, y2 and the class. For a batch, a sixth column holds
the image's index.
"""

import math
from typing import NamedTuple

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.boxes import BoxOps, BoxSample, MatchThresholds
from caffe_lite.config.settings import TrainSettings
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob

from ..common.shapes import strip_trailing_ones
from ._base import DetectionLayer, read_box_rows


class ImageBoxes(NamedTuple):
    """The boxes of one image."""

    boxes: Array
    """(M, 4), possibly with padding rows."""
    valid_count: Array | None = None
    """(1,) int32: the number of rows before the padding, or None if there is no padding."""
    row_indices: Array | None = None
    """(M,) int32: each box's row in the blob of a batch, or None for a single image."""


class RoISample(NamedTuple):
    """The RoIs sampled from one image."""

    candidates: Array
    """(G + M, 4): the ground-truth boxes, and then the proposals."""
    selection: BoxSample
    """The sampled rows of `candidates`, foreground first."""
    matched_gt_indices: Array
    """For each sampled RoI, the index of its ground-truth box, or -1 for the background."""


def keeps_all_rois(train: TrainSettings) -> bool:
    """Return whether every eligible RoI is kept, so that a later layer can mine the hard ones."""
    return train.BATCH_SIZE < 0 or train.USE_OHEM


def get_sample_capacity(train: TrainSettings, sample_size: int, candidate_count: int) -> int:
    """Return the maximum number of RoIs that `sample_rois` selects."""
    # If the foreground and background IoU ranges overlap, a RoI can be sampled once for each.
    max_count = 2 * candidate_count if train.BG_THRESH_HI > train.FG_THRESH else candidate_count
    return max_count if keeps_all_rois(train) else min(sample_size, max_count)


def sample_rois(
    ops: BoxOps,
    train: TrainSettings,
    ground_truth: ImageBoxes,
    proposals: ImageBoxes,
    *,
    sample_size: int,
    rng_key: Array,
    sampled_count: Array,
) -> RoISample:
    """Sample the foreground and background RoIs of one image, as Fast R-CNN does.

    Args:
        ops: The device that holds the arrays.
        train: The IoU thresholds and FG_FRACTION.
        ground_truth: The objects, which are candidates too.
        proposals: The other candidates.
        sample_size: The maximum number of RoIs, unless `keeps_all_rois`.
        rng_key: (1,) uint64.
        sampled_count: A (1,) int32 array that receives the number of sampled RoIs.
    """
    gt_boxes, gt_count, _ = ground_truth
    candidates, valid_mask = ops.concatenate_boxes(
        gt_boxes, gt_count, proposals.boxes, proposals.valid_count
    )
    thresholds = MatchThresholds(train.FG_THRESH, train.BG_THRESH_LO, train.BG_THRESH_HI)
    best_gt_indices, candidate_mask = ops.match_boxes(
        candidates, valid_mask, gt_boxes, gt_count, thresholds
    )
    capacity = get_sample_capacity(train, sample_size, len(candidates))
    max_foreground = capacity if keeps_all_rois(train) else round(train.FG_FRACTION * sample_size)
    selection = ops.sample_boxes(candidate_mask, rng_key, max_foreground, capacity, sampled_count)
    matched_gt_indices = ops.empty((capacity,), np.int32)
    ops.gather_rows(
        best_gt_indices[:, None],
        selection.indices,
        matched_gt_indices[:, None],
        fill_value=-1,
        count=selection.counts[:1],  # Only the foreground is matched.
    )
    return RoISample(candidates, selection, matched_gt_indices)


class SamplingLayer(DetectionLayer):
    """A layer that has gt_boxes as a bottom and samples each image of a batch independently."""

    uses_rng = True

    def update_rng_key(self) -> None:
        """Store the key of the pass, and then the key that each image would have if run alone."""
        batch_size = self.context.cfg.TRAIN.IMS_PER_BATCH
        start = self.context.pass_index * batch_size
        image_keys = [self.derive_rng_key(pass_index=start + index) for index in range(batch_size)]
        self.rng_key.assign_if_changed([self.derive_rng_key(), *image_keys])

    def _read_image_keys(self, batch_size: int) -> list[Array]:
        """Return a (1,) uint64 random key for each image."""
        keys = self.rng_key.read()
        if batch_size == 1:
            return [keys[:1]]
        return [keys[index + 1 : index + 2] for index in range(batch_size)]

    def _get_batch_size(self, gt_shape: Shape) -> int:
        """Return the number of images that gt_boxes of this shape describes."""
        row_shape = strip_trailing_ones(gt_shape)[1:]
        if row_shape not in ((5,), (6,)):
            raise LayerError(
                f"gt_boxes must have shape (rows, 5), or (rows, 6) for a batch, not {gt_shape}",
                "bottom",
            )
        return 1 if row_shape == (5,) else self.context.cfg.TRAIN.IMS_PER_BATCH

    def _explain_batch_size(self, gt_shape: Shape) -> str:
        if gt_shape[1] == 6:
            return f"TRAIN.IMS_PER_BATCH is {self._get_batch_size(gt_shape)}"
        return "gt_boxes has no sixth column for the image index"

    def _validate_gt_boxes(
        self, blob: Blob, class_count: float = math.inf, class_advice: str = ""
    ) -> None:
        """Check gt_boxes if it is on the host. `class_advice` follows a class that is too large."""
        gt_boxes = blob.values.read_host_if_available()
        if gt_boxes is None:
            return
        gt_boxes = gt_boxes.reshape(gt_boxes.shape[:2])
        is_valid = np.isfinite(gt_boxes).all(1) & (gt_boxes[:, 2:4] > gt_boxes[:, :2] - 1).all(1)
        is_valid &= (gt_boxes[:, 4] >= 0) & (gt_boxes[:, 4] < class_count)
        if not is_valid.all():
            row = gt_boxes[~is_valid][0]
            class_rule = f", and a class below {class_count}" if class_count < math.inf else ""
            advice = class_advice if row[4] >= class_count else ""
            raise LayerError(
                f"ground truth {row.tolist()} is not (x1, y1, x2, y2, class) with x1 <= x2 "
                f"and y1 <= y2{class_rule}{advice}"
            )
        self._validate_image_indices(gt_boxes[:, 5:], blob.values.shape, "a ground-truth box")

    def _validate_image_indices(
        self, image_indices: np.ndarray, gt_shape: Shape, description: str
    ) -> None:
        is_valid = (image_indices >= 0) & (image_indices < self._get_batch_size(gt_shape))
        if not is_valid.all():
            raise LayerError(
                f"{description} has image index {image_indices[~is_valid][0]:g}, but "
                f"{self._explain_batch_size(gt_shape)}"
            )

    def _split_gt_boxes(self, blob: Blob) -> list[ImageBoxes]:
        rows = read_box_rows(blob)
        batch_size = self._get_batch_size(blob.values.shape)
        return self._split_by_image(
            blob, rows[:, :4], rows[:, 5:], batch_size=batch_size, capacity=len(rows)
        )

    def _split_by_image(
        self, blob: Blob, boxes: Array, image_indices: Array, *, batch_size: int, capacity: int
    ) -> list[ImageBoxes]:
        """Group the rows of `blob` by image, with at most `capacity` rows in each group.

        `boxes` (M, 4) and `image_indices` (M, 1) are columns of the blob.
        """
        ops = self.ops
        row_count = blob.values.read_row_count()
        if batch_size == 1:
            return [ImageBoxes(boxes, row_count)]
        rows, counts = ops.group_rows_by_image(image_indices, row_count, batch_size, capacity)
        if ops.on_host:
            rows = rows[:, : counts.max()]
        grouped = ops.empty((*rows.shape, 4))
        ops.gather_rows(boxes, rows.reshape(rows.size), grouped.reshape(rows.size, 4))
        return [ImageBoxes(grouped[i], counts[i : i + 1], rows[i]) for i in range(batch_size)]
