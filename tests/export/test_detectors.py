"""Exported detectors in ONNX Runtime, against `Detector.detect`."""

import json

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.export import to_onnx
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import read_weights

from support import forks
from support.exports import (
    FAST_RCNN_DIRECTORY,
    VGG_DIRECTORY,
    ZF_DIRECTORY,
    load_golden_model,
    make_config,
    read_golden_image,
)
from support.nets import assert_close, format_layer
from support.onnx_models import assert_same_detections, load_onnx_model

IMAGE_SIZES = [(131, 260), (75, 101), (301, 190)]


def assert_export_matches_detector(detector, image_sizes=IMAGE_SIZES, **limits):
    run_model = load_onnx_model(to_onnx(detector, **limits))
    for image in map(read_golden_image, image_sizes):
        detections = detector.detect(image, **limits)
        assert len(detections) > 2
        assert_same_detections(run_model(image=image), detections)


def format_resnet_detector():
    """Return a net that works in place on its input, and runs a residual block on each RoI."""
    _, text = forks.make_rfcn_nets()
    text = text[: text.index('layer { name: "rfcn_cls"')]
    input_shift = format_layer("Power", "data", "data", "power_param { shift: 9 }")
    text = text.replace("layer {", input_shift + "layer {", 1)
    pooling_param = "roi_pooling_param { pooled_h: 6 pooled_w: 6 spatial_scale: 0.125 }"
    text += format_layer("ROIPooling", "map rois", "pool", pooling_param)
    for top, kernel_size in (("a", 1), ("b", 3)):
        text += forks.format_convolution("pool", top, 8, kernel_size, 2)
        text += format_layer("BatchNorm", top, top, name=f"bn{top}")
        text += format_layer("Scale", top, top, "scale_param { bias_term: true }", f"scale{top}")
    text += format_layer("Eltwise", "a b", "sum")
    text += format_layer("ReLU", "sum", "sum", name="relu")
    text += format_layer("Pooling", "sum", "mean", "pooling_param { pool: AVE kernel_size: 3 }")
    text += forks.format_inner_product("mean", "cls_score", 4)
    text += forks.format_inner_product("mean", "bbox_pred", 16)
    return text + format_layer("Softmax", "cls_score", "cls_prob")


@pytest.mark.parametrize(
    ("directory", "settings"),
    [
        (ZF_DIRECTORY, {}),
        (VGG_DIRECTORY, {}),
        (VGG_DIRECTORY, {"ANTIALIAS": True, "TEST.SCALES": [64], "TEST.RPN_MIN_SIZE": 8}),
        (
            ZF_DIRECTORY,
            {"MATLAB_BOXES": True, "TEST.RPN_DROP_BOXES_RUNOFF_IMAGE": True, "TEST.NMS": 0.6},
        ),
        (
            ZF_DIRECTORY,
            {"TEST.RPN_PRE_NMS_TOP_N": 40, "TEST.RPN_POST_NMS_TOP_N": -1, "TEST.SVM": True},
        ),
        (
            ZF_DIRECTORY,
            {"TEST.RPN_PRE_NMS_TOP_N": -1, "TEST.RPN_MIN_SIZE": 40, "TEST.BBOX_REG": False},
        ),
        (ZF_DIRECTORY, {"TEST.SCALE_MULTIPLE_OF": 32, "PIXEL_STDS": [0.9, 1, 1.1]}),
    ],
)
def test_to_onnx_matches_faster_rcnn(directory, settings):
    assert_export_matches_detector(load_golden_model(directory, settings=settings))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(format_resnet_detector(), id="ResNet"),
        pytest.param(forks.make_rfcn_nets()[1], id="class-agnostic R-FCN"),
        pytest.param(forks.make_rfcn_nets(4)[1], id="R-FCN"),
        pytest.param(forks.make_pvanet_nets()[1], id="PVANet"),
    ],
)
def test_to_onnx_matches_detector_of_fork(text, tmp_path):
    (tmp_path / "net").write_text(text)
    net = caffe.Net(tmp_path / "net", caffe.TEST, seed=0)
    for layer in net.layers:
        if layer.type in ("BatchNorm", "Scale"):
            for blob in layer.blobs:
                blob.data[...] = np.linspace(0.5, 1, blob.count)
        if layer.name.startswith(("rpn_", "rfcn_", "cls_")) and layer.blobs:
            layer.blobs[0].data[...] *= 5  # Spreads the scores, so that few of them tie.
    cfg = make_config(
        {"TEST.SCALES": [100], "TEST.SCALE_MULTIPLE_OF": 16, "TEST.RPN_POST_NMS_TOP_N": 30}
    )
    assert_export_matches_detector(caffe.Detector(tmp_path / "net", net.get_weights(), cfg))


