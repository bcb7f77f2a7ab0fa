"""pycaffe's Net and Blob."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph

from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    make_net,
    parse_net,
    randomize_blobs,
)
from support.paths import GOLDEN_DIRECTORY

PROTOTXT = GOLDEN_DIRECTORY / "formats/current/net.prototxt"
CAFFEMODEL = GOLDEN_DIRECTORY / "formats/current/weights.caffemodel"
CONVOLUTION = "convolution_param { num_output: 16 kernel_size: 3 pad: 1 }"
SMALL_NET = (
    "force_backward: true "
    + format_inputs(x=(1, 16, 4, 5))
    + format_layer("Convolution", "x", "conv", CONVOLUTION)
    + format_layer("ReLU", "conv", "conv", name="relu")
    + format_layer("InnerProduct", "conv", "fc", "inner_product_param { num_output: 3 }")
)


def make_small_net():
    net = make_net(SMALL_NET)
    randomize_blobs([net.blobs["x"], net.params["conv"][0], net.params["fc"][0]])
    return net


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((str(PROTOTXT), str(CAFFEMODEL), caffe.TEST), {}),
        ((PROTOTXT, caffe.TEST), {"weights": CAFFEMODEL}),
        ((PROTOTXT,), {"weights": CAFFEMODEL, "phase": caffe.TEST}),
    ],
)
def test_net_accepts_each_pycaffe_signature(arguments, keywords):
    net = caffe.Net(*arguments, **keywords)
    assert net.params["conv1"][0].data.any()
    assert net.inputs == ["data"]
    assert net.outputs == ["prob"]
    assert list(net.blobs) == ["data", "conv1", "pool1", "fc2", "prob"]
    assert [layer.type for layer in net.layers[:2]] == ["Convolution", "ReLU"]
    assert net.layers[0].blobs == net.params["conv1"]


def test_net_adopts_graph_with_its_settings():
    graph = Graph(parse_net(SMALL_NET), Context(caffe.TEST, caffe.Config()))
    settings = graph.context.cfg
    net = caffe.Net(graph)
    assert net.graph is graph
    assert net.cfg is settings
    assert net.forward()["fc"].shape == (1, 3)


@pytest.mark.parametrize(
    ("state", "expected_blobs"),
    [
        ({}, ["x"]),
        ({"stages": ["deploy"]}, ["x", "b"]),
        ({"stages": ["deploy"], "level": 1}, ["x", "a", "b"]),
    ],
)
def test_net_selects_layers_by_level_and_stages(state, expected_blobs):
    text = (
        format_inputs(x=(1,))
        + format_layer("ReLU", "x", "a", 'include { stage: "deploy" min_level: 1 }')
        + format_layer("ReLU", "x", "b", 'exclude { not_stage: "deploy" }')
    )
    assert list(make_net(text, **state).blobs) == expected_blobs


def test_blob_reports_size_one_for_missing_axes():
    blob = make_net(format_inputs(x=(2, 5))).blobs["x"]
    assert (blob.num, blob.channels, blob.height, blob.width, blob.count) == (2, 5, 1, 1, 10)


def test_blob_arrays_are_writable_contiguous_float32(device):
    net = make_small_net()
    net.forward()
    for blob in (*net.blobs.values(), *get_param_blobs(net)):
        for array in (blob.data, blob.diff):
            assert type(array) is np.ndarray
            assert array.dtype == np.float32
            assert array.shape == blob.shape
            assert array.flags.c_contiguous
            assert array.flags.writeable


def test_blob_reshape_to_smaller_size_keeps_leading_values(device):
    net = make_small_net()
    batch = np.random.default_rng(0).standard_normal((2, 16, 4, 5))
    batch_output = net.forward(x=batch)["fc"].copy()
    net.blobs["x"].reshape(1, 16, 4, 5)
    assert_close(net.forward()["fc"], batch_output[:1])


def test_reshape_propagates_shapes_and_keeps_values_of_equal_size(device):
    net = make_small_net()
    original = net.blobs["x"].data.copy()
    net.blobs["x"].reshape(1, 16, 5, 4)
    net.reshape()
    assert net.blobs["conv"].shape == (1, 16, 5, 4)
    np.testing.assert_array_equal(net.blobs["x"].data.ravel(), original.ravel())


def test_forward_resizes_input_to_array(device):
    assert make_small_net().forward(x=np.zeros((7, 16, 5, 4)))["fc"].shape == (7, 3)


def test_forward_rejects_array_of_other_rank_and_size():
    with pytest.raises(caffe.CaffeError, match=r"but the array has shape \(5,\)"):
        make_small_net().forward(x=np.zeros(5))


def test_forward_uses_edited_weights(device):
    net = make_small_net()
    original = net.forward()["fc"].copy()
    net.params["conv"][0].data[...] *= 2
    assert_close(net.forward()["fc"], 2 * original)


def test_forward_in_pieces_equals_complete_pass(device):
    net = make_small_net()
    expected = net.forward()["fc"].copy()
    assert net.forward(end="conv")["conv"].min() < 0  # The ReLU must not be fused here.
    assert_close(net.forward(start="relu")["fc"], expected)


def test_backward_in_pieces_equals_complete_pass(device):
    net = make_small_net()
    net.forward()
    expected = net.backward(fc=np.ones((1, 3)))["x"].copy()
    conv_diff = net.backward(end="fc", fc=np.ones((1, 3)))["conv"].copy()
    assert_close(net.backward(start="relu", conv=conv_diff)["x"], expected)


def test_forward_backward_all_pads_last_batch_and_drops_padding():
    text = format_inputs(x=(2, 1)) + format_layer("Power", "x", "y", "power_param { scale: 3 }")
    net = make_net("force_backward: true " + text)
    rows = np.arange(5.0).reshape(5, 1)
    outputs, gradients = net.forward_backward_all(x=rows, y=-rows)
    assert_close(outputs["y"], 3 * rows)
    assert_close(gradients["x"], -3 * rows)


def test_host_views_stay_live_across_cpu_passes():
    net = make_small_net()
    weights = net.params["conv"][0].data[:]
    image = net.blobs["x"].data[0]
    output = net.blobs["conv"].data
    net.forward()
    original = output.copy()
    assert original.any()
    weights *= 2
    image *= 3
    net.forward()
    assert_close(output, 6 * original)
    weights /= 2
    del weights  # The edit must count although the view is dead before the pass.
    net.forward()
    assert_close(output, 3 * original)


def test_weights_without_host_view_keep_their_version():
    net = make_small_net()
    net.forward()
    version = net.params["conv"][0].values.version
    net.forward()
    assert net.params["conv"][0].values.version == version
