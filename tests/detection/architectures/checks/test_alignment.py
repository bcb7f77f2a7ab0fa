"""Strides and crop offsets that disagree with the graph."""

import re

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures.checks.alignment import check_strides

from support.detectors import write_one_image_dataset
from support.forks import PROPOSAL_PARAM, format_convolution
from support.nets import format_inputs, format_layer, format_python_layer, make_net
from support.recipes import create_trainer, replace_in_file, write_recipe

INPUTS = format_inputs(data=(1, 3, 96, 96), im_info=(1, 3), rois=(1, 5), gt_boxes=(1, 5))
POOLING_PARAMS = {
    "ROIPooling": "roi_pooling_param { pooled_h: 2 pooled_w: 2",
    "ROIAlign": "roi_align_param { pooled_h: 2 pooled_w: 2",
    "CropAndResize": "crop_and_resize_param { crop_h: 2 crop_w: 2",
    "PSROIPooling": "psroi_pooling_param { output_dim: 1 group_size: 2",
}
CUSTOM_LAYERS = """
    import caffe

    class SameSize(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

    class HalfSize(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(1, 4, bottom[0].height // 2, bottom[0].width // 2)
"""


def format_filter(layer_type, bottom, top, settings):
    return format_layer(
        layer_type, bottom, top, f"convolution_param {{ num_output: 4 {settings} }}"
    )


def format_roi_pooling(spatial_scale, layer_type="ROIPooling", rois="rois"):
    settings = f"{POOLING_PARAMS[layer_type]} spatial_scale: {spatial_scale} }}"
    return format_layer(layer_type, f"map {rois}", "pooled", settings)


def check_net_strides(text):
    net = make_net(text, caffe.TEST)
    return check_strides(net.graph, net.plan.shapes)


STRIDE_4 = format_convolution("data", "fine", 4, 3, 4)
BACKBONES_OF_STRIDE_4 = {
    "dilation": format_filter("Convolution", "fine", "map", "kernel_size: 3 dilation: 2 pad: 2"),
    "deconvolution": format_convolution("fine", "coarse", 4, 3, 3)
    + format_filter("Deconvolution", "coarse", "up", "kernel_size: 5 stride: 3")
    + format_layer("Crop", "up fine", "map"),
    "global pooling": format_layer(
        "Pooling", "fine", "mean", "pooling_param { global_pooling: true }"
    )
    + format_filter("Deconvolution", "mean", "context", "kernel_size: 24 stride: 24")
    + format_layer("Eltwise", "context fine", "map"),
    "channel shuffle": format_layer(
        "Reshape", "fine", "groups", "reshape_param { shape { dim: [0, 2, 2, -1] } }"
    )
    + format_layer("Permute", "groups", "shuffled", "permute_param { order: [0, 2, 1] }")
    + format_layer("Reshape", "shuffled", "map", "reshape_param { shape { dim: [0, 4, 24, 24] } }"),
    "custom layer": format_python_layer("custom.SameSize", "fine", "map"),
}


@pytest.mark.parametrize("backbone", BACKBONES_OF_STRIDE_4)
def test_check_strides_infers_stride_through_backbone(write_file, backbone):
    write_file("custom.py", CUSTOM_LAYERS)
    text = INPUTS + STRIDE_4 + BACKBONES_OF_STRIDE_4[backbone]
    check_net_strides(text + format_roi_pooling(0.25))
    with pytest.raises(caffe.CaffeError, match=r"stride of 4 px, .* spatial_scale 0\.25"):
        check_net_strides(text + format_roi_pooling(0.125))


@pytest.mark.parametrize("layer_type", POOLING_PARAMS)
def test_check_strides_admits_only_rounded_spatial_scale(layer_type):
    text = INPUTS + format_convolution("data", "map", 4, 3, 12)
    check_net_strides(text + format_roi_pooling(0.083, layer_type))
    with pytest.raises(caffe.CaffeError, match=r"net:\d+: layer 'pooled': spatial_scale is 0.0625"):
        check_net_strides(text + format_roi_pooling(0.0625, layer_type))


@pytest.mark.parametrize("layer_type", ["Flatten", "Split", "Concat"])
def test_check_strides_follows_rois_through_copying_layer(layer_type):
    text = (
        INPUTS
        + format_convolution("data", "map", 4, 3, 4)
        + format_layer(layer_type, "rois", "copied")
    )
    with pytest.raises(caffe.CaffeError, match=r"requires spatial_scale 0\.25"):
        check_net_strides(text + format_roi_pooling(0.125, rois="copied"))


ANCHORS = "{'feat_stride': 8, 'scales': [2]}"


