"""The executor's validation and its accumulation of gradients."""

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import format_inputs, format_layer, make_net

CONVOLUTION = "convolution_param { num_output: 4 kernel_size: 1 }"
CHAIN = (
    "force_backward: true "
    + format_inputs(x=(1, 3, 4, 5))
    + format_layer("Convolution", "x", "conv", CONVOLUTION)
    + format_layer("InnerProduct", "conv", "fc", "inner_product_param { num_output: 3 }")
)
BRANCHES = (
    "force_backward: true "
    + format_inputs(x=(1, 2))
    + format_layer("Scale", "x", "a", "scale_param { filler { value: 2 } }")
    + format_layer("Scale", "x", "b", "scale_param { filler { value: 3 } }")
    + format_layer("Eltwise", "a b", "sum", "loss_weight: 1")
)


def test_forward_rejects_input_that_does_not_fit_weights(device):
    message = r"net:3: layer 'fc': .* params\[0\] has shape \(3, 80\), .* requires \(3, 324\)"
    with pytest.raises(caffe.CaffeError, match=message):
        make_net(CHAIN).forward(x=np.zeros((1, 3, 9, 9)))


def test_forward_rejects_reshaped_weights(device):
    net = make_net(CHAIN)
    net.forward()
    net.params["conv"][1].reshape(2)
    with pytest.raises(caffe.CaffeError, match=r"layer 'conv': .* params\[1\] has shape \(2,\)"):
        net.forward()


@pytest.mark.parametrize("layer_type", ["BatchNorm", "Scale"])
def test_forward_rejects_reshaped_weights_of_fused_layer(layer_type):
    text = (
        format_inputs(x=(1, 3, 4, 4))
        + format_layer("Convolution", "x", "y", CONVOLUTION)
        + format_layer(layer_type, "y", "y", name="fused")
    )
    net = make_net(text, caffe.TEST)
    net.forward()
    net.params["fused"][0].reshape(3)
    with pytest.raises(caffe.CaffeError, match=r"layer 'fused': .* params\[0\] has shape \(3,\)"):
        net.forward()


def test_forward_rejects_label_outside_classes(device):
    text = format_inputs(x=(2, 3), label=(2,)) + format_layer("SoftmaxWithLoss", "x label", "loss")
    with pytest.raises(caffe.CaffeError, match=r"layer 'loss': label 3 .* 3 classes"):
        make_net(text).forward(label=np.array([0, 3]))


def test_backward_rejects_input_reshaped_after_forward(device):
    net = make_net(CHAIN)
    net.forward()
    net.blobs["x"].reshape(8, 3, 64, 64)
    with pytest.raises(caffe.CaffeError, match=r"layer 'conv': backward\(\) needs a forward"):
        net.backward()


def test_backward_rejects_layer_without_saved_forward_state(device):
    text = "force_backward: true " + format_inputs(x=(1, 2, 3, 3)) + format_layer("LRN", "x", "y")
    with pytest.raises(caffe.CaffeError, match="needs a forward"):
        make_net(text).backward()


def test_backward_layer_by_layer_sums_gradients_of_branches(device):
    net = make_net(BRANCHES)
    net.forward()
    for _ in range(2):  # The second pass must start from zero again.
        for name in ("sum", "b", "a"):
            net.backward(start=name, end=name)
        assert net.blobs["x"].diff.tolist() == [[5, 5]]


def test_loss_diff_holds_editable_loss_weight(device):
    net = make_net(BRANCHES)
    assert net.blobs["sum"].diff.tolist() == [[1, 1]]
    net.blobs["sum"].diff[...] = [2, 0]
    net.forward()
    assert net.backward()["x"].tolist() == [[10, 0]]
