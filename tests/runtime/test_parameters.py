"""Creating and sharing weights."""

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import format_inputs, format_layer, list_captured_passes, make_net

INNER_PRODUCT = "inner_product_param { num_output: 2 }"


def make_linear_net(input_shape):
    return make_net(
        format_inputs(x=input_shape) + format_layer("InnerProduct", "x", "fc", INNER_PRODUCT)
    )


def test_create_parameters_loads_inline_weights(device):
    bias = format_layer("Bias", "x", "y", "blobs { shape { dim: 3 } data: [1, 2, 3] }")
    net = make_net(format_inputs(x=(1, 3)) + bias)
    assert net.forward(x=np.ones((1, 3)))["y"].tolist() == [[2, 3, 4]]


def test_create_parameters_rejects_shared_param_with_different_lr_mult():
    text = format_inputs(x=(1, 3))
    for top, lr_mult in (("a", 1), ("b", 2)):
        settings = f'param {{ name: "w" lr_mult: {lr_mult} }} {INNER_PRODUCT}'
        text += format_layer("InnerProduct", "x", top, settings)
    with pytest.raises(caffe.CaffeError, match=r"layer 'b': shared param 'w' has lr_mult 1 .* 2"):
        make_net(text)


def test_shared_weights_follow_edits_in_either_net_through_replays(device):
    first = make_linear_net((1, 3))
    second = make_linear_net((4, 3))
    second.share_with(first)
    first.share_with(second)
    for value, edited_net in enumerate([first, second, first, second, first]):
        edited_net.params["fc"][0].data[...] = value
        for net in (second, first):
            assert (net.forward(x=np.ones(net.blobs["x"].shape))["fc"] == 3 * value).all()
    assert bool(list_captured_passes(second)) != device.on_host


def test_share_with_rejects_different_shapes():
    with pytest.raises(caffe.CaffeError, match=r"layer 'fc': .*\(2, 5\).*cannot be shared"):
        make_linear_net((1, 5)).share_with(make_linear_net((1, 3)))
