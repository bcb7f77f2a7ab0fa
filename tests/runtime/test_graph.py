"""Connecting layers, and collecting all errors of a net."""

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    make_net,
    randomize_blobs,
)

INPUTS = format_inputs(x=(2, 3, 4, 4), rois=(1, 5))
SHAPE_MISMATCH = INPUTS + format_layer("Eltwise", "x rois", "a") + format_layer("ReLU", "a", "b")
INVALID_LAYERS = [
    (format_layer("Warp", "x", "a"), "unknown layer type 'Warp'"),
    (format_layer("ReLU", "a", "b", "relu_param { ceiling: 6 }"), "unknown field 'ceiling'"),
    (
        format_layer("SoftmaxWithLoss", "b b b b", "c"),
        "this layer takes 2 or 3 bottoms, but has 4",
    ),
    (
        format_layer("SmoothL1Loss", "x x", "d", "loss_param { normalization: NONE }"),
        "a SmoothL1Loss layer does not read loss_param",
    ),
    (
        format_layer("ReLU", "x", "e", "permute_param { order: 1 }"),
        "a ReLU layer does not read permute_param",
    ),
    (
        format_python_layer("rpn.proposal_layer.ProposalLayer", "x x x", "f", "levels: 4"),
        "unknown key 'levels'",
    ),
    (format_python_layer("missing.Layer", "x", "g"), "unknown Python layer 'missing.Layer'"),
    (format_layer("Softmax", "nothing", "h"), "bottom 'nothing' is not an input"),
    (format_layer("InfogainLoss", "h x x", "i"), "InfogainLoss applies a softmax itself"),
    (
        format_layer("Pooling", "x", "j", "pooling_param { pool: MEDIAN }"),
        "pool has no value named MEDIAN",
    ),
]


def test_graph_reports_errors_of_all_layers_together(write_file):
    layers, messages = zip(*INVALID_LAYERS)
    with pytest.raises(caffe.CaffeError) as error_info:
        caffe.Net(write_file("net.prototxt", INPUTS + "".join(layers)), caffe.TEST)
    reports = zip(str(error_info.value).splitlines(), "abcdefghij", messages, strict=True)
    for line_number, (report, name, message) in enumerate(reports, 3):
        assert report.startswith(f"net.prototxt:{line_number}: layer '{name}': {message}")


def test_graph_reports_shape_errors_of_separate_branches_together():
    text = SHAPE_MISMATCH + format_layer("Softmax", "x", "c", "softmax_param { axis: 5 }")
    with pytest.raises(caffe.CaffeError, match=r"(?s)^net:3: layer 'a'.*\nnet:5: layer 'c'"):
        make_net(text)


def test_graph_reports_shape_error_together_with_unknown_type():
    with pytest.raises(caffe.CaffeError, match=r"(?s)^net:3: layer 'a'.*\nnet:5: .*'Warp'"):
        make_net(SHAPE_MISMATCH + format_layer("Warp", "x", "c"))


@pytest.mark.parametrize("layer_type", ["Scale", "Bias"])
def test_layer_with_second_bottom_works_in_place(device, layer_type):
    def run_with_top(top):
        net = make_net(
            "force_backward: true "
            + format_inputs(x=(2, 3, 2, 2), operand=(3,))
            + format_layer("TanH", "x", "hidden")
            + format_layer(layer_type, "hidden operand", top, name="tested")
            + format_layer("TanH", top, "y")
        )
        randomize_blobs([net.blobs["x"], net.blobs["operand"]])
        return net.forward() | net.backward(y=np.ones((2, 3, 2, 2)))

    in_place_results = run_with_top("hidden")
    for name, expected in run_with_top("separate").items():
        assert_close(in_place_results[name], expected)
