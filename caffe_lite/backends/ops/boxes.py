"""The operations from which the detection layers and the postprocessing are composed.

Their outputs have a fixed capacity, so that the host never needs to read a length:

- A count is a (1,) int32 array of the valid leading rows. None means that all rows are valid.
- Indices are int32, and are padded to their capacity with -1. An index that is out of range is
  treated like -1.
- An array that is called strided may be a range of columns of a wider matrix.
"""

import math
from abc import abstractmethod
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from caffe_lite.backends.device import Array, Device


class MatchPriority(IntEnum):
    """The category of a box that qualifies as both foreground and background."""

    BOTH = 0
    FOREGROUND = 1
    BACKGROUND = 2


class MatchThresholds(NamedTuple):
    """The ranges of a box's highest IoU that make it foreground or background."""

    min_foreground_iou: float
    min_background_iou: float
    max_background_iou: float
    """Exclusive, unlike the two minimums."""
    best_is_foreground: bool = False
    """Whether a box with a ground-truth box's highest IoU, above 0 and ties included, qualifies."""
    priority: MatchPriority = MatchPriority.BOTH


class BoxSample(NamedTuple):
    """The boxes that `sample_boxes` has selected."""

    indices: Array
    """(capacity,) int32: the foreground, then the background, then -1."""
    counts: Array
    """(2,) int32: the number of foreground and of background boxes."""


class SampleDivisor(IntEnum):
    """The number by which `fill_sampled_rows` divides a value."""

    NONE = 0
    CATEGORY_COUNT = 1
    """The number of sampled boxes in the row's category, foreground or background."""
    TOTAL_COUNT = 2
    """The number of all sampled boxes."""


