"""`check_gradients` accepts correct gradients, even at kinks, and rejects wrong ones."""

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import format_inputs, format_layer, format_python_layer
from support.user_code import DOUBLE_LAYER_SOURCE

SHAPE = (1, 2, 6, 6)
IDENTITY = """
import caffe
import numpy as np

class Identity(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = {forward}

    def backward(self, top, propagate_down, bottom):
        diff = top[0].diff.copy()
        {edit}
        bottom[0].diff[...] = diff
"""
CONVOLUTION = """layer {
  name: "conv" type: "Convolution" bottom: "y" top: "z"
  convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "msra" } }
}"""
BATCH_NORM = 'layer { name: "norm" type: "BatchNorm" bottom: "z" top: "z" }'
RELU_AND_POOLING = """
layer { name: "relu" type: "ReLU" bottom: "z" top: "z" }
layer {
  name: "pool" type: "Pooling" bottom: "z" top: "p" pooling_param { kernel_size: 2 stride: 2 }
}
"""
LOSS = """
layer {
  name: "fc" type: "InnerProduct" bottom: "p" top: "scores"
  inner_product_param { num_output: 3 weight_filler { type: "xavier" } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
"""

KINKS = format_layer("AbsVal", "y", "z")


@pytest.fixture
def check_identity(write_file):
    def check_net(values, layers="", edit="pass", forward="bottom[0].data", **options):
        """Check an Identity layer whose backward runs `edit`, followed by `layers`."""
        write_file("identity.py", IDENTITY.format(edit=edit, forward=forward))
        identity = format_python_layer("identity.Identity", "x", "y")
        text = format_inputs(x=SHAPE, label=(1,)) + identity + layers
        return caffe.check_gradients(
            write_file("net.prototxt", text), {"x": values}, fixed={"label": [1]}, **options
        )

    return check_net


def draw_normal():
    return np.random.default_rng(0).standard_normal(SHAPE)


@pytest.mark.parametrize("values", [draw_normal(), draw_normal().round()], ids=["normal", "ties"])
def test_check_gradients_accepts_relu_and_max_pooling(check_identity, values):
    errors = check_identity(values, CONVOLUTION + RELU_AND_POOLING + LOSS)
    assert len(errors) == 5
    assert max(errors.values()) <= 3e-3


def test_check_gradients_accepts_bias_whose_gradient_is_only_rounding(check_identity):
    assert (
        check_identity(draw_normal(), CONVOLUTION + BATCH_NORM, samples=2)["param 1 of 'conv'"]
        <= 3e-3
    )


@pytest.mark.parametrize(
    ("edit", "element"),
    [
        ("diff *= 1.02", ""),
        ("diff *= -1", ""),
        ("diff *= 0", ""),
        ("diff[0, 1, 3, 4] += 0.05 * abs(diff).max()", r"\(0, 1, 3, 4\)"),
        ("diff[0, 0, 5, 2] = np.nan", r"\(0, 0, 5, 2\)"),
    ],
)
def test_check_gradients_rejects_wrong_gradient(check_identity, edit, element):
    with pytest.raises(caffe.CaffeError, match=rf"gradients:\n  input 'x' at {element}.*\nIf"):
        check_identity(draw_normal(), KINKS, edit, samples=4)


def test_check_gradients_rejects_random_forward(check_identity):
    with pytest.raises(caffe.CaffeError, match="different results for equal inputs"):
        check_identity(draw_normal(), forward="bottom[0].data + np.random.random(bottom[0].shape)")


def test_check_gradients_names_clipped_loss_as_cause(check_identity):
    with pytest.raises(caffe.CaffeError, match="layer 'loss': the scores differ by more than 80"):
        check_identity(draw_normal() * 1e4, LOSS.replace('"p"', '"y"'), samples=1)


def check_net_with_dropout(write_file, layer_source):
    write_file("custom.py", layer_source)
    filters = 'convolution_param { num_output: 3 kernel_size: 1 weight_filler { type: "xavier" } }'
    text = (
        format_inputs(x=(1, 3, 2, 2), label=(1, 1, 2, 2))
        + format_python_layer("custom.Double", "x", "y")
        + format_layer("Convolution", "y", "z", filters)
        + format_layer("Dropout", "z", "z", name="drop")
        + format_layer("SoftmaxWithLoss", "z label", "loss")
    )
    labels = [[[[0, 2], [1, 1]]]]
    return caffe.check_gradients(write_file("net.prototxt", text), fixed={"label": labels})


def test_check_gradients_covers_free_inputs_and_weights_despite_dropout(device, write_file):
    errors = check_net_with_dropout(write_file, DOUBLE_LAYER_SOURCE)
    assert list(errors) == ["input 'x'", "param 0 of 'z'", "param 1 of 'z'"]


def test_check_gradients_names_only_blob_below_wrong_layer(device, write_file):
    message = r"gradients:\n  input 'x' at .*finite differences give \S+\nIf"
    with pytest.raises(caffe.CaffeError, match=message):
        check_net_with_dropout(write_file, DOUBLE_LAYER_SOURCE.replace("2 * top", "2.02 * top"))
