"""The values that the param_str of a built-in Python layer accepts."""

import pytest

import caffe_lite as caffe

from support.nets import format_inputs, format_python_layer, make_net


def make_proposal_layer(param_str):
    text = format_inputs(prob=(1, 2, 2, 2), deltas=(1, 4, 2, 2), im_info=(1, 3))
    text += format_python_layer(
        "rpn.proposal_layer.ProposalLayer", "prob deltas im_info", "rois", param_str
    )
    return make_net(text).graph.nodes[0].layer


@pytest.mark.parametrize("stride", ["8", "8.0", "'8'", "08", "8e0"])
def test_param_str_accepts_numbers_that_yaml_reads_as_strings(stride):
    layer = make_proposal_layer(f"{{feat_stride: {stride}, scales: [2], ratios: [1]}}")
    assert layer.feat_stride == 8


def test_param_str_accepts_single_number_for_list():
    layer = make_proposal_layer("{feat_stride: 8, scales: 2, ratios: 1}")
    assert layer.geometry == "32x32 every 8 px"


@pytest.mark.parametrize(
    ("param_str", "message"),
    [
        ("", "param_str must specify 'feat_stride'"),
        ("16", "param_str must hold keys and values"),
        ("{feat_stride: 0}", "'feat_stride' in param_str must be a positive number, not 0"),
        ("{feat_stride: .inf}", "must be a positive number, not inf"),
        ("{feat_stride: 8, scales: []}", "'scales' in param_str must be a list of positive"),
        ("{feat_stride: 8, ratios: [1, x]}", "'ratios' in param_str must be a list of positive"),
        ("{feat_stride: 8, exact_gradient: 2}", "must be true or false, not 2"),
        ("{feat_stride: 8, levels: 2}", "unknown key 'levels' in param_str. Valid keys: feat_"),
    ],
)
def test_param_str_rejects_invalid_values(param_str, message):
    with pytest.raises(caffe.CaffeError, match=message):
        make_proposal_layer(param_str)
