"""Ground-truth matching, RoI decoding and non-maximum suppression."""

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import HALF, ONE, ZERO, Array, Float

_NMS_CHUNK_SIZE = 128
"""The number of boxes that a vectorized loop compares before it tests for an early exit."""


@kernel
def match_boxes(
    corners: Array,
    gt_boxes: Array,
    ious: Array,
    iou_bits: Array,
    max_ious: Array,
    matched_gt_indices: Array,
    is_best_for_gt: Array,
) -> None:
    """Match each of M boxes to the ground-truth box with which it has the highest IoU.

    IoU is computed in float64 and in py-faster-rcnn's order of operations, because exact ties
    decide labels.

    Args:
        corners: (4, M) float64, the transposed boxes.
        gt_boxes: (G, 4) float64.
        ious: (M,) float64 scratch.
        iou_bits: `ious` viewed as int64.
        max_ious: (M,) float64 zeros. Receives each box's highest IoU.
        matched_gt_indices: (M,) int32, filled with -1. Receives the index of that IoU.
        is_best_for_gt: (M,) bool zeros. Set for a box that has the highest IoU, above 0, of some
            ground-truth box.
    """
    lefts = corners[0]
    tops = corners[1]
    rights = corners[2]
    bottoms = corners[3]
    for g in range(len(gt_boxes)):
        x1, y1, x2, y2 = _read_box(gt_boxes, g)
        gt_area = (x2 - x1 + 1) * (y2 - y1 + 1)
        for i in range(len(ious)):
            width = min(rights[i], x2) - max(lefts[i], x1) + 1
            height = min(bottoms[i], y2) - max(tops[i], y1) + 1
            area_sum = (rights[i] - lefts[i] + 1) * (bottoms[i] - tops[i] + 1) + gt_area
            iou = width * height / (area_sum - width * height)
            ious[i] = iou if (width > 0) & (height > 0) & (iou > 0) else 0.0
        # Non-negative floats are ordered like their bits, and an integer maximum vectorizes.
        max_bits = 0
        for i in range(len(ious)):
            is_better = (g == 0) | (ious[i] > max_ious[i])
            max_iou = ious[i] if is_better else max_ious[i]
            gt_index = g if is_better else matched_gt_indices[i]
            max_ious[i] = max_iou
            matched_gt_indices[i] = gt_index
            max_bits = max(max_bits, iou_bits[i])
        if max_bits:
            for i in range(len(ious)):
                is_best_for_gt[i] |= iou_bits[i] == max_bits


@inlined
def _read_box(boxes: Array, index: int) -> tuple[Float, Float, Float, Float]:
    return boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]


@inlined
def _clip_coordinate(value: Float, limit: Float) -> Float:
    """Clip `value` to [0, limit], propagating NaN."""
    value = limit if value > limit else value
    return ZERO if value < 0 else value


@kernel
def decode_rois(
    rois: Array,
    deltas: Array,
    delta_statistics: Array,
    image_frames: Array,
    pair_indices: Array,
    class_count: int,
    end_offset: np.float32,
    out: Array,
) -> None:
    """Write the box of each pair to the zeroed (P, 4) `out`. See `BoxOps.decode_rois`.

    `deltas` is (R, set_count, 4), and a set_count of 0 stands for no deltas. `end_offset`, 0 or 1,
    is subtracted from x2 and y2.
    """
    set_count = deltas.shape[1]
    period = delta_statistics.shape[1]
    means = delta_statistics[0]
    stds = delta_statistics[1]
    for i in range(len(pair_indices)):
        if not 0 <= pair_indices[i] < len(rois) * class_count:
            continue
        r = pair_indices[i] // class_count
        set_index = min(pair_indices[i] % class_count, set_count - 1)
        frame = image_frames[int(rois[r, 0]) if 0 <= rois[r, 0] < len(image_frames) else 0]
        for axis in range(2):  # x, then y
            start = rois[r, 1 + axis] * frame[2 + axis]
            end = rois[r, 3 + axis] * frame[4 + axis]
            if set_count:
                k = 4 * set_index % period + axis
                shift = deltas[r, set_index, axis] * stds[k] + means[k]
                log_scale = deltas[r, set_index, axis + 2] * stds[k + 2] + means[k + 2]
                size = end - start + ONE
                center = shift * size + (start + HALF * size)
                half_size = HALF * (np.exp(log_scale) * size)
                limit = frame[1 - axis] - ONE
                start = _clip_coordinate(center - half_size, limit)
                end = _clip_coordinate(center + half_size - end_offset, limit)
            out[i, axis] = start
            out[i, axis + 2] = end


@inlined
def _suppress_group(
    boxes: Array, labels: Array, iou_threshold: np.float32, survivors: Array, indices: Array
) -> int:
    """Test each box against the survivors so far, until `indices` is full. Return their count."""
    count = 0
    for i in range(len(boxes)):
        if count == len(indices):
            break
        x1, y1, x2, y2 = _read_box(boxes, i)
        area = (x2 - x1 + ONE) * (y2 - y1 + ONE)
        label = labels[i] if len(labels) else ZERO
        suppressor_count = 0
        for chunk_start in range(0, count, _NMS_CHUNK_SIZE):
            lefts = survivors[0, chunk_start:]
            tops = survivors[1, chunk_start:]
            rights = survivors[2, chunk_start:]
            bottoms = survivors[3, chunk_start:]
            areas = survivors[4, chunk_start:]
            survivor_labels = survivors[5, chunk_start:]
            for k in range(min(_NMS_CHUNK_SIZE, count - chunk_start)):
                width = max(min(x2, rights[k]) - max(x1, lefts[k]) + ONE, ZERO)
                height = max(min(y2, bottoms[k]) - max(y1, tops[k]) + ONE, ZERO)
                iou = width * height / (areas[k] + area - width * height)
                suppressor_count += (iou > iou_threshold) & (survivor_labels[k] == label)
            if suppressor_count:
                break
        if not suppressor_count:
            survivors[0, count] = x1
            survivors[1, count] = y1
            survivors[2, count] = x2
            survivors[3, count] = y2
            survivors[4, count] = area
            survivors[5, count] = label
            indices[count] = i
            count += 1
    return count


@kernel
def apply_nms(
    boxes: Array,
    labels: Array,
    counts: Array,
    iou_threshold: np.float32,
    survivors: Array,
    indices: Array,
    survivor_counts: Array,
) -> None:
    """Run greedy NMS on each of B groups of boxes.

    Args:
        boxes: (B, M, 4), sorted by descending score.
        labels: (B, M), or (B, 0) if boxes suppress each other regardless of their labels.
        counts: (B,) int32, the valid boxes in each group.
        iou_threshold: A box is suppressed if its IoU with a survivor exceeds this.
        survivors: (6, capacity) scratch for the survivors' corners, areas and labels.
        indices: (B, capacity) int32. Receives the survivors' indices among all B * M boxes.
        survivor_counts: (B,) int32. Receives the number of survivors in each group.
    """
    for group in range(len(boxes)):
        valid_boxes = boxes[group, : max(counts[group], 0)]
        out = indices[group]
        count = _suppress_group(valid_boxes, labels[group], iou_threshold, survivors, out)
        survivor_counts[group] = count
        for k in range(count):
            out[k] += group * boxes.shape[1]
