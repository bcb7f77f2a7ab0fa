"""The layers that turn an RPN's scores and deltas into proposals."""

import math
from typing import Any

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.config.settings import TestSettings
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import TRAIN
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.registry import OURS, PY_FASTER_RCNN, register

from ._anchors import AnchorLayer

_MAX_LOG_SCALE = 30
"""A limit on dw and dh that keeps exp finite. So large a box is clipped at both ends anyway."""
_EXCLUDED_SCORE = np.float32(np.nan)
"""The top-k selection skips a box with this score."""
_ROUND_HALF_UP_FACTOR = 1 + 1e-12
"""This factor makes NumPy round an anchor's size up from a half, as C does."""


@register("rpn.proposal_layer.ProposalLayer", origin=PY_FASTER_RCNN)
class ProposalLayer(AnchorLayer):
    """The RPN's best boxes: decoded, clipped, filtered by size, ranked, and reduced by NMS.

    Each image is processed independently, and its proposals follow those of the previous image.

    Bottoms: probabilities (N, 2A, H, W), of which the last A channels are the foreground's;
        deltas (N, 4A, H, W); and im_info.
    Tops: rois (R, 5) and, optionally, their scores (R, 1).
    """

    bottom_counts = (3,)
    top_counts = (1, 2)
    manages_top_shapes = True
    variable_tops = (0, 1)
    exact_gradient = False
    """Whether the gradient of the RoIs flows back to the deltas, for exact joint training."""
    fixed_settings: TestSettings | None = None
    """The RPN_* settings of a layer type that does not take them from the net's cfg."""

    def setup(self) -> None:
        self.exact_gradient = self._read_anchor_params(exact_gradient=False)["exact_gradient"]
        self.backward_reads_bottom = self.exact_gradient
        self.backward_reads_top = self.exact_gradient

    def is_differentiable(self, bottom_index: int) -> bool:
        return self.exact_gradient and bottom_index == 1

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        self._validate_map_shape(shapes, 0, channels_per_anchor=2)
        self._validate_map_shape(shapes, 1, channels_per_anchor=4)
        score_shape, delta_shape, im_info_shape = shapes
        if score_shape[2:] != delta_shape[2:]:
            raise LayerError("the scores and deltas must have the same height and width", "bottom")
        batch_size = score_shape[0]
        if batch_size != delta_shape[0]:
            raise LayerError("the scores and deltas must have the same batch size", "bottom")
        self._validate_im_info_shape(im_info_shape, batch_size)
        _, post_nms_count = self._get_capacities(score_shape)
        return self._get_top_shapes(batch_size * post_nms_count)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        ops = self.ops
        pre_nms_count, post_nms_count = self._get_capacities(bottom[0].values.shape)
        boxes, scores = self._decode_candidates(bottom)
        batch_size = len(boxes)
        top_indices, top_counts = ops.select_top_k(scores, pre_nms_count)
        top_boxes = ops.empty((batch_size, pre_nms_count, 4))
        ops.gather_rows(boxes.reshape(-1, 4), top_indices.reshape(-1), top_boxes.reshape(-1, 4))
        keep = self._apply_nms(top_boxes, top_counts, post_nms_count)

        rois, *score_tops = self._allocate_tops(top, self._get_top_shapes(len(keep)))
        self._write_rois(top_boxes, keep, rois)
        if score_tops or self.exact_gradient:
            roi_count = len(rois)
            anchor_indices = self.allocate_saved("anchor_indices", (roi_count, 1), np.int32)
            ops.gather_rows(
                top_indices.reshape(-1, 1), keep[:roi_count], anchor_indices, fill_value=-1
            )
            if score_tops:
                roi_scores = score_tops[0].reshape(roi_count, 1)
                ops.gather_rows(scores.reshape(-1, 1), anchor_indices[:, 0], roi_scores)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Backpropagate through clipping and decoding, treating the choice of anchors as fixed."""
        ops = self.ops
        batch_size, _, height, width = bottom[1].values.shape
        rois = top[0].values.read()
        roi_gradients = top[0].gradients.read()
        anchor_indices = self.read_saved("anchor_indices", (len(rois),))
        all_anchors = self._generate_anchors(height, width)
        im_info = bottom[2].values.read().reshape(batch_size, -1)

        anchors, deltas, delta_gradients = (ops.empty((len(rois), 4)) for _ in range(3))
        image_sizes = ops.empty((len(rois), 2))
        ops.gather_rows(all_anchors, anchor_indices % len(all_anchors), anchors)
        ops.gather_rows(self._read_deltas(bottom[1]), anchor_indices, deltas)
        ops.gather_rows(im_info[:, :2], anchor_indices // len(all_anchors), image_sizes)

        for axis in (0, 1):  # x, then y
            edges = rois[:, 1 + axis :: 2]
            max_coordinates = image_sizes[:, 1 - axis, None] - 1
            is_unclipped = (edges > 0) & (edges < max_coordinates)
            edge_gradients = roi_gradients[:, 1 + axis :: 2] * is_unclipped
            start_gradients = edge_gradients[:, 0]
            end_gradients = edge_gradients[:, 1]
            anchor_sizes = anchors[:, 2 + axis] - anchors[:, axis] + 1
            log_scales = ops.xp.minimum(deltas[:, 2 + axis], _MAX_LOG_SCALE)
            half_sizes = 0.5 * anchor_sizes * ops.xp.exp(log_scales)
            delta_gradients[:, axis] = (start_gradients + end_gradients) * anchor_sizes
            delta_gradients[:, 2 + axis] = (end_gradients - start_gradients) * half_sizes
        if (stds := self._get_delta_stds()) is not None:
            delta_gradients *= stds
        dx = bottom[1].gradients.write().reshape(-1, 4)
        ops.scatter_add_rows(delta_gradients, anchor_indices, dx)

    @property
    def _rpn_settings(self) -> Any:
        cfg = self.context.cfg
        return self.fixed_settings or (cfg.TRAIN if self.phase == TRAIN else cfg.TEST)

    def _get_capacities(self, map_shape: Shape) -> tuple[int, int]:
        """Return the maximum number of boxes per image before and after NMS."""
        settings = self._rpn_settings
        anchor_count = len(self.base_anchors) * math.prod(map_shape[2:])
        pre_nms_count = _apply_limit(anchor_count, settings.RPN_PRE_NMS_TOP_N)
        return pre_nms_count, _apply_limit(pre_nms_count, settings.RPN_POST_NMS_TOP_N)

    def _get_top_shapes(self, roi_count: int) -> list[Shape]:
        return [(roi_count, 5), (roi_count, 1)]

    def _get_delta_stds(self) -> Array | None:
        """Return the (4,) stds if the RPN predicts normalized deltas, which snapshots never do."""
        train = self.context.cfg.TRAIN
        if self.phase == TRAIN and train.RPN_NORMALIZE_TARGETS:
            return self.get_constant("stds", train.RPN_NORMALIZE_STDS)
        return None

    def _read_deltas(self, blob: Blob) -> Array:
        """Return the unnormalized deltas as (N * H * W * A, 4)."""
        deltas = blob.values.read().reshape(-1, 4)
        stds = self._get_delta_stds()
        if stds is None:
            return deltas
        means = self.get_constant("means", self.context.cfg.TRAIN.RPN_NORMALIZE_MEANS)
        unnormalized = self.ops.empty(deltas.shape)
        self.ops.apply_epilogue(deltas, Epilogue(stds, means), unnormalized)
        return unnormalized

    def _decode_candidates(self, bottom: list[Blob]) -> tuple[Array, Array]:
        """Return the boxes (N, H * W * A, 4) and scores (N, H * W * A) of all anchors."""
        ops = self.ops
        batch_size, channel_count, height, width = bottom[0].values.shape
        anchor_count = len(self.base_anchors)
        anchors = self._generate_anchors(height, width)
        im_info = bottom[2].values.read().reshape(batch_size, -1)
        deltas = self._read_deltas(bottom[1]).reshape(batch_size, len(anchors), 4)
        probabilities = bottom[0].values.read().reshape(batch_size, -1, channel_count)
        objectness = probabilities[..., -anchor_count:]

        boxes = ops.empty(deltas.shape)
        image_scores = []
        for index in range(batch_size):
            self._decode_boxes(anchors, deltas[index], im_info[index], boxes[index])
            scores = self._mask_small_boxes(objectness[index], boxes[index], im_info[index])[0]
            if self.phase != TRAIN and self._rpn_settings.RPN_DROP_BOXES_RUNOFF_IMAGE:
                is_inside = ops.compute_inside_mask(anchors, im_info[index], 0)
                scores = ops.xp.where(is_inside, scores, _EXCLUDED_SCORE)
            image_scores.append(scores)
        scores = self._stack_arrays(image_scores)
        if batch_size > 1:
            scores = scores.reshape(batch_size, height, width, anchor_count)
            cell_mask = self._compute_cell_mask(im_info, height, width)
            scores = ops.xp.where(cell_mask, scores, _EXCLUDED_SCORE)
        return boxes, scores.reshape(batch_size, len(anchors))

    def _decode_boxes(self, anchors: Array, deltas: Array, im_info: Array, boxes: Array) -> None:
        """Write one image's decoded and clipped boxes to `boxes`."""
        self.ops.decode_boxes(anchors, deltas, im_info, boxes, self.context.cfg.MATLAB_BOXES)

    def _mask_small_boxes(self, objectness: Array, boxes: Array, im_info: Array) -> Array:
        """Return one image's (1, H * W * A) scores, excluding boxes below RPN_MIN_SIZE."""
        min_size = self._rpn_settings.RPN_MIN_SIZE
        return self.ops.mask_small_box_scores(objectness, boxes, im_info, min_size)

    def _apply_nms(self, boxes: Array, counts: Array, post_nms_count: int) -> Array:
        """Return the flat indices of the remaining (N, M, 4) `boxes`, and write the row count."""
        ops = self.ops
        batch_size = len(boxes)
        threshold = self._rpn_settings.RPN_NMS_THRESH
        row_count = self._allocate_row_count()
        keep_counts = row_count if batch_size == 1 else ops.empty((batch_size,), np.int32)
        keep = ops.apply_nms(boxes, counts, threshold, post_nms_count, keep_counts).reshape(-1)
        if batch_size == 1:
            return keep
        positions = ops.pack_indices(keep_counts, post_nms_count, len(keep), row_count)
        return self._gather_indices(keep, positions)