@pytest.mark.parametrize(("threshold", "max_detections"), [(0.3, 0), (0.05, 7), (-1, np.inf)])
def test_to_onnx_applies_threshold_and_detection_limit(threshold, max_detections):
    detector = load_golden_model(ZF_DIRECTORY)
    assert_export_matches_detector(
        detector, IMAGE_SIZES[:1], threshold=threshold, max_detections=max_detections
    )


def test_to_onnx_keeps_detections_that_tie_at_limit():
    detector = load_golden_model(ZF_DIRECTORY)
    detector.net.params["cls_score"][0].data[...] = 0
    assert_export_matches_detector(detector, IMAGE_SIZES[:1], max_detections=1)


def test_to_onnx_denormalizes_deltas_and_reports_only_named_classes():
    weights = read_weights(ZF_DIRECTORY / "weights.caffemodel")
    weights.info = ModelInfo([], "normalized", (0.1, 0, 0, -0.1), (0.1, 0.1, 0.2, 0.2))
    detector = load_golden_model(ZF_DIRECTORY, weights=weights, classes=["été", "b", "c"])
    detector.net.copy_from(weights)  # Undoes the folding that loading has applied.
    assert_export_matches_detector(detector, IMAGE_SIZES[:1])
    (metadata,) = to_onnx(detector).metadata_props
    assert metadata.key == "classes"
    assert json.loads(metadata.value)[1:] == ["été", "b", "c"]


@pytest.mark.parametrize(
    ("settings", "threshold"),
    [({"TEST.RPN_MIN_SIZE": 999}, 0), ({}, 1)],
    ids=["no proposals", "no scores above threshold"],
)
def test_to_onnx_returns_empty_outputs_without_detections(settings, threshold):
    model = to_onnx(load_golden_model(ZF_DIRECTORY, settings=settings), threshold=threshold)
    outputs = load_onnx_model(model)(image=read_golden_image(IMAGE_SIZES[0]))
    assert [array.shape for array in outputs.values()] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize(
    ("settings", "duplicate_offset"), [({}, 0.5), ({"DEDUP_BOXES": 0, "MATLAB_BOXES": True}, 0)]
)
def test_to_onnx_matches_fast_rcnn_on_input_proposals(settings, duplicate_offset):
    detector = load_golden_model(FAST_RCNN_DIRECTORY, settings=settings, features=["fc7"])
    run_model = load_onnx_model(to_onnx(detector))
    rng = np.random.default_rng(0)
    for size, box_count in zip(IMAGE_SIZES, (40, 1, 0)):
        image = read_golden_image(size)
        boxes = np.sort(rng.uniform(0, size[::-1], (box_count, 2, 2)), axis=1).reshape(-1, 4)
        proposals = np.vstack([boxes, boxes + duplicate_offset], dtype=np.float32)
        outputs = run_model(image=image, proposals=proposals)
        detections = detector.detect(image, proposals=proposals)
        assert_same_detections(outputs, detections)
        for roi_index, detection in zip(outputs["roi_indices"], detections):
            assert_close(outputs["fc7"][roi_index], detection.features["fc7"])


def test_to_onnx_matches_fast_rcnn_with_rpn():
    proposer = load_golden_model(ZF_DIRECTORY, caffe.Proposer)
    assert_export_matches_detector(load_golden_model(FAST_RCNN_DIRECTORY, proposer=proposer))


def test_to_onnx_matches_fast_rcnn_with_matlab_rpn(tmp_path):
    text = (ZF_DIRECTORY / "net.prototxt").read_text()
    text = text[: text.rindex("layer {", 0, text.index('name: "rpn_cls_prob_reshape"'))]
    text = text.replace('input: "im_info"\ninput_shape { dim: 1 dim: 3 }', "")
    (tmp_path / "rpn.prototxt").write_text(text)
    cfg = make_config(
        {"TEST.SCALES": [150], "ANCHOR_SCALES": [2, 4, 8], "TEST.RPN_POST_NMS_TOP_N": 50}
    )
    proposer = caffe.Proposer(tmp_path / "rpn.prototxt", ZF_DIRECTORY / "weights.caffemodel", cfg)
    assert proposer.spec.architecture.name == "matlab"
    assert_export_matches_detector(load_golden_model(FAST_RCNN_DIRECTORY, proposer=proposer))
