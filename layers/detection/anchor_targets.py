"""The training targets of an RPN, in the forms of py-faster-rcnn and of the MATLAB release."""

import math

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.boxes import (
    BoxOps,
    BoxSample,
    MatchPriority,
    MatchThresholds,
    SampleDivisor,
)
from caffe_lite.errors import LayerError
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.registry import OURS, PY_FASTER_RCNN, register

from ._anchors import AnchorLayer
from ._sampling import ImageBoxes, SamplingLayer

_UNLIMITED_BORDER = 1e9


@register("rpn.anchor_target_layer.AnchorTargetLayer", origin=PY_FASTER_RCNN)
class AnchorTargetLayer(AnchorLayer, SamplingLayer):
    """The labels and box targets of a random sample of anchors (Faster R-CNN, section 3.1.2).

    Each image of a batch is sampled and weighted as it would be alone.

    Bottoms: the RPN's scores (N, 2A, H, W), of which only the shape is used; gt_boxes; im_info;
        and, optionally, the image, which is not used.
    Tops: labels (N, 1, A * H, W), with 1 for an object, 0 for the background and -1 to ignore;
        then deltas, inside weights and outside weights, each (N, 4A, H, W).
    """

    bottom_counts = (3, 4)
    top_counts = (4,)
    counted_bottoms = (1,)

    def setup(self) -> None:
        self._allowed_border: float = self._read_anchor_params(allowed_border=0)["allowed_border"]

    @property
    def allowed_border(self) -> float:
        """The number of pixels by which an anchor may cross the image's edge and be trained."""
        if self.context.cfg.TRAIN.RPN_DROP_BOXES_RUNOFF_IMAGE:
            return self._allowed_border
        return _UNLIMITED_BORDER

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        self._validate_map_shape(shapes, 0, channels_per_anchor=2)
        batch_size, _, height, width = shapes[0]
        if batch_size != self._get_batch_size(shapes[1]):
            reason = self._explain_batch_size(shapes[1])
            raise LayerError(f"the scores are for {batch_size} images, but {reason}", "bottom")
        self._validate_im_info_shape(shapes[2], batch_size)
        return [(batch_size, *shape) for shape in self._get_image_top_shapes(height, width)]

    def record_training_info(self, info: ModelInfo) -> None:
        super().record_training_info(info)
        train = self.context.cfg.TRAIN
        info.rpn_means = list(train.RPN_NORMALIZE_MEANS) if train.RPN_NORMALIZE_TARGETS else []
        info.rpn_stds = list(train.RPN_NORMALIZE_STDS) if train.RPN_NORMALIZE_TARGETS else []

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        self._validate_gt_boxes(bottom[1])

    def compute_foreground_deltas(
        self, cpu_ops: BoxOps, map_size: Shape, im_info: np.ndarray, gt_boxes: np.ndarray
    ) -> np.ndarray:
        """Compute the box targets of one image's foreground anchors, unsampled and unnormalized.

        Args:
            cpu_ops: The CPU backend.
            map_size: The feature map's height and width.
            im_info: (3,) float32.
            gt_boxes: (G, 4) float32.

        Returns:
            (foreground anchors, 4) float32 deltas.
        """
        height, width = map_size
        anchors = cpu_ops.generate_anchors(self.base_anchors, height, width, self.feat_stride)
        valid_mask = cpu_ops.compute_inside_mask(anchors, im_info, self.allowed_border)
        matched_gt_indices, (is_foreground, _) = cpu_ops.match_boxes(
            anchors, valid_mask, gt_boxes, None, self._get_match_thresholds()
        )
        deltas = cpu_ops.empty((int(is_foreground.sum()), 4))
        cpu_ops.encode_boxes(
            anchors[is_foreground], gt_boxes, matched_gt_indices[is_foreground], deltas
        )
        return np.asarray(deltas)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        batch_size, _, height, width = bottom[0].values.shape
        anchors = self._generate_anchors(height, width)
        im_info = bottom[2].values.read().reshape(batch_size, -1)
        cell_mask = self._compute_cell_mask(im_info, height, width) if batch_size > 1 else None
        outputs = [blob.values.write().reshape(batch_size, len(anchors), -1) for blob in top]
        ground_truths = self._split_gt_boxes(bottom[1])
        rng_keys = self._read_image_keys(batch_size)
        for index, (ground_truth, rng_key) in enumerate(zip(ground_truths, rng_keys)):
            valid_mask = self.ops.compute_inside_mask(anchors, im_info[index], self.allowed_border)
            if cell_mask is not None:
                valid_mask = (valid_mask.reshape(height, width, -1) & cell_mask[index]).reshape(-1)
            image_outputs = [output[index] for output in outputs]
            self._label_anchors(anchors, valid_mask, ground_truth, rng_key, image_outputs)

    def _label_anchors(
        self,
        anchors: Array,
        valid_mask: Array,
        ground_truth: ImageBoxes,
        rng_key: Array,
        outputs: list[Array],
    ) -> None:
        """Fill one image's part of the tops. Each of `outputs` has one row for each anchor."""
        ops = self.ops
        train = self.context.cfg.TRAIN
        gt_boxes, gt_count, _ = ground_truth
        matched_gt_indices, candidate_mask = ops.match_boxes(
            anchors, valid_mask, gt_boxes, gt_count, self._get_match_thresholds()
        )
        max_foreground = self._round_count(train.RPN_FG_FRACTION * train.RPN_BATCHSIZE)
        capacity = min(train.RPN_BATCHSIZE, len(anchors))
        sample = ops.sample_boxes(
            candidate_mask, rng_key, max_foreground, capacity, self._allocate_row_count()
        )

        deltas, inside_weights = self._write_labels_and_weights(sample, outputs)
        ops.encode_boxes(anchors, gt_boxes, matched_gt_indices, deltas)
        if train.RPN_NORMALIZE_TARGETS:
            self._normalize_deltas(deltas, train.RPN_NORMALIZE_MEANS, train.RPN_NORMALIZE_STDS)
        weights = self.get_constant("inside_weights", [train.RPN_BBOX_INSIDE_WEIGHTS, [0] * 4])
        self._fill_rows(inside_weights, sample, weights)

    def _get_match_thresholds(self) -> MatchThresholds:
        train = self.context.cfg.TRAIN
        is_clobbering = train.RPN_CLOBBER_POSITIVES
        return MatchThresholds(
            min_foreground_iou=train.RPN_POSITIVE_OVERLAP,
            min_background_iou=train.RPN_BG_THRESH_LO,
            max_background_iou=train.RPN_NEGATIVE_OVERLAP,
            best_is_foreground=True,
            priority=MatchPriority.BACKGROUND if is_clobbering else MatchPriority.FOREGROUND,
        )

    def _fill_rows(
        self,
        output: Array,
        sample: BoxSample,
        values: Array,
        *,
        divisor: SampleDivisor = SampleDivisor.NONE,
        unsampled_value: float = 0,
    ) -> None:
        """Write values[0] to the sampled foreground rows, and values[1] to the background rows."""
        output.fill(unsampled_value)
        self.ops.fill_sampled_rows(sample, values, divisor, output)

    # The MATLAB release's form overrides the remaining methods.

    def _get_image_top_shapes(self, height: int, width: int) -> list[Shape]:
        anchor_count = len(self.base_anchors)
        return [(1, anchor_count * height, width), *[(4 * anchor_count, height, width)] * 3]

    def _round_count(self, count: float) -> int:
        return int(count)

    def _write_labels_and_weights(
        self, sample: BoxSample, outputs: list[Array]
    ) -> tuple[Array, Array]:
        """Fill the outputs that differ between the forms, and return (deltas, inside weights)."""
        labels, deltas, inside_weights, outside_weights = outputs
        anchor_count = len(self.base_anchors)
        nhwc_labels = self.ops.empty(labels.shape)
        label_values = self.get_constant("labels", [[1], [0]])
        self._fill_rows(nhwc_labels, sample, label_values, unsampled_value=-1)
        self.ops.transpose(
            nhwc_labels.reshape(1, -1, anchor_count), labels.reshape(1, anchor_count, -1)
        )

        positive_weight = self.context.cfg.TRAIN.RPN_POSITIVE_WEIGHT
        if positive_weight < 0:  # All sampled anchors have the same weight.
            weights = [[1.0] * 4, [1.0] * 4]
            divisor = SampleDivisor.TOTAL_COUNT
        else:
            weights = [[positive_weight] * 4, [1 - positive_weight] * 4]
            divisor = SampleDivisor.CATEGORY_COUNT
        weight_values = self.get_constant("outside_weights", weights)
        self._fill_rows(outside_weights, sample, weight_values, divisor=divisor)
        return deltas, inside_weights


@register("matlab.AnchorTargetLayer", origin=OURS)
class MatlabAnchorTargetLayer(AnchorTargetLayer):
    """An AnchorTargetLayer that produces the inputs of the MATLAB release's RPN.

    Tops: labels (N, A, H, W), with 1 for an object and otherwise 0; label weights (N, A, H, W),
        which are 0 for anchors that are not sampled; deltas and their weights, each (N, 4A, H, W).
    """

    def _get_image_top_shapes(self, height: int, width: int) -> list[Shape]:
        return [(count * len(self.base_anchors), height, width) for count in (1, 1, 4, 4)]

    def _round_count(self, count: float) -> int:
        return math.floor(count + 0.5)

    def _write_labels_and_weights(
        self, sample: BoxSample, outputs: list[Array]
    ) -> tuple[Array, Array]:
        labels, label_weights, deltas, delta_weights = outputs
        self._fill_rows(labels, sample, self.get_constant("labels", [[1], [0]]))
        weights = [[1], [self.context.cfg.TRAIN.RPN_BG_WEIGHT]]
        self._fill_rows(label_weights, sample, self.get_constant("label_weights", weights))
        return deltas, delta_weights
