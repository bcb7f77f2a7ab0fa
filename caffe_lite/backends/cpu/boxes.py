"""Box operations on the CPU."""

import math

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice
from caffe_lite.backends.cpu.kernels import boxes as kernels
from caffe_lite.backends.cpu.kernels.elementwise import fill_uniform
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.boxes import (
    BoxOps,
    BoxSample,
    MatchPriority,
    MatchThresholds,
    SampleDivisor,
)
from caffe_lite.structures.anchors import generate_grid_anchors
from caffe_lite.structures.boxes import clip_boxes, decode_boxes, encode_boxes

_NAN = np.float32(np.nan)


class CpuBoxOps(CpuDevice, BoxOps):
    """Box operations in NumPy, with single-threaded kernels for matching, decoding and NMS."""

    def generate_anchors(
        self, base_anchors: Array, height: int, width: int, stride: float
    ) -> Array:
        return generate_grid_anchors(base_anchors, height, width, stride)

    def compute_inside_mask(self, boxes: Array, im_info: Array, border: float) -> Array:
        x1, y1, x2, y2 = boxes.T
        y_limit, x_limit = im_info[:2] + np.float32(border)
        return (x1 >= -border) & (y1 >= -border) & (x2 < x_limit) & (y2 < y_limit)

    def encode_boxes(
        self, boxes: Array, gt_boxes: Array, matched_gt_indices: Array, deltas: Array
    ) -> None:
        matched = _find_valid_indices(matched_gt_indices, len(gt_boxes))
        deltas.fill(0)
        deltas[matched] = encode_boxes(boxes[matched], gt_boxes[matched_gt_indices[matched]])

    def decode_boxes(
        self, boxes: Array, deltas: Array, im_info: Array, out: Array, inclusive: bool = False
    ) -> None:
        height, width = im_info[:2]
        out[...] = clip_boxes(decode_boxes(boxes, deltas, inclusive), height, width)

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
        if deltas is None:
            deltas = np.empty((0, 0, 4), np.float32)
        end_offset = np.float32(inclusive)
        out = np.zeros((len(pair_indices), 4), np.float32)
        kernels.decode_rois(
            rois, deltas, delta_statistics, image_frames, pair_indices, class_count, end_offset, out
        )
        return out

    def mask_small_box_scores(
        self, scores: Array, boxes: Array, im_info: Array, min_size: float
    ) -> Array:
        x1, y1, x2, y2 = boxes.T
        is_large = np.minimum(x2 - x1, y2 - y1) + 1 >= im_info[2] * np.float32(min_size)
        return np.where(is_large, scores.reshape(1, -1), _NAN)

    def match_boxes(
        self,
        boxes: Array,
        valid_mask: Array,
        gt_boxes: Array,
        gt_count: Array | None,
        thresholds: MatchThresholds,
    ) -> tuple[Array, Array]:
        max_ious = np.zeros(len(boxes))
        matched_gt_indices = np.full(len(boxes), -1, np.int32)
        is_best_for_gt = np.zeros(len(boxes), bool)
        rows = np.flatnonzero(valid_mask)
        max_ious[rows], matched_gt_indices[rows], is_best_for_gt[rows] = _find_best_matches(
            boxes[rows], gt_boxes[_get_valid_slice(gt_count)]
        )

        is_foreground = (matched_gt_indices >= 0) & (max_ious >= thresholds.min_foreground_iou)
        if thresholds.best_is_foreground:
            is_foreground |= is_best_for_gt
        is_background = valid_mask & (max_ious >= thresholds.min_background_iou)
        is_background &= max_ious < thresholds.max_background_iou
        if thresholds.priority == MatchPriority.FOREGROUND:
            is_background &= ~is_foreground
        elif thresholds.priority == MatchPriority.BACKGROUND:
            is_foreground &= ~is_background
        return matched_gt_indices, np.stack([is_foreground, is_background])

    def apply_nms(
        self,
        boxes: Array,
        counts: Array,
        iou_threshold: float,
        capacity: int,
        kept_counts: Array,
        labels: Array | None = None,
    ) -> Array:
        if labels is None:
            labels = np.empty((len(boxes), 0), np.float32)
        indices = np.full((len(boxes), capacity), -1, np.int32)
        scratch = np.empty((6, capacity), np.float32)
        threshold = np.float32(iou_threshold)
        kernels.apply_nms(boxes, labels, counts, threshold, scratch, indices, kept_counts)
        return indices

    def select_top_k(
        self,
        scores: Array,
        capacity: int,
        count: Array | None = None,
        score_threshold: float = math.nan,
    ) -> tuple[Array, Array]:
        valid_scores = scores[:, _get_valid_slice(count)]
        is_eligible = ~(np.isnan(valid_scores) | (valid_scores <= score_threshold))
        counts = np.minimum(is_eligible.sum(1), capacity).astype(np.int32)
        indices = np.full((len(scores), capacity), -1, np.int32)
        for row in np.flatnonzero(counts):
            k = counts[row]
            candidates = is_eligible[row].nonzero()[0]
            keys = -valid_scores[row, candidates]
            if k < len(candidates):
                # Sort only the top k, and those that tie with the last of them.
                shortlist = np.flatnonzero(keys <= np.partition(keys, k - 1)[k - 1])
                candidates = candidates[shortlist]
                keys = keys[shortlist]
            indices[row, :k] = candidates[keys.argsort(kind="stable")[:k]] + row * scores.shape[1]
        return indices, counts

    def sample_boxes(
        self,
        candidate_mask: Array,
        rng_key: Array,
        max_foreground_count: int,
        capacity: int,
        sampled_count: Array,
    ) -> BoxSample:
        box_count = candidate_mask.shape[1]
        random_numbers = np.empty(box_count, np.float32)
        fill_uniform(rng_key[0], random_numbers)
        ranked, counts = self.select_top_k(
            np.where(candidate_mask, -random_numbers, _NAN), capacity
        )
        foreground_count = min(counts[0], max_foreground_count)
        background_count = min(counts[1], capacity - foreground_count)
        sampled_count[0] = foreground_count + background_count
        indices = np.full(capacity, -1, np.int32)
        indices[:foreground_count] = ranked[0, :foreground_count]
        indices[foreground_count : sampled_count[0]] = ranked[1, :background_count] - box_count
        return BoxSample(indices, np.array([foreground_count, background_count], np.int32))

    def pack_indices(
        self, counts: Array, list_length: int, capacity: int, total_count: Array
    ) -> Array:
        valid_indices = np.flatnonzero(np.arange(list_length) < counts[:, None])[:capacity]
        total_count[0] = len(valid_indices)
        indices = np.full(capacity, -1, np.int32)
        indices[: len(valid_indices)] = valid_indices
        return indices

    def concatenate_boxes(
        self, first: Array, first_count: Array | None, second: Array, second_count: Array | None
    ) -> tuple[Array, Array]:
        valid_boxes = np.concatenate(
            [first[_get_valid_slice(first_count)], second[_get_valid_slice(second_count)]]
        )
        boxes = np.zeros((len(first) + len(second), 4), np.float32)
        boxes[: len(valid_boxes)] = valid_boxes
        return boxes, np.arange(len(boxes)) < len(valid_boxes)

    def gather_rows(
        self, rows: Array, indices: Array, out: Array, fill_value: float = 0, count: Array = None
    ) -> None:
        valid = _find_valid_indices(indices[_get_valid_slice(count)], len(rows))
        out[...] = fill_value
        out[valid] = rows[indices[valid]]

    def scatter_add_rows(self, rows: Array, indices: Array, out: Array) -> None:
        out.fill(0)
        valid = _find_valid_indices(indices, len(out))
        np.add.at(out, indices[valid], rows[valid])

    def fill_sampled_rows(
        self, sample: BoxSample, values: Array, divisor: SampleDivisor, out: Array
    ) -> None:
        counts = sample.counts.tolist()
        start = 0
        for count, value in zip(counts, values):  # the foreground, then the background
            denominator = (1, count, sum(counts))[divisor]
            out[sample.indices[start : start + count]] = value / np.float32(max(denominator, 1))
            start += count

    def expand_by_class(self, rows: Array, labels: Array, out: Array) -> None:
        foreground = np.flatnonzero((labels >= 1) & (labels < out.shape[1]))
        out.fill(0)
        out[foreground, labels[foreground].astype(int)] = (
            rows[foreground] if len(rows) > 1 else rows
        )


def _find_best_matches(boxes: Array, gt_boxes: Array) -> tuple[Array, Array, Array]:
    """Return the three (M,) outputs of `kernels.match_boxes` for (M, 4) boxes."""
    corners = np.ascontiguousarray(boxes.T, np.float64)
    gt_boxes = np.ascontiguousarray(gt_boxes, np.float64)
    scratch = np.empty(len(boxes))
    max_ious = np.zeros(len(boxes))
    gt_indices = np.full(len(boxes), -1, np.int32)
    is_best_for_gt = np.zeros(len(boxes), bool)
    kernels.match_boxes(
        corners, gt_boxes, scratch, scratch.view(np.int64), max_ious, gt_indices, is_best_for_gt
    )
    return max_ious, gt_indices, is_best_for_gt


def _get_valid_slice(count: Array | None) -> slice:
    return slice(None if count is None else max(count[0], 0))


def _find_valid_indices(indices: Array, row_count: int) -> Array:
    """Return the positions in the (M,) `indices` whose values are in range(row_count)."""
    is_valid = (indices >= 0) & (indices < row_count)
    return is_valid.nonzero()[0]
