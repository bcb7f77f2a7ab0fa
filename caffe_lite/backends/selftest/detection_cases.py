"""The self-test cases for the RoI and box operations."""

import numpy as np

from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.boxes import MatchPriority, MatchThresholds, SampleDivisor
from caffe_lite.backends.ops.roi import MaxAlignParams
from caffe_lite.backends.selftest.runner import Computation, KernelCheck

CLASS_COUNT = 5
_STRIDE = 16
_SPATIAL_SCALE = 1 / _STRIDE


def _make_boxes(check: KernelCheck, box_count: int, column_count: int = 4) -> Array:
    """Return boxes with integer corners, so that IoUs tie. Any leading columns are zero."""
    limits = _STRIDE * np.array([check.size.width, check.size.height]) // 2 + 1

    def generate_boxes(rng: np.random.Generator) -> np.ndarray:
        boxes = rng.integers(0, limits, (box_count, 2, 2)).cumsum(1).reshape(box_count, 4)
        return np.pad(boxes, ((0, 0), (column_count - 4, 0)))

    return check.make_input(generate_boxes)


def _make_rois(check: KernelCheck) -> Array:
    return _make_boxes(check, check.size.roi_count, column_count=5)


def _make_strided_boxes(check: KernelCheck, box_count: int) -> Array:
    return _make_boxes(check, box_count, column_count=5)[:, 1:]


def _make_im_info(check: KernelCheck) -> Array:
    """Return an image that is smaller than the feature map's extent, so that boxes are clipped."""
    return check.make_input(lambda _: [14 * check.size.height, 14 * check.size.width, 1.5])


def prepare_roi_pooling(check: KernelCheck) -> Computation:
    """Run RoI max pooling in both passes."""
    ops = check.ops
    x = check.make_feature_map()
    rois = _make_rois(check)
    dy = check.make_activation(len(rois), 7, 7, x.shape[3])

    def compute_results() -> list[Array]:
        y = check.make_output(*dy.shape)
        dx = check.make_output(*x.shape)
        ops.roi_pool_forward(x, rois, _SPATIAL_SCALE, y)
        ops.roi_pool_backward(x, rois, _SPATIAL_SCALE, y, dy, dx)
        return [y, dx]

    return compute_results


def prepare_ps_roi_pooling(check: KernelCheck) -> Computation:
    """Run position-sensitive RoI pooling in both passes."""
    ops = check.ops
    rois = _make_rois(check)
    depth = min(check.size.channel_count, 21)
    x = check.make_feature_map(9 * depth)
    dy = check.make_activation(len(rois), 3, 3, depth)

    def compute_results() -> list[Array]:
        y = check.make_output(*dy.shape)
        dx = check.make_output(*x.shape)
        ops.ps_roi_pool_forward(x, rois, _SPATIAL_SCALE, y)
        ops.ps_roi_pool_backward(rois, _SPATIAL_SCALE, dy, dx)
        return [y, dx]

    return compute_results


def prepare_roi_align(check: KernelCheck) -> Computation:
    """Run RoIAlign in both passes, with an adaptive and a fixed number of samples."""
    ops = check.ops
    x = check.make_feature_map()
    rois = _make_rois(check)
    dy = check.make_activation(len(rois), 7, 7, x.shape[3])

    def compute_results() -> list[Array]:
        results = []
        for sampling_ratio in (0, 2):
            y = check.make_output(*dy.shape)
            dx = check.make_output(*x.shape)
            ops.roi_align_forward(x, rois, _SPATIAL_SCALE, sampling_ratio, y)
            ops.roi_align_backward(rois, _SPATIAL_SCALE, sampling_ratio, dy, dx)
            results += [y, dx]
        return results

    return compute_results