class BoxOps(Device):
    """Box geometry and row selection. `im_info` starts with an image's height, width and scale."""

    # Geometry

    @abstractmethod
    def generate_anchors(
        self, base_anchors: Array, height: int, width: int, stride: float
    ) -> Array:
        """Return the (A, 4) `base_anchors` shifted to every cell, as (height * width * A, 4)."""

    @abstractmethod
    def compute_inside_mask(self, boxes: Array, im_info: Array, border: float) -> Array:
        """Return an (M,) bool mask of the (M, 4) boxes at most `border` outside the image."""

    @abstractmethod
    def encode_boxes(
        self, boxes: Array, gt_boxes: Array, matched_gt_indices: Array, deltas: Array
    ) -> None:
        """Write the (M, 4) `deltas` from each box to its ground-truth box, or zeros if it has none.

        `boxes` is (M, 4) and `gt_boxes` is (G, 4), both strided. `matched_gt_indices` is (M,).
        """

    @abstractmethod
    def decode_boxes(
        self, boxes: Array, deltas: Array, im_info: Array, out: Array, inclusive: bool = False
    ) -> None:
        """Apply `deltas` to `boxes`, and write them to `out` clipped to the image. All are (M, 4).

        `inclusive` subtracts 1 from x2 and y2, as in `structures.boxes.decode_boxes`.
        """

    @abstractmethod
    def decode_rois(
        self,
        rois: Array,
        deltas: Array | None,
        delta_statistics: Array,
        image_frames: Array,
        pair_indices: Array,
        class_count: int,
        inclusive: bool,
    ) -> Array:
        """Return the (P, 4) boxes of (RoI, class) pairs, in the pixels of the original images.

        Args:
            rois: (R, 5).
            deltas: (R, set_count, 4), where the last set also serves all later classes. With None,
                the RoIs are only scaled, and not clipped.
            delta_statistics: (2, 4 * n), means and stds that repeat along a RoI's deltas.
            image_frames: (N, 6): each original image's height and width, and the four factors that
                scale a RoI's coordinates to it.
            pair_indices: (P,), each roi_index * class_count + class_index. -1 gives zeros.
            class_count: K.
            inclusive: As in `decode_boxes`.
        """

    @abstractmethod
    def mask_small_box_scores(
        self, scores: Array, boxes: Array, im_info: Array, min_size: float
    ) -> Array:
        """Return the strided `scores` of the (M, 4) `boxes` as (1, M), with NaN for small boxes.

        A box is small if its width or height is below `min_size` times the image's scale.
        """

    @abstractmethod
    def match_boxes(
        self,
        boxes: Array,
        valid_mask: Array,
        gt_boxes: Array,
        gt_count: Array | None,
        thresholds: MatchThresholds,
    ) -> tuple[Array, Array]:
        """Match the (M, 4) `boxes` in the (M,) bool `valid_mask` to the strided (G, 4) `gt_boxes`.

        Returns:
            matched_gt_indices: (M,), the ground-truth box with the highest IoU, or -1.
            candidate_mask: (2, M) bool, the foreground and the background boxes.
        """

    @abstractmethod
    def apply_nms(
        self,
        boxes: Array,
        counts: Array,
        iou_threshold: float,
        capacity: int,
        kept_counts: Array,
        labels: Array | None = None,
    ) -> Array:
        """Run greedy non-maximum suppression on each of B groups of boxes.

        Args:
            boxes: (B, M, 4), sorted by descending score.
            counts: (B,) int32, the valid boxes in each group.
            iou_threshold: A box is suppressed if its IoU with a kept box exceeds this.
            capacity: The maximum number of boxes to keep in each group.
            kept_counts: (B,) int32. Receives the number of kept boxes in each group.
            labels: (B, M) float32. If provided, only boxes with equal labels suppress each other.

        Returns:
            (B, capacity) indices of the kept boxes, among all B * M.
        """

    # Row selection

    @abstractmethod
    def select_top_k(
        self,
        scores: Array,
        capacity: int,
        count: Array | None = None,
        score_threshold: float = math.nan,
    ) -> tuple[Array, Array]:
        """Select up to `capacity` of the first `count` scores in each row of the (B, M) `scores`.

        NaN and scores at or below `score_threshold` are never selected.

        Returns:
            indices: (B, capacity) among all B * M, by descending score and then by index.
            counts: (B,) int32, the number selected in each row.
        """

    @abstractmethod
    def sample_boxes(
        self,
        candidate_mask: Array,
        rng_key: Array,
        max_foreground_count: int,
        capacity: int,
        sampled_count: Array,
    ) -> BoxSample:
        """Sample foreground boxes, and then background boxes up to `capacity` in total.

        `candidate_mask` is the (2, M) result of `match_boxes`. The boxes with the smallest random
        numbers under the (1,) uint64 `rng_key` are selected. `sampled_count` receives their count.
        """

    def group_rows_by_image(
        self, image_indices: Array, count: Array | None, batch_size: int, capacity: int
    ) -> tuple[Array, Array]:
        """List each image's rows in order, given the (M, 1) float32 image index of each row.

        Returns:
            indices: (batch_size, capacity) row indices.
            counts: (batch_size,) int32, the number of rows of each image.
        """
        xp = self.xp
        is_in_image = xp.trunc(image_indices.T) == xp.arange(batch_size)[:, None]
        # Top-k breaks ties by index, so equal scores keep the rows in order.
        scores = xp.where(is_in_image, np.float32(0), np.float32(np.nan))
        indices, counts = self.select_top_k(scores, capacity, count)
        return xp.where(indices < 0, indices, indices % max(len(image_indices), 1)), counts

    @abstractmethod
    def pack_indices(
        self, counts: Array, list_length: int, capacity: int, total_count: Array
    ) -> Array:
        """Return the (capacity,) indices that concatenate the valid entries of B padded lists.

        List b has counts[b] valid entries, where `counts` is (B,) int32. The indices are among all
        B * list_length entries. `total_count` receives their count.
        """

    @abstractmethod
    def concatenate_boxes(
        self, first: Array, first_count: Array | None, second: Array, second_count: Array | None
    ) -> tuple[Array, Array]:
        """Concatenate the valid rows of the strided (M1, 4) `first` and (M2, 4) `second`.

        Returns:
            boxes: (M1 + M2, 4), padded with zeros.
            valid_mask: (M1 + M2,) bool.
        """

    @abstractmethod
    def gather_rows(
        self, rows: Array, indices: Array, out: Array, fill_value: float = 0, count: Array = None
    ) -> None:
        """Write rows[indices] to `out`, with `fill_value` for -1 and after the first `count`.

        `rows` is (M, W) and `out` is (P, W), both strided, and both float32 or both int32.
        `indices` is (P,).
        """

    @abstractmethod
    def scatter_add_rows(self, rows: Array, indices: Array, out: Array) -> None:
        """Zero the (M, W) `out`, and add the (P, W) `rows` at the (P,) `indices`, skipping -1.

        This is the gradient of `gather_rows`.
        """

    @abstractmethod
    def fill_sampled_rows(
        self, sample: BoxSample, values: Array, divisor: SampleDivisor, out: Array
    ) -> None:
        """Write values[0] to the sampled foreground rows of `out`, and values[1] to the background.

        `values` is (2, W) and `out` is (M, W). The other rows of `out` are unchanged.
        """

    @abstractmethod
    def expand_by_class(self, rows: Array, labels: Array, out: Array) -> None:
        """Zero the (M, K, 4) `out`, and write row i to out[i, labels[i]] for each label above 0.

        `rows` is (M, 4), or (1, 4) to repeat one row. `labels` is (M,) float32.
        """
