"""Box decoding, per-class NMS and selection of the best detections, on the net's device."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from caffe_lite.backends.device import Array
from caffe_lite.detection.architectures.analysis.blobs import DetectorBlobs
from caffe_lite.detection.architectures.box_normalization import get_box_statistics
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.tensor import Tensor
from caffe_lite.structures.soft_nms import apply_soft_nms

DetectionRow = tuple[int, float, tuple[float, float, float, float], int]
"""A class id, a score, a box in the original image, and an index among that image's RoIs."""

_UNLIMITED_DOWNLOAD_ROWS = 128
"""The rows in the first download of an image's results, if their number has no limit."""
_DOWNLOAD_GROWTH_FACTOR = 8


class Postprocessor:
    """The conversion of a detector's output blobs to detections.

    Call `set_images` for each batch, and the other methods after its forward pass, all within
    `net.use_device()`.

    Args:
        net: The test net.
        blobs: Its outputs.
        class_count: K, the number of its class outputs.
        box_class_count: Its groups of four deltas.
    """

    def __init__(
        self, net: Net, blobs: DetectorBlobs, class_count: int, box_class_count: int
    ) -> None:
        self._net = net
        self._blobs = blobs
        self._class_count = class_count
        self._box_class_count = box_class_count
        self._image_frames = Tensor(net.context)
        self._original_rois = Tensor(net.context)
        self._delta_statistics = Tensor(net.context)
        self._results = Tensor(net.context)
        self._rois = net.blobs[blobs.rois.name].values if blobs.im_info else self._original_rois

    def set_images(
        self, image_frames: Sequence[Sequence[float]], original_rois: np.ndarray | None
    ) -> None:
        """Describe the batch.

        Args:
            image_frames: (N, 6) the height and width of each original image, and the four factors
                that scale a RoI to it.
            original_rois: For a net without an RPN, the (R, 5) RoIs in the original images.
        """
        self._image_frames.assign_if_changed(image_frames)
        if original_rois is not None:
            self._original_rois.assign_if_changed(original_rois)
        self._delta_statistics.assign_if_changed(get_box_statistics(self._net.info))

    def get_rows_by_image(self) -> list[np.ndarray]:
        """Return the indices of each image's rows in the net's per-RoI blobs."""
        if self._batch_size == 1:
            return [np.arange(self._rois.get_valid_shape()[0])]
        image_indices = self._rois.read_host().reshape(-1, 5)[:, 0]
        return [np.flatnonzero(image_indices == index) for index in range(self._batch_size)]

    def decode_all_rois(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the batch's (R, K) scores and (R, 4K) boxes, as float32 host arrays."""
        ops = self._net.context.ops
        roi_count = self._rois.get_valid_shape()[0]
        pair_indices = ops.xp.arange(roi_count * self._class_count, dtype=np.int32)
        boxes = ops.download(self._decode_boxes(pair_indices))
        scores = self._scores.read_host().reshape(roi_count, self._class_count).copy()
        return scores, boxes.reshape(roi_count, 4 * self._class_count)

    def select_detections(
        self, object_class_count: int, score_threshold: float, max_detections: int
    ) -> list[list[DetectionRow]]:
        """Return each image's detections after per-class NMS, best first.

        Args:
            object_class_count: How many of the classes after the background to detect.
            score_threshold: The score that a detection must exceed.
            max_detections: The limit per image, or 0 for none. As in py-faster-rcnn, detections
                that tie with the last one are kept too.
        """
        if self._net.cfg.TEST.SOFT_NMS:
            scores, boxes = self.decode_all_rois()
            scores = scores[:, : object_class_count + 1]
            return [
                self._run_soft_nms(scores[rows], boxes[rows], score_threshold, max_detections)
                for rows in self.get_rows_by_image()
            ]
        if self._batch_size == 1 or self._rois.row_count:
            # This is the proposal layer's capacity, which is known without waiting for the device.
            rois_per_image = self._rois.shape[0] // self._batch_size
        else:
            rois_per_image = max(map(len, self.get_rows_by_image()))
        variant = object_class_count, score_threshold, rois_per_image
        self._net.capture_cache.run("final boxes", variant, partial(self._run_nms, *variant))
        results = self._results.read()
        return [
            self._download_rows(results[index], object_class_count, rois_per_image, max_detections)
            for index in range(self._batch_size)
        ]

    @property
    def _batch_size(self) -> int:
        return self._image_frames.shape[0]

    @property
    def _scores(self) -> Tensor:
        value = self._blobs.logits if self._net.cfg.TEST.SVM else self._blobs.probabilities
        return self._net.blobs[value.name].values

    def _decode_boxes(self, pair_indices: Array) -> Array:
        """Return a box in the original image for each index of the form RoI * K + class."""
        net = self._net
        roi_count = self._rois.shape[0]
        deltas = None
        if self._blobs.deltas and net.cfg.TEST.BBOX_REG:
            deltas = net.blobs[self._blobs.deltas.name].values.read_nchw()
            deltas = deltas.reshape(roi_count, self._box_class_count, 4)
        return net.context.ops.decode_rois(
            self._rois.read().reshape(roi_count, 5),
            deltas,
            self._delta_statistics.read(),
            self._image_frames.read(),
            pair_indices,
            self._class_count,
            net.cfg.MATLAB_BOXES,
        )

    def _group_scores(self, object_class_count: int, rois_per_image: int) -> tuple[Array, Array]:
        """Arrange the scores by image and class.

        Returns:
            scores: (N, object_class_count, rois_per_image), with NaN where there is no RoI.
            pair_indices: The `_decode_boxes` index of each score.
        """
        ops = self._net.context.ops
        batch_size = self._batch_size
        roi_count = self._rois.shape[0]
        image_indices = self._rois.read().reshape(roi_count, 5)[:, :1]
        rows, _ = ops.group_rows_by_image(
            image_indices, self._rois.read_row_count(), batch_size, rois_per_image
        )
        scores_by_roi = ops.empty((batch_size, rois_per_image, object_class_count))
        scores_by_class = ops.empty((batch_size, object_class_count, rois_per_image))
        all_scores = self._scores.read_nchw().reshape(roi_count, self._class_count)
        ops.gather_rows(
            all_scores[:, 1 : 1 + object_class_count],
            rows.reshape(rows.size),
            scores_by_roi.reshape(rows.size, object_class_count),
            fill_value=np.nan,
        )
        ops.transpose(scores_by_roi, scores_by_class)
        class_ids = ops.xp.arange(1, 1 + object_class_count, dtype=np.int32)
        return scores_by_class, rows[:, None] * self._class_count + class_ids[:, None]

    def _run_nms(
        self, object_class_count: int, score_threshold: float, rois_per_image: int
    ) -> None:
        """Fill `_results` with (N, capacity, 6) rows, best first.

        A row holds a box, a score and, as the bits of an int32, the score's flat index in
        `_group_scores`, which is -1 for padding.
        """
        ops = self._net.context.ops
        batch_size = self._batch_size
        group_count = batch_size * object_class_count
        scores, pair_indices = self._group_scores(object_class_count, rois_per_image)

        # Rank the candidates of each image and class. A GPU keeps the padding, to avoid waiting.
        order, counts = ops.select_top_k(
            scores.reshape(group_count, rois_per_image),
            rois_per_image,
            score_threshold=score_threshold,
        )
        group_size = int(counts.max(initial=0)) if ops.on_host else rois_per_image
        candidate_count = group_count * group_size
        order = order[:, :group_size].reshape(candidate_count)
        ranked_pairs = self._gather_column(pair_indices, order, np.int32, fill_value=-1)
        ranked_scores = self._gather_column(scores, order, np.float32, fill_value=0)
        ranked_boxes = self._decode_boxes(ranked_pairs[:, 0])

        kept_counts = ops.empty((group_count,), np.int32)
        kept_indices = ops.apply_nms(
            ranked_boxes.reshape(group_count, group_size, 4),
            counts,
            self._net.cfg.TEST.NMS,
            group_size,
            kept_counts,
        ).reshape(candidate_count)
        kept_scores = self._gather_column(ranked_scores, kept_indices, np.float32, np.nan)

        # Rank what NMS kept of each image, across its classes.
        candidates_per_image = object_class_count * group_size
        kept_count = int(kept_counts.sum()) if ops.on_host else candidate_count
        best, _ = ops.select_top_k(
            kept_scores.reshape(batch_size, candidates_per_image),
            min(kept_count, candidates_per_image),
        )
        self._results.resize((*best.shape, 6))
        results = self._results.write().reshape(best.size, 6)
        selected = self._gather_column(kept_indices, best.reshape(best.size), np.int32, -1)[:, 0]
        ops.gather_rows(ranked_boxes, selected, results[:, :4])
        ops.gather_rows(ranked_scores, selected, results[:, 4:5])
        ops.gather_rows(order[:, None], selected, results.view(np.int32)[:, 5:], fill_value=-1)

    def _gather_column(self, array: Array, indices: Array, dtype: type, fill_value: float) -> Array:
        """Return `array.flat[indices]` as a column, with `fill_value` where an index is -1."""
        ops = self._net.context.ops
        column = ops.empty((len(indices), 1), dtype)
        ops.gather_rows(array.reshape(array.size, 1), indices, column, fill_value)
        return column

    def _download_rows(
        self, results: Array, object_class_count: int, rois_per_image: int, max_detections: int
    ) -> list[DetectionRow]:
        """Download one image's `_results` in growing prefixes, since most rows are padding."""
        row_count = max_detections + 1 if max_detections > 0 else _UNLIMITED_DOWNLOAD_ROWS
        while True:
            rows = self._net.context.ops.download(results[:row_count])
            scores = rows[:, 4]
            indices = rows[:, 5].view(np.int32)
            mask = indices >= 0
            if 0 < max_detections < len(rows) and mask[max_detections]:
                mask &= scores >= scores[max_detections - 1]
            if row_count >= len(results) or not mask[-1]:
                break
            row_count *= _DOWNLOAD_GROWTH_FACTOR
        group_indices, roi_indices = np.divmod(indices[mask], max(rois_per_image, 1))
        class_ids = group_indices % max(object_class_count, 1) + 1
        boxes = map(tuple, rows[mask, :4].tolist())
        return list(zip(class_ids.tolist(), scores[mask].tolist(), boxes, roi_indices.tolist()))

    def _run_soft_nms(
        self, scores: np.ndarray, boxes: np.ndarray, score_threshold: float, max_detections: int
    ) -> list[DetectionRow]:
        """Run Soft-NMS on the host. As in the forks, the threshold applies before scores decay."""
        settings = self._net.cfg.TEST
        is_candidate = scores > score_threshold
        rows = []
        for class_id in (1 + np.flatnonzero(is_candidate[:, 1:].any(axis=0))).tolist():
            roi_indices = np.flatnonzero(is_candidate[:, class_id])
            class_boxes = boxes[roi_indices, 4 * class_id : 4 * class_id + 4]
            class_scores = scores[roi_indices, class_id]
            for index, score in apply_soft_nms(
                class_boxes, class_scores, settings.SOFT_NMS, settings.NMS
            ):
                box = tuple(class_boxes[index].tolist())
                rows.append((class_id, score, box, int(roi_indices[index])))
        rows.sort(key=lambda row: -row[1])
        min_score = rows[max_detections - 1][1] if 0 < max_detections < len(rows) else -math.inf
        return [row for row in rows if row[1] >= min_score]