def prepare_roi_max_align(check: KernelCheck) -> Computation:
    """Run the max-pooling RoIAlign in both passes, with cubic and with bilinear samples."""
    ops = check.ops
    x = check.make_feature_map(min(check.size.channel_count, 16))
    rois = _make_rois(check)
    dy = check.make_activation(len(rois), 3, 4, x.shape[3])

    def compute_results() -> list[Array]:
        results = []
        for params in (MaxAlignParams(0.25, 4, 2), MaxAlignParams(0.0, 2, 1)):
            y = check.make_output(*dy.shape)
            dx = check.make_output(*x.shape)
            argmax = ops.empty(y.shape, np.uint8)
            ops.roi_max_align_forward(x, rois, _SPATIAL_SCALE, params, y, argmax)
            ops.roi_max_align_backward(rois, _SPATIAL_SCALE, params, dy, argmax, dx)
            results += [y, argmax, dx]
        return results

    return compute_results


def prepare_crop_and_resize(check: KernelCheck) -> Computation:
    """Run crop-and-resize, and its gradients by the features and by the RoIs."""
    ops = check.ops
    x = check.make_feature_map()
    rois = _make_rois(check)
    dy = check.make_activation(len(rois), 6, 7, x.shape[3])

    def compute_results() -> list[Array]:
        y = check.make_output(*dy.shape)
        dx = check.make_output(*x.shape)
        drois = ops.empty(rois.shape)
        ops.crop_and_resize_forward(x, rois, _SPATIAL_SCALE, y)
        ops.crop_and_resize_backward(rois, _SPATIAL_SCALE, dy, dx)
        ops.crop_and_resize_backward_rois(x, rois, _SPATIAL_SCALE, dy, drois)
        return [y, dx, drois]

    return compute_results


def prepare_box_coding(check: KernelCheck) -> Computation:
    """Generate anchors, decode deltas, and encode regression targets by class."""
    ops = check.ops
    row_count = check.size.roi_count
    base_boxes = _make_boxes(check, 3)
    strided_boxes = _make_strided_boxes(check, row_count)
    im_info = _make_im_info(check)
    boxes = _make_boxes(check, row_count)
    deltas = check.make_normal(row_count, 4)
    gt_indices = check.make_input(lambda rng: rng.integers(-1, 3, row_count), np.int32)
    labels = check.make_input(lambda rng: rng.integers(0, CLASS_COUNT, row_count))

    def compute_results() -> list[Array]:
        anchors = ops.generate_anchors(base_boxes, check.size.height, check.size.width, _STRIDE)
        encoded, decoded, decoded_inclusive = (ops.empty((row_count, 4)) for _ in range(3))
        targets, weights = (ops.empty((row_count, CLASS_COUNT, 4)) for _ in range(2))
        label_sums = ops.empty((3, 1))
        ops.decode_boxes(boxes, deltas, im_info, decoded)
        ops.decode_boxes(boxes, deltas, im_info, decoded_inclusive, inclusive=True)
        # The labels are integers, so their sum does not depend on the order of the additions.
        ops.scatter_add_rows(labels.reshape(row_count, 1), gt_indices, label_sums)
        ops.encode_boxes(strided_boxes, base_boxes, gt_indices, encoded)
        ops.expand_by_class(encoded, labels, targets)
        ops.expand_by_class(base_boxes[:1], labels, weights)
        inside_mask = ops.compute_inside_mask(anchors, im_info, border=2)
        return [anchors, inside_mask, decoded, decoded_inclusive, label_sums, targets, weights]

    return compute_results


def prepare_image_batches(check: KernelCheck) -> Computation:
    """Group the RoIs of three images, and decode them with per-class, shared and no deltas."""
    ops = check.ops
    roi_count = check.size.roi_count
    rois = check.make_input(lambda rng: rng.integers(0, [3, 50, 50, 200, 200], (roi_count, 5)))
    frames = check.make_input(lambda rng: rng.uniform(0.5, 1.5, (3, 6)) * [99, 99, 1, 1, 1, 1])
    pair_indices = check.make_input(
        lambda rng: rng.integers(-1, roi_count * CLASS_COUNT, 2 * roi_count), np.int32
    )
    class_deltas = check.make_normal(roi_count, CLASS_COUNT, 4)
    class_statistics = check.make_normal(2, 4 * CLASS_COUNT)
    shared_deltas = check.make_normal(roi_count, 2, 4)
    shared_statistics = check.make_normal(2, 4)
    valid_count = check.make_count(roi_count)

    def compute_results() -> list[Array]:
        indices, counts = ops.group_rows_by_image(rois[:, :1], valid_count, 3, roi_count)
        total_count = ops.empty((1,), np.int32)
        packed_indices = ops.pack_indices(counts, roi_count, roi_count, total_count)
        boxes = [
            ops.decode_rois(rois, deltas, statistics, frames, pair_indices, CLASS_COUNT, inclusive)
            for deltas, statistics, inclusive in (
                (class_deltas, class_statistics, False),
                (shared_deltas, shared_statistics, True),
                (None, class_statistics, False),
            )
        ]
        return [indices, counts, packed_indices, total_count, *boxes]

    return compute_results