@pytest.mark.parametrize(
    "anchor_layer",
    [
        format_python_layer(
            "rpn.proposal_layer.ProposalLayer", "scores deltas im_info", "out", ANCHORS
        ),
        format_python_layer(
            "SSH.layers.proposal_layer.ProposalLayer", "scores deltas im_info", "out", ANCHORS
        ),
        format_python_layer(
            "rpn.anchor_target_layer.AnchorTargetLayer",
            "scores gt_boxes im_info data",
            "out a b c",
            ANCHORS,
        ),
        format_layer("Proposal", "scores deltas im_info", "out", PROPOSAL_PARAM),
        format_python_layer("custom.SameSize", "scores data", "out", ANCHORS),
    ],
    ids=["ProposalLayer", "SSH", "AnchorTargetLayer", "Proposal", "custom"],
)
def test_check_strides_rejects_wrong_feat_stride(write_file, anchor_layer):
    write_file("custom.py", CUSTOM_LAYERS)
    text = (
        INPUTS
        + STRIDE_4
        + format_convolution("fine", "scores", 6)
        + format_convolution("fine", "deltas", 12)
    )
    check_net_strides(text + anchor_layer.replace(": 8", ": 4"))
    with pytest.raises(caffe.CaffeError, match=r"'out': feat_stride is 8, .* feat_stride 4"):
        check_net_strides(text + anchor_layer)


@pytest.mark.parametrize(
    "text",
    [
        INPUTS + format_python_layer("custom.HalfSize", "data", "map") + format_roi_pooling(0.125),
        format_inputs(map=(1, 512, 9, 9), rois=(1, 5)) + format_roi_pooling(0.0625),
        INPUTS
        + format_convolution("data", "map", 4, 3, 4)
        + format_layer("Power", "rois", "cells", "power_param { scale: 0.25 }")
        + format_roi_pooling(1, rois="cells"),
    ],
    ids=["custom resizing", "precomputed features", "rescaled rois"],
)
def test_check_strides_passes_when_stride_is_unknown(write_file, text):
    write_file("custom.py", CUSTOM_LAYERS)
    assert check_net_strides(text) is None


def test_check_strides_rejects_unequal_strides_in_height_and_width():
    backbone = format_filter("Convolution", "data", "map", "kernel_size: 4 stride_h: 4 stride_w: 2")
    with pytest.raises(caffe.CaffeError, match="4 px in height and 2 px in width"):
        check_net_strides(INPUTS + backbone + format_roi_pooling(0.25))


def test_trainer_rejects_stride_mismatch_unless_allowed(tmp_path):
    model = write_recipe(tmp_path, "end2end")
    dataset = write_one_image_dataset(tmp_path / "data")
    replace_in_file(model / "train.prototxt", "spatial_scale: 0.125", "spatial_scale: 0.25")
    with pytest.raises(caffe.CaffeError, match=r"TRAIN\.ALLOW_STRIDE_MISMATCH"):
        create_trainer(model, dataset)
    assert not (model / "out").exists()
    create_trainer(model, dataset, "TRAIN.ALLOW_STRIDE_MISMATCH", "True")


def test_get_solver_rejects_stride_mismatch(write_file):
    write_file(
        "net.prototxt",
        INPUTS + format_convolution("data", "map", 4, 3, 4) + format_roi_pooling(0.5),
    )
    path = write_file("solver.prototxt", "net: 'net.prototxt' base_lr: 0.1 lr_policy: 'fixed'")
    with pytest.raises(caffe.CaffeError, match=r"requires spatial_scale 0\.25"):
        caffe.get_solver(path)


def format_side_output(pad, crop_param="", stride=1):
    """Return HED's form: padding, then pooling and upsampling by `stride`, then a Crop."""
    text = format_inputs(data=(1, 1, 32, 32))
    text += format_filter("Convolution", "data", "padded", f"kernel_size: 3 pad: {pad}")
    pooling = f"pooling_param {{ pool: AVE kernel_size: {stride} stride: {stride} }}"
    text += format_layer("Pooling", "padded", "pooled", pooling)
    upsampling = f"kernel_size: {2 * stride - stride % 2} stride: {stride}"
    text += format_filter("Deconvolution", "pooled", "up", upsampling)
    return text + format_layer("Crop", "up data", "out", crop_param)


@pytest.mark.parametrize(("stride", "offset"), [(1, 34), (2, 35), (4, 36)])
def test_crop_warning_gives_offset_that_aligns_maps(caplog, stride, offset):
    make_net(format_side_output(35, stride=stride), caffe.TEST)
    (crop_param,) = re.findall("crop_param {.*}", caplog.text)
    assert crop_param == f"crop_param {{ axis: 2 offset: {offset} }}"

    net = make_net(format_side_output(35, crop_param, stride), caffe.TEST)
    net.params["padded"][0].data[0, 0, 1, 1] = 1
    net.params["up"][0].data[0, 0] = 1
    image = np.zeros((1, 1, 32, 32))
    image[..., 14:18, 14:18] = 1
    output = net.forward(data=image)["out"][0, 0]
    assert np.average(np.arange(32), weights=output.sum(1)) == pytest.approx(15.5)


@pytest.mark.parametrize(("pad", "crop_param"), [(1, ""), (35, "crop_param { offset: 0 }")])
def test_crop_has_no_warning_when_aligned_or_offset_is_set(caplog, pad, crop_param):
    make_net(format_side_output(pad, crop_param), caffe.TEST)
    assert not caplog.text


def test_inspect_warns_about_shifted_crop(run_command, write_file):
    status, output, _ = run_command("inspect", write_file("net.prototxt", format_side_output(12)))
    assert status == 0
    assert re.search(r"net.prototxt:\d+: layer 'out': .* offset: 11", output)