@register("matlab.ProposalLayer", origin=OURS)
class MatlabProposalLayer(ProposalLayer):
    """A ProposalLayer that filters and suppresses boxes in the pixels of the original image.

    That is what the MATLAB release does, and the RoIs are in those pixels too. im_info is (N, 7):
    the height, the width, 1, and the four factors that map a box to the original image.
    """

    def _validate_im_info_shape(self, shape: Shape, batch_size: int) -> None:
        if math.prod(shape) != 7 * batch_size:
            raise LayerError("im_info must hold (height, width, 1) and four factors", "bottom")
        super()._validate_im_info_shape(shape, batch_size)

    def _decode_boxes(self, anchors: Array, deltas: Array, im_info: Array, boxes: Array) -> None:
        super()._decode_boxes(anchors, deltas, im_info, boxes)
        self.ops.apply_epilogue(boxes, Epilogue(scale=im_info[3:]), boxes)


@register("Proposal", "proposal_param", origin="PVANet")
class Proposal(ProposalLayer):
    """A ProposalLayer whose settings are all in proposal_param.

    Boxes below `min_size` are kept with a score of 0. im_info is (height, width, scale), or has one
    scale for the height and one for the width. The optional scores are (R,).
    """

    def setup(self) -> None:
        settings = self.spec.proposal_param
        for field in (
            "feat_stride",
            "base_size",
            "ratio",
            "scale",
            "pre_nms_topn",
            "post_nms_topn",
        ):
            values = np.ravel(getattr(settings, field))
            if not (values.size and all(0 < value < math.inf for value in values)):
                raise LayerError(f"proposal_param needs a {field} above 0", field)
        if not 0 <= settings.nms_thresh <= 1:
            raise LayerError(
                f"nms_thresh must be from 0 to 1, not {settings.nms_thresh:g}", "nms_thresh"
            )
        # The shortest decimal of the stored float32 is the ratio as it was typed.
        typed_ratios = [float(str(np.float32(ratio))) for ratio in settings.ratio]
        self._set_anchors(
            feat_stride=settings.feat_stride,
            base_size=settings.base_size * _ROUND_HALF_UP_FACTOR,
            ratios=[ratio * _ROUND_HALF_UP_FACTOR for ratio in typed_ratios],
            scales=settings.scale,
        )
        self.fixed_settings = TestSettings(
            RPN_PRE_NMS_TOP_N=settings.pre_nms_topn,
            RPN_POST_NMS_TOP_N=settings.post_nms_topn,
            RPN_NMS_THRESH=settings.nms_thresh,
            RPN_MIN_SIZE=settings.min_size,
        )

    def _get_top_shapes(self, roi_count: int) -> list[Shape]:
        return [(roi_count, 5), (roi_count,)]

    def _mask_small_boxes(self, objectness: Array, boxes: Array, im_info: Array) -> Array:
        min_size = np.float32(self._rpn_settings.RPN_MIN_SIZE)
        scales = im_info[2:4]  # The height's, and then the width's if there is a second.
        is_wide = boxes[:, 2] - boxes[:, 0] + 1 >= min_size * scales[-1:]
        is_tall = boxes[:, 3] - boxes[:, 1] + 1 >= min_size * scales[:1]
        is_large = (is_wide & is_tall).reshape(objectness.shape)
        return self.ops.xp.where(is_large, objectness, np.float32(0)).reshape(1, -1)


@register("SSH.layers.proposal_layer.ProposalLayer", origin="SSH")
class SshProposalLayer(ProposalLayer):
    """A ProposalLayer that outputs the best 1000 boxes, of any size and without NMS.

    Only phase TEST is supported.
    """

    fixed_settings = TestSettings(
        RPN_PRE_NMS_TOP_N=1000, RPN_POST_NMS_TOP_N=1000, RPN_NMS_THRESH=1, RPN_MIN_SIZE=0
    )

    def setup(self) -> None:
        self._read_anchor_params()
        if self.phase == TRAIN:
            self.report_unsupported(
                "in phase TRAIN, this layer depends on SSH's settings file. Use phase TEST",
                "module",
            )


def _apply_limit(count: int, limit: int) -> int:
    """Return the smaller of the two. A limit of 0 or less means no limit."""
    return min(count, limit) if limit > 0 else count
