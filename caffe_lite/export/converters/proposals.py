"""Converters for the proposal layers."""

from typing import Any, NamedTuple

from caffe_lite.errors import LayerError
from caffe_lite.export.boxes import apply_nms, convert_to_rois, decode_and_clip_boxes, split_corners
from caffe_lite.export.builder import FLOAT32, MAX_INT64, Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("rpn.proposal_layer.ProposalLayer", "SSH.layers.proposal_layer.ProposalLayer")
def _convert_proposal_layer(call: LayerCall) -> list[Symbol]:
    return _filter_and_select(call, _decode_anchors(call))


@register_converter("matlab.ProposalLayer")
def _convert_matlab_proposal_layer(call: LayerCall) -> list[Symbol]:
    """Propose in the original image's pixels, with the factors that end MATLAB's im_info."""
    candidates = _decode_anchors(call)
    boxes = candidates.boxes * candidates.im_info.slice_axis(0, 3)
    return _filter_and_select(call, candidates._replace(boxes=boxes))


@register_converter("Proposal")
def _convert_pvanet_proposal(call: LayerCall) -> list[Symbol]:
    """Follow PVANet, which has a scale per axis and keeps ineligible boxes with a score of 0."""
    candidates = _decode_anchors(call)
    xy_scales = candidates.im_info.slice_axis(0, 2, 4).take([-1, 0])
    is_eligible = _compute_eligible_mask(call, candidates, xy_scales)
    return _select_proposals(call, candidates.boxes, candidates.scores.where(is_eligible, 0))


class _Candidates(NamedTuple):
    anchors: Symbol
    """(H * W * A, 4)."""
    boxes: Symbol
    """(H * W * A, 4), decoded and clipped."""
    scores: Symbol
    """(H * W * A,) foreground probabilities."""
    im_info: Symbol
    """The image's row, as a vector."""


def _get_settings(call: LayerCall) -> Any:
    return call.layer.fixed_settings or call.layer.context.cfg.TEST


def _decode_anchors(call: LayerCall) -> _Candidates:
    layer = call.layer
    probabilities, deltas, im_info = call.bottoms
    if call.shape[0] != 1:
        raise LayerError(
            f"an exported proposal layer takes one image, but the batch size is {call.shape[0]}",
            "bottom",
        )
    y_shifts, x_shifts = (
        deltas.get_size(axis).arange().astype(FLOAT32) * layer.feat_stride for axis in (2, 3)
    )
    row_shifts = y_shifts.expand_dims(1, 2, 3) * [0, 1, 0, 1]
    column_shifts = x_shifts.expand_dims(1, 2) * [1, 0, 1, 0]
    anchors = (row_shifts + column_shifts + layer.base_anchors).reshape(-1, 4)
    im_info = im_info.reshape(-1)
    boxes = decode_and_clip_boxes(
        anchors,
        deltas.transpose(0, 2, 3, 1).reshape(-1, 4),
        im_info,
        matlab_boxes=layer.context.cfg.MATLAB_BOXES,
    )
    foreground = probabilities.slice_axis(1, -len(layer.base_anchors))
    return _Candidates(anchors, boxes, foreground.transpose(0, 2, 3, 1).reshape(-1), im_info)


def _compute_eligible_mask(call: LayerCall, candidates: _Candidates, scales: Symbol) -> Symbol:
    """Return which boxes are large enough and, if required, have their anchor inside the image."""
    settings = _get_settings(call)
    top_left, bottom_right = split_corners(candidates.boxes)
    mask = bottom_right - top_left + 1 >= scales * settings.RPN_MIN_SIZE
    if settings.RPN_DROP_BOXES_RUNOFF_IMAGE:
        top_left, bottom_right = split_corners(candidates.anchors)
        mask = mask & (top_left >= 0) & (bottom_right < candidates.im_info.take([1, 0]))
    return mask.take(0, axis=1) & mask.take(1, axis=1)


def _filter_and_select(call: LayerCall, candidates: _Candidates) -> list[Symbol]:
    """Return py-faster-rcnn's tops: (R, 5) RoIs and (R, 1) scores."""
    indices = _compute_eligible_mask(call, candidates, candidates.im_info.take(2)).flatnonzero()
    rois, scores = _select_proposals(
        call, candidates.boxes.take(indices), candidates.scores.take(indices)
    )
    return [rois, scores.expand_dims(1)]


def _select_proposals(call: LayerCall, boxes: Symbol, scores: Symbol) -> list[Symbol]:
    """Apply top-k and NMS, and return (R, 5) RoIs and (R,) scores."""
    settings = _get_settings(call)
    pre_nms_count, post_nms_count = (
        limit if limit > 0 else MAX_INT64
        for limit in (settings.RPN_PRE_NMS_TOP_N, settings.RPN_POST_NMS_TOP_N)
    )
    scores, order = scores.select_top_k(scores.get_size(0).minimum(pre_nms_count))
    boxes = boxes.take(order)
    selection = apply_nms(
        boxes.expand_dims(0),
        scores.expand_dims(0),
        settings.RPN_NMS_THRESH,
        max_count=post_nms_count,
    )
    indices = selection.take(2, axis=1)
    return [convert_to_rois(boxes.take(indices)), scores.take(indices)]
