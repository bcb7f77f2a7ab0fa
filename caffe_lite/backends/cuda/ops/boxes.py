"""Box coding, matching, sampling, top-k and NMS on a GPU."""

import math

import numpy as np

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.cuda.launcher import count_chunks
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.boxes import BoxSample, MatchThresholds, SampleDivisor

_SORTED_RUN_LENGTH = 512
_NMS_TILE_SIZE = 256


class CudaBoxOps(CudaDevice):
    """`BoxOps` through kernels/{boxes,nms,top_k,rows}.cu."""

    def generate_anchors(
        self, base_anchors: Array, height: int, width: int, stride: float
    ) -> Array:
        anchor_count = len(base_anchors)
        anchors = self.empty((height * width * anchor_count, 4))
        self.kernels.launch(
            "generate_anchors", anchors.size, base_anchors, anchor_count, width, stride, anchors
        )
        return anchors

    def compute_inside_mask(self, boxes: Array, im_info: Array, border: float) -> Array:
        inside_mask = self.empty((len(boxes),), bool)
        self.kernels.launch("compute_inside_mask", len(boxes), boxes, im_info, border, inside_mask)
        return inside_mask

    def encode_boxes(
        self, boxes: Array, gt_boxes: Array, matched_gt_indices: Array, deltas: Array
    ) -> None:
        thread_count = 2 * len(boxes)
        self.kernels.launch(
            "encode_boxes", thread_count, boxes, gt_boxes, len(gt_boxes), matched_gt_indices, deltas
        )

    def decode_boxes(
        self, boxes: Array, deltas: Array, im_info: Array, out: Array, inclusive: bool = False
    ) -> None:
        self.kernels.launch("decode_boxes", out.size // 2, boxes, deltas, im_info, inclusive, out)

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
        boxes = self.empty((len(pair_indices), 4))
        box_class_count = 0 if deltas is None else deltas.shape[1]
        self.kernels.launch(
            "decode_rois",
            2 * len(boxes),
            rois,
            len(rois),
            deltas,
            box_class_count,
            delta_statistics,
            delta_statistics.shape[1],
            image_frames,
            len(image_frames),
            pair_indices,
            class_count,
            inclusive,
            boxes,
        )
        return boxes

    def mask_small_box_scores(
        self, scores: Array, boxes: Array, im_info: Array, min_size: float
    ) -> Array:
        anchor_count = scores.shape[1]
        out = self.empty((1, scores.size))
        self.kernels.launch(
            "mask_small_box_scores", out.size, scores, anchor_count, boxes, im_info, min_size, out
        )
        return out

    def match_boxes(
        self,
        boxes: Array,
        valid_mask: Array,
        gt_boxes: Array,
        gt_count: Array | None,
        thresholds: MatchThresholds,
    ) -> tuple[Array, Array]:
        box_count = len(boxes)
        ground_truth = (gt_boxes, len(gt_boxes), gt_count)
        best_iou_bits = None
        if thresholds.best_is_foreground:
            best_iou_bits = self.empty((len(gt_boxes),), np.uint64)
            best_iou_bits.fill(0)
            self.kernels.launch(
                "find_best_gt_ious", box_count, boxes, valid_mask, *ground_truth, best_iou_bits
            )
        matched_gt_indices = self.empty((box_count,), np.int32)
        candidate_mask = self.empty((2, box_count), bool)
        self.kernels.launch(
            "match_boxes",
            box_count,
            boxes,
            valid_mask,
            *ground_truth,
            best_iou_bits,
            thresholds.min_foreground_iou,
            thresholds.min_background_iou,
            thresholds.max_background_iou,
            thresholds.priority,
            matched_gt_indices,
            candidate_mask,
        )
        return matched_gt_indices, candidate_mask

    def apply_nms(
        self,
        boxes: Array,
        counts: Array,
        iou_threshold: float,
        capacity: int,
        kept_counts: Array,
        labels: Array | None = None,
    ) -> Array:
        group_count, box_count = boxes.shape[:2]
        tile_count = count_chunks(box_count, _NMS_TILE_SIZE)
        mask_shape = (group_count, tile_count, box_count, _NMS_TILE_SIZE // 32)
        masks = self.get_workspace("nms_masks", mask_shape, np.uint32)
        indices = self.empty((group_count, capacity), np.int32)
        sizes = (box_count, tile_count, counts)
        self.kernels.launch(
            "compute_nms_masks", masks.size, boxes, labels, *sizes, iou_threshold, masks
        )
        self.kernels.launch_blocks(
            "scan_nms_masks", group_count, masks, *sizes, capacity, indices, kept_counts
        )
        return indices

    def select_top_k(
        self,
        scores: Array,
        capacity: int,
        count: Array | None = None,
        score_threshold: float = math.nan,
    ) -> tuple[Array, Array]:
        group_count, length = scores.shape
        run_count = count_chunks(length, _SORTED_RUN_LENGTH)
        keys = self.empty((group_count, run_count * _SORTED_RUN_LENGTH), np.uint64)
        indices = self.empty((group_count, capacity), np.int32)
        counts = self.empty((group_count,), np.int32)
        indices.data.memset_async(0xFF, indices.nbytes)  # Every index becomes -1.
        block_count = group_count * run_count
        self.kernels.launch_blocks(
            "sort_score_runs", block_count, scores, length, count, score_threshold, run_count, keys
        )
        self.kernels.launch(
            "merge_score_runs", keys.size + group_count, keys, run_count, capacity, indices, counts
        )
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
        keys = self.empty(candidate_mask.shape)
        self.kernels.launch(
            "generate_sampling_keys", keys.size, candidate_mask, box_count, rng_key, keys
        )
        sample = BoxSample(self.empty((capacity,), np.int32), self.empty((2,), np.int32))
        ranked_indices, ranked_counts = self.select_top_k(keys, capacity)
        self.kernels.launch(
            "concatenate_samples",
            capacity + 1,
            ranked_indices,
            ranked_counts,
            box_count,
            min(max_foreground_count, capacity),
            capacity,
            sample.indices,
            sample.counts,
            sampled_count,
        )
        return sample

    def pack_indices(
        self, counts: Array, list_length: int, capacity: int, total_count: Array
    ) -> Array:
        indices = self.empty((capacity,), np.int32)
        self.kernels.launch(
            "pack_indices", capacity + 1, counts, len(counts), list_length, indices, total_count
        )
        return indices

    def concatenate_boxes(
        self, first: Array, first_count: Array | None, second: Array, second_count: Array | None
    ) -> tuple[Array, Array]:
        capacity = len(first) + len(second)
        boxes = self.empty((capacity, 4))
        valid_mask = self.empty((capacity,), bool)
        self.kernels.launch(
            "concatenate_boxes",
            boxes.size,
            first,
            len(first),
            first_count,
            second,
            len(second),
            second_count,
            boxes,
            valid_mask,
        )
        return boxes, valid_mask

    def gather_rows(
        self, rows: Array, indices: Array, out: Array, fill_value: float = 0, count: Array = None
    ) -> None:
        fill_bits = int(np.array(fill_value, out.dtype).view(np.int32))
        row_bits = rows.view(np.int32)
        out_bits = out.view(np.int32)
        self.kernels.launch(
            "gather_rows", out.size, row_bits, *rows.shape, indices, count, fill_bits, out_bits
        )

    def scatter_add_rows(self, rows: Array, indices: Array, out: Array) -> None:
        out.fill(0)
        self.kernels.launch(
            "scatter_add_rows", rows.size, rows, rows.shape[1], indices, len(out), out
        )

    def fill_sampled_rows(
        self, sample: BoxSample, values: Array, divisor: SampleDivisor, out: Array
    ) -> None:
        width = out.shape[1]
        self.kernels.launch(
            "fill_sampled_rows", len(sample.indices) * width, *sample, values, width, divisor, out
        )

    def expand_by_class(self, rows: Array, labels: Array, out: Array) -> None:
        row_stride = 4 if len(rows) > 1 else 0
        self.kernels.launch(
            "expand_by_class", out.size, rows, row_stride, labels, out.shape[1], out
        )
