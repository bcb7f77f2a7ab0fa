"""The inputs, outputs and constants of an exported net."""

import numpy as np
import pytest

from caffe_lite.export import to_onnx, trained_net

from support.exports import export_random_net, make_noise
from support.nets import assert_close, format_inputs, format_layer
from support.onnx_models import assert_same_outputs, get_tensor_shapes, load_onnx_model
from support.paths import PY_FASTER_RCNN_ROOT

TRAINED_NETS_DIRECTORY = PY_FASTER_RCNN_ROOT.parent / "trained"
DUMMY_DATA = format_layer(
    "DummyData", "", "d", "dummy_data_param { shape { dim: 2 dim: 3 } data_filler { value: 2 } }"
)


def test_to_onnx_makes_axes_dynamic_only_where_weights_allow():
    text = format_inputs(a=(1, 3, 8, 8), b=(1, 3, 8, 8), c=(1, 3, 4, 4))
    text += format_layer("Eltwise", "a b", "sum")
    text += format_layer("InnerProduct", "c", "f", "inner_product_param { num_output: 2 }")
    _, model = export_random_net(text)
    assert get_tensor_shapes(model.graph.input) == {
        "a": ("a_batch", 3, "a_height", "a_width"),
        "b": ("b_batch", 3, "b_height", "b_width"),
        "c": ("c_batch", 3, 4, 4),
    }
    assert get_tensor_shapes(model.graph.output)["f"] == ("c_batch", 2)


def test_to_onnx_gives_blob_name_to_value_after_in_place_layers():
    text = format_layer("Input", "", "x", "input_param { shape { dim: 2 dim: 3 } }")
    text += format_layer("Sigmoid", "x", "x", name="first")
    text += format_layer("Dropout", "x", "y")
    text += format_layer("Scale", "y", "y", name="second")
    text += format_layer("ReLU", "y", "y", name="third")
    text += format_layer("Split", "y", "z unused")
    text += format_layer("Silence", "unused", "")
    net, model = export_random_net(text, blobs=["y", "x", "z"])
    actual = load_onnx_model(model)(x=make_noise((2, 3)))
    expected = net.forward(blobs=["x", "y"], x=make_noise((2, 3)))
    assert list(actual) == ["z", "y", "blob_x"]
    for name, values in actual.items():
        assert_close(values, expected[name.removeprefix("blob_")])


def test_to_onnx_stores_shared_weights_once():
    settings = 'param { name: "w" } inner_product_param { num_output: 30 bias_term: false }'
    text = format_inputs(x=(2, 30))
    text += format_layer("InnerProduct", "x", "y", settings)
    text += format_layer("InnerProduct", "y", "z", settings)
    net, model = export_random_net(text)
    assert [list(tensor.dims) for tensor in model.graph.initializer] == [[30, 30]]
    assert_same_outputs(load_onnx_model(model), net, x=make_noise((2, 30)))


def test_to_onnx_makes_dummy_data_constant_in_net_with_input():
    text = format_inputs(x=(2, 3)) + DUMMY_DATA + format_layer("Eltwise", "x d", "y")
    net, model = export_random_net(text)
    assert_same_outputs(load_onnx_model(model), net, x=make_noise((2, 3)))


def test_to_onnx_makes_dummy_data_input_in_net_without_one():
    _, model = export_random_net(DUMMY_DATA + format_layer("ReLU", "d", "y"))
    data = make_noise((5, 3))
    assert_close(load_onnx_model(model)(d=data)["y"], np.maximum(data, 0))


@pytest.mark.skipif(
    not TRAINED_NETS_DIRECTORY.is_dir(), reason="the trained nets are not beside the checkout"
)
@pytest.mark.parametrize(
    ("name", "shape", "amplitude"),
    [
        ("mtcnn/det1", (2, 3, 41, 30), 1),
        ("mtcnn/det2", (3, 3, 24, 24), 1),
        ("mtcnn/det3", (2, 3, 48, 48), 1),
        ("ultraface/RFB-320", (1, 3, 75, 100), 1),
        ("squeezenet/SqueezeNet_deploy", (2, 3, 70, 93), 100),
    ],
)
def test_to_onnx_matches_third_party_trained_net(name, shape, amplitude):
    weights_path = TRAINED_NETS_DIRECTORY / f"{name.removesuffix('_deploy')}.caffemodel"
    net = trained_net(TRAINED_NETS_DIRECTORY / f"{name}.prototxt", weights_path)
    data = np.random.default_rng(0).uniform(-1, 1, shape) * amplitude
    assert_same_outputs(load_onnx_model(to_onnx(net)), net, **{net.inputs[0]: data})
