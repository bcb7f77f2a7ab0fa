"""The conversion of a detector: its net, and what `Detector.detect` does before and after it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caffe_lite.detection.architectures.box_normalization import get_box_statistics
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.inference.preprocess import get_im_info_length
from caffe_lite.detection.proposer import Proposer
from caffe_lite.errors import CaffeError
from caffe_lite.export.boxes import apply_nms, convert_to_rois, decode_and_clip_boxes
from caffe_lite.export.builder import FLOAT32, FLOAT64, INT64, GraphBuilder, Symbol, concatenate
from caffe_lite.export.nets import add_blob_outputs, convert_layers
from caffe_lite.export.preprocess import PreprocessedSymbols, add_preprocessing
from caffe_lite.imaging.transforms import make_im_info
from caffe_lite.runtime.graph import Value


class _Detections(NamedTuple):
    """D detections, by descending score. The field names are those of the model's outputs."""

    boxes: Symbol
    scores: Symbol
    class_ids: Symbol
    roi_indices: Symbol


def add_detector(
    builder: GraphBuilder,
    detector: Detector,
    blob_names: Sequence[str],
    *,
    score_threshold: float,
    max_detections: int,
) -> None:
    """Add the graph from an `image` to its detections, with `blob_names` as further outputs.

    A `max_detections` of 0 means no limit.
    """
    cfg = detector.net.cfg
    if cfg.TEST.SOFT_NMS:
        raise CaffeError("ONNX has no soft NMS; to export, --set TEST.SOFT_NMS 0")
    builder.reserve_names(*_Detections._fields)
    builder.scope = "prepare"
    image = builder.add_input("image", np.uint8, ["height", "width", 3])
    symbols, roi_boxes = _add_detector_net(detector, image)

    builder.scope = "detect"
    scores, boxes = _decode_class_outputs(detector, symbols, roi_boxes, image)
    detections = _select_detections(
        scores,
        boxes,
        iou_threshold=cfg.TEST.NMS,
        score_threshold=score_threshold,
        max_count=max_detections,
    )
    builder.add_output(detections.boxes, "boxes", ["detections", 4], is_reserved=True)
    builder.add_output(detections.scores, "scores", ["detections"], is_reserved=True)
    builder.add_output(detections.class_ids, "class_ids", ["detections"], is_reserved=True)
    if blob_names:
        builder.add_output(detections.roi_indices, "roi_indices", ["detections"], is_reserved=True)
    add_blob_outputs(detector.net.graph, symbols, blob_names)


def _add_detector_net(detector: Detector, image: Symbol) -> tuple[dict[Value, Symbol], Symbol]:
    """Return the symbols of the net's values, and its (R, 4) RoIs in the pixels of `image`."""
    builder = image.builder
    net = detector.net
    blobs = detector.spec.outputs
    preprocessed = add_preprocessing(image, net.cfg)
    inputs = {blobs.image.name: preprocessed.data}
    if blobs.im_info:
        length = get_im_info_length(net, blobs.im_info)
        inputs[blobs.im_info.name] = _make_im_info(preprocessed, length)
        symbols = convert_layers(builder, net.graph, inputs)
        scaled_boxes = symbols[blobs.rois].apply_op("Flatten").slice_axis(1, 1)
        return symbols, scaled_boxes * (1 / preprocessed.box_factors).astype(FLOAT32)

    if detector.proposer:
        boxes = _add_proposer(detector.proposer, image)
    else:
        boxes = builder.add_input("proposals", FLOAT32, ["proposals", 4])
    scaled_boxes = boxes.astype(FLOAT64) * preprocessed.corner_scales
    if net.cfg.MATLAB_BOXES:
        scaled_boxes = (scaled_boxes + 0.5).apply_op("Floor")
    scaled_boxes = scaled_boxes.astype(FLOAT32)
    if net.cfg.DEDUP_BOXES > 0:  # Keep the first of the RoIs that round to the same feature cells.
        cells = (scaled_boxes * net.cfg.DEDUP_BOXES).apply_op("Round")
        _, first_indices = builder.add_node("Unique", [cells], [FLOAT32, INT64], axis=0)
        scaled_boxes = scaled_boxes.take(first_indices)
        boxes = boxes.take(first_indices)
    rois_rank = len(net.graph.infer_shapes(row_count=1)[blobs.rois])
    inputs[blobs.rois.name] = convert_to_rois(scaled_boxes).expand_dims(*range(2, rois_rank))
    return convert_layers(builder, net.graph, inputs), boxes