def prepare_proposals(check: KernelCheck) -> Computation:
    """Rank and suppress boxes: once in one group as the RPN does, and once per class."""
    ops = check.ops
    box_count = check.size.box_count
    boxes_per_class = box_count // CLASS_COUNT
    im_info = _make_im_info(check)
    boxes = _make_boxes(check, box_count)
    # There are few distinct scores, so that they tie.
    scores = check.make_input(lambda rng: rng.integers(-99, 100, (box_count, 2)) / 64)[:, 1:]
    valid_count = check.make_count(boxes_per_class)

    def suppress_boxes(indices: Array, counts: Array) -> list[Array]:
        ranked = ops.empty((*indices.shape, 4))
        ops.gather_rows(boxes, indices.reshape(indices.size), ranked.reshape(indices.size, 4))
        capacity = -(-indices.shape[1] // 2)
        results = [indices, counts]
        for iou_threshold, labels in ((0.6, None), (0.3, (indices % 3).astype(np.float32))):
            survivor_counts = ops.empty(counts.shape, np.int32)
            survivors = ops.apply_nms(
                ranked, counts, iou_threshold, capacity, survivor_counts, labels
            )
            results += [survivors, survivor_counts]
        return results

    def compute_results() -> list[Array]:
        masked = ops.mask_small_box_scores(scores, boxes, im_info, min_size=4)
        by_class = masked[0, : CLASS_COUNT * boxes_per_class].reshape(CLASS_COUNT, boxes_per_class)
        rpn_top_k = ops.select_top_k(masked, -(-box_count * 5 // 9))
        class_top_k = ops.select_top_k(
            by_class, check.size.roi_count, valid_count, score_threshold=0.5
        )
        return [masked, *suppress_boxes(*rpn_top_k), *suppress_boxes(*class_top_k)]

    return compute_results


def prepare_sampling(check: KernelCheck) -> Computation:
    """Match and sample boxes as the target layers do, with each priority and divisor."""
    ops = check.ops
    capacity = check.size.roi_count
    gt_boxes = _make_strided_boxes(check, -(-capacity // 4))
    proposals = _make_strided_boxes(check, check.size.box_count)
    gt_count = check.make_count(len(gt_boxes))
    proposal_count = check.make_count(len(proposals))
    rng_key = check.make_rng_key()
    values = check.make_normal(2, 3)

    def compute_results() -> list[Array]:
        boxes, valid_mask = ops.concatenate_boxes(gt_boxes, gt_count, proposals, proposal_count)
        results = [boxes, valid_mask]
        for priority, divisor in zip(MatchPriority, SampleDivisor):
            is_exclusive = priority != MatchPriority.BOTH
            thresholds = MatchThresholds(0.4, 0.05, 0.5, is_exclusive, priority)
            gt_indices, candidates = ops.match_boxes(
                boxes, valid_mask, gt_boxes, gt_count, thresholds
            )
            sampled_count = ops.empty((1,), np.int32)
            sample = ops.sample_boxes(candidates, rng_key, capacity // 4, capacity, sampled_count)
            sampled_gt_indices = ops.empty((capacity, 1), np.int32)
            ops.gather_rows(
                gt_indices[:, None], sample.indices, sampled_gt_indices, -1, sample.counts
            )
            results += [gt_indices, candidates, *sample, sampled_count, sampled_gt_indices]
            if is_exclusive:  # Otherwise two writes to one row could race.
                filled = ops.empty((len(boxes), 3))
                filled.fill(0)
                ops.fill_sampled_rows(sample, values, divisor, filled)
                results.append(filled)
        return results

    return compute_results
