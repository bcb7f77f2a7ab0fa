"""The convolution layers. Their values are compared with Caffe's in test_bvlc_reference.py."""

import pytest

from caffe_lite.inspection.summary import summarize_net

from support.layer_runs import assert_layer_rejected, make_random_layer_net
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)


def format_settings(settings):
    return f"convolution_param {{ {settings} }}"


@pytest.mark.parametrize(
    ("fork_type", "fork_group", "caffe_type"),
    [
        ("ConvolutionDepthwise", "", "Convolution"),
        ("CuDNNDeconvolution", "group: 4", "Deconvolution"),
    ],
)
def test_fork_type_equals_grouped_caffe_type(device, fork_type, fork_group, caffe_type):
    window = "num_output: 4 kernel_size: 3 stride: 2 pad: 1"
    fork_net = make_random_layer_net(fork_type, format_settings(f"{window} {fork_group}"))
    caffe_net = make_random_layer_net(caffe_type, format_settings(f"{window} group: 4"))
    assert_close(fork_net.forward()["y"], caffe_net.forward()["y"])


@pytest.mark.with_fallback
def test_deconvolution_in_bf16_approximates_float32(open_cuda):
    def format_upsampling(bottom, top, group_count):
        settings = f"num_output: 8 kernel_size: 4 stride: 2 pad: 1 group: {group_count}"
        return format_layer("Deconvolution", bottom, top, format_settings(settings))

    def compute_top_and_gradients(net):
        blobs = [net.blobs["x"], *get_param_blobs(net)]
        randomize_blobs(blobs)
        top = net.forward()["y"]
        net.backward(y=top)
        return [top, *(blob.diff for blob in blobs)]

    text = "force_backward: true " + format_inputs(x=(1, 8, 2, 3))
    text += format_upsampling("x", "a", 1) + format_layer("ReLU", "a", "a", name="relu")
    text += format_upsampling("a", "b", 8) + format_upsampling("b", "y", 2)
    bf16_net = make_net(text, device=open_cuda("bf16"))
    actual_arrays = compute_top_and_gradients(bf16_net)
    assert bf16_net.plan.low_precision_blobs == {"a", "b"}
    for actual, expected in zip(actual_arrays, compute_top_and_gradients(make_net(text))):
        assert_close(actual, expected, 2e-2)


def test_deconvolution_divides_stride_and_counts_flops_per_input():
    downsampling = format_settings("num_output: 3 kernel_size: 4 stride: 4")
    upsampling = format_settings("num_output: 6 group: 3 kernel_size: 4 stride: 2 pad: 1")
    text = format_inputs(x=(1, 1, 20, 20))
    text += format_layer("Convolution", "x", "small", downsampling)
    text += format_layer("Deconvolution", "small", "y", upsampling)
    summary = summarize_net(make_net(text).graph).layers[-1]
    assert summary.stride == (2, 2)
    assert summary.receptive_field == (8, 8)
    assert summary.flops == 2 * (3 * 5 * 5) * (2 * 4 * 4)


@pytest.mark.parametrize(
    ("layer_type", "settings", "message"),
    [
        ("ConvolutionDepthwise", "num_output: 8", "must equal the 4 input channels, not 8"),
        ("ConvolutionDepthwise", "num_output: 4 group: 2", "group must equal num_output"),
        ("Deconvolution", "num_output: 4 pad: 3", "pad 3 leaves nothing"),
    ],
)
def test_convolution_rejects_invalid_settings(layer_type, settings, message):
    assert_layer_rejected(layer_type, format_settings(f"kernel_size: 2 {settings}"), message)


def test_convolution_rejects_fewer_tops_than_bottoms():
    settings = format_settings("kernel_size: 2 num_output: 4")
    assert_layer_rejected("Convolution", settings, "one top for each bottom", bottom_count=2)