def _add_proposer(proposer: Proposer, image: Symbol) -> Symbol:
    """Return the RPN's (R, 4) proposals in the pixels of `image`."""
    net = proposer.net
    blobs = proposer.spec.rpn_blobs
    preprocessed = add_preprocessing(image, net.cfg)
    in_original_pixels = proposer.spec.architecture.proposes_in_original_pixels
    if in_original_pixels:
        im_info = _make_matlab_im_info(preprocessed)
    else:
        im_info = _make_im_info(preprocessed, get_im_info_length(net, blobs.im_info))
    inputs = {blobs.image.name: preprocessed.data, blobs.im_info.name: im_info}
    symbols = convert_layers(image.builder, net.graph, inputs, name_prefix="rpn/")
    boxes = symbols[blobs.rois].slice_axis(1, 1)
    if in_original_pixels:
        return boxes
    return (boxes.astype(FLOAT64) / preprocessed.box_factors).astype(FLOAT32)


def _make_im_info(preprocessed: PreprocessedSymbols, length: int) -> Symbol:
    input_size = preprocessed.data.get_sizes(2, 4).astype(FLOAT64)
    values = concatenate([input_size, preprocessed.corner_scales]).astype(FLOAT32)
    # Given the indices of `values` as its arguments, `make_im_info` returns those to gather.
    return values.take(make_im_info((0, 1), np.arange(2, 6), length))


def _make_matlab_im_info(preprocessed: PreprocessedSymbols) -> Symbol:
    input_size = preprocessed.data.get_sizes(2, 4).astype(FLOAT64)
    values = [input_size, input_size.make_constant([1]), 1 / preprocessed.box_factors]
    return concatenate(values).astype(FLOAT32)


def _decode_class_outputs(
    detector: Detector, symbols: Mapping[Value, Symbol], roi_boxes: Symbol, image: Symbol
) -> tuple[Symbol, Symbol]:
    """Return the (classes, R) scores and (classes, R, 4) boxes of the detector's named classes."""
    cfg = detector.net.cfg
    blobs = detector.spec.outputs
    foreground_count = len(detector.classes)
    scores = symbols[blobs.logits if cfg.TEST.SVM else blobs.probabilities]
    scores = scores.apply_op("Flatten").slice_axis(1, 1, foreground_count + 1).transpose(1, 0)
    boxes = roi_boxes.expand_dims(0)
    if blobs.deltas and cfg.TEST.BBOX_REG:
        # A class-agnostic head has two sets of deltas, and the second is broadcast to all classes.
        set_count = detector.box_class_count
        means, stds = get_box_statistics(detector.net.info).expand_to_channels(4 * set_count)
        deltas = symbols[blobs.deltas].apply_op("Flatten") * stds + means
        deltas = deltas.reshape(-1, set_count, 4)
        deltas = deltas.slice_axis(1, 1, foreground_count + 1).transpose(1, 0, 2)
        image_size = image.get_sizes(0, 2).astype(FLOAT32)
        boxes = decode_and_clip_boxes(boxes, deltas, image_size, matlab_boxes=cfg.MATLAB_BOXES)
    return scores, boxes.apply_op("Expand", image.builder.make_int_vector(foreground_count, 1, 1))


def _select_detections(
    scores: Symbol, boxes: Symbol, *, iou_threshold: float, score_threshold: float, max_count: int
) -> _Detections:
    """Apply NMS to each class, and keep the best `max_count` detections of all classes.

    As in py-faster-rcnn, detections that tie with the last of those are kept too.
    """
    selection = apply_nms(boxes, scores, iou_threshold, score_threshold=score_threshold)
    indices = selection.take([0, 2], axis=1)  # Rows of (class index, RoI index).
    scores, order = scores.apply_op("GatherND", indices).select_top_k(indices.get_size(0))
    if max_count > 0:
        min_score = scores.slice_axis(0, 0, max_count).slice_axis(0, -1)
        rows = (scores >= min_score).flatnonzero()
        scores = scores.take(rows)
        order = order.take(rows)
    indices = indices.take(order)
    return _Detections(
        boxes=boxes.apply_op("GatherND", indices),
        scores=scores,
        class_ids=indices.take(0, axis=1) + 1,
        roi_indices=indices.take(1, axis=1),
    )
