"""Matching of a test net's RoIs, class probabilities and box deltas, whatever their names."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.export import to_onnx

from support.forks import (
    format_convolution,
    format_inner_product,
    format_roi_pooling,
    make_pvanet_nets,
)
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)
from support.onnx_models import assert_same_detections, load_onnx_model

pytestmark = pytest.mark.usefixtures("custom_module")


def format_head(features, probabilities, deltas=None):
    hidden = f"fc_{probabilities}"
    logits = f"{probabilities}_in"
    text = format_inner_product(features, hidden, 16) + format_inner_product(hidden, logits, 4)
    text += format_layer("Softmax", logits, probabilities)
    return text + (format_inner_product(hidden, deltas, 16) if deltas else "")


def analyze_test_net(text):
    return analyze_graph(make_net(text, caffe.TEST).graph)


IMAGE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
RPN_AND_POOLING = make_pvanet_nets()[1].partition('layer { name: "pool"')[0]
RPN_AND_POOLING += format_roi_pooling("map", "rois", "pool")
FIRST_HEAD = format_head("pool", "cls_prob", "bbox_pred")
RENAMED_HEAD = format_head("pool", "p", "d")
SECOND_POOLING = format_layer("Power", "rois", "rois2", "power_param { scale: 0.5 }")
SECOND_POOLING += format_roi_pooling("map", "rois2", "pool2")
CASCADE = FIRST_HEAD + SECOND_POOLING + format_head("pool2", "p", "d")
HEAD_CASES = {
    "cascade": (CASCADE, "rois2 p d"),
    "rescoring": (FIRST_HEAD + SECOND_POOLING + format_head("pool2", "p"), "rois2 p"),
    "mask branch": (FIRST_HEAD + SECOND_POOLING, "rois cls_prob bbox_pred"),
    "crossed names": (
        format_head("pool", "p", "bbox_pred") + format_head("pool", "cls_prob", "d"),
        "rois cls_prob d",
    ),
    "attributes first": (format_head("pool", "a") + RENAMED_HEAD, "rois p d"),
    "feature output": (format_layer("Flatten", "pool", "f") + RENAMED_HEAD, "rois p d"),
    "decoded boxes": (
        RENAMED_HEAD + format_python_layer("custom.Copy", "d rois", "boxes", ""),
        "rois p d",
    ),
    "context region": (
        SECOND_POOLING
        + format_layer("Concat", "pool pool2", "joined")
        + format_head("joined", "p", "d"),
        "rois p d",
    ),
}


@pytest.mark.parametrize(("text", "expected_names"), HEAD_CASES.values(), ids=HEAD_CASES)
def test_outputs_belong_to_one_head(text, expected_names):
    blobs = analyze_test_net(RPN_AND_POOLING + text).outputs
    names = [value.name for value in (blobs.rois, blobs.probabilities, blobs.deltas) if value]
    assert names == expected_names.split()


def test_heads_lists_each_stage_of_cascade():
    heads = analyze_test_net(RPN_AND_POOLING + CASCADE).heads
    names = [(head.pooler.rois.name, head.probabilities.name, head.deltas.name) for head in heads]
    assert names == [("rois", "cls_prob", "bbox_pred"), ("rois2", "p", "d")]


def test_outputs_rejects_indistinguishable_deltas():
    variance = format_inner_product("fc_p", "variance", 16)
    spec = analyze_test_net(RPN_AND_POOLING + RENAMED_HEAD + variance)
    with pytest.raises(caffe.CaffeError, match="could be any of d, variance"):
        _ = spec.outputs


def test_outputs_ignores_indistinguishable_deltas_of_earlier_head():
    variance = format_inner_product("fc_p", "variance", 16)
    last_head = SECOND_POOLING + format_head("pool2", "p2", "d2")
    spec = analyze_test_net(RPN_AND_POOLING + RENAMED_HEAD + variance + last_head)
    assert spec.outputs.deltas.name == "d2"


def test_outputs_identifies_im_info_by_shape_for_custom_proposal_layer():
    text = (
        format_inputs(size=(1, 3), image=(1, 3, 64, 64))
        + format_convolution("image", "map", 4, kernel=3, stride=8)
        + format_python_layer("custom.Proposals", "size map", "rois", "")
        + format_roi_pooling("map", "rois", "pool")
    )
    blobs = analyze_test_net(text + FIRST_HEAD).outputs
    assert (blobs.image.name, blobs.im_info.name) == ("image", "size")


@pytest.fixture
def cascade_detector(write_file):
    """A detector whose first head moves every box, and whose second moves none."""
    path = write_file("cascade.prototxt", RPN_AND_POOLING + CASCADE)
    net = caffe.Net(path, caffe.TEST)
    randomize_blobs(get_param_blobs(net), scale=0.01)
    for blob in net.params["d"]:
        blob.data[...] = 0
    net.params["bbox_pred"][1].data[...] = 1
    caffe.cfg.TEST.SCALES = (64,)
    return caffe.Detector(path, net.get_weights())


def test_detector_applies_deltas_of_last_cascade_stage(cascade_detector):
    _, boxes = cascade_detector.score_rois(IMAGE)
    assert_close(boxes[:, 4:6], cascade_detector.net.blobs["rois2"].data[:, 1:3])


def test_export_applies_deltas_of_last_cascade_stage(cascade_detector):
    pytest.importorskip("onnxruntime")
    outputs = load_onnx_model(to_onnx(cascade_detector))(image=IMAGE)
    assert_same_detections(outputs, cascade_detector.detect(IMAGE))
