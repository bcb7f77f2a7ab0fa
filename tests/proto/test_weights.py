"""Writing and reading caffemodels, and copying them into a net."""

import math

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.schema import NetParameter
from caffe_lite.proto.weights import read_weights

from support.nets import format_inputs, format_layer, get_param_blobs, make_net, randomize_blobs
from support.paths import GOLDEN_DIRECTORY

PROTOBUF_CONTENT = (GOLDEN_DIRECTORY / "formats/current/weights.caffemodel").read_bytes()
HDF5_CONTENT = (GOLDEN_DIRECTORY / "formats/hdf5/weights.caffemodel.h5").read_bytes()


def format_net(first_num_output=2, second_num_output=2):
    """Return two convolutions. In HDF5, the second's name nests its group in the first's."""
    text = format_inputs(x=(1, 2, 3, 3))
    for name, num_output in (("rpn", first_num_output), ("rpn/3x3", second_num_output)):
        settings = f"convolution_param {{ num_output: {num_output} kernel_size: 3 }}"
        text += format_layer("Convolution", "x", name, settings)
    return text


@pytest.mark.parametrize("file_name", ["w.caffemodel", "w.caffemodel.h5"])
def test_save_and_load_preserve_weights_and_info(device, tmp_path, file_name):
    net = make_net(format_net())
    randomize_blobs(get_param_blobs(net))
    net.info = ModelInfo(["café", "b"], "normalized", [0.0] * 4, [0.1] * 4, {"TEST.NMS": 0.4})
    net.forward()
    net.save(tmp_path / file_name)

    loaded = make_net(format_net(), weights=tmp_path / file_name)
    assert loaded.info == net.info
    for actual, expected in zip(get_param_blobs(loaded), get_param_blobs(net), strict=True):
        np.testing.assert_array_equal(actual.data, expected.data)
    assert [path.name for path in tmp_path.iterdir()] == [file_name]


def test_load_accepts_doubles_and_fields_of_other_forks(tmp_path):
    message = NetParameter()
    layer = message.layer.add(name="rpn", type="Convolution")
    for shape in ((2, 2, 3, 3), (2,)):
        layer.blobs.add(shape={"dim": shape}, double_data=[0.5] * math.prod(shape))
    # In this layer, field 143 (BVLC Caffe's input_param) holds bytes that are no InputParameter.
    fork_layer = b"\xa2\x06\x05" + b"\xfa\x08\x02\xff\xff"
    path = tmp_path / "w.caffemodel"
    path.write_bytes(message.SerializeToString() + fork_layer)
    assert (make_net(format_net(), weights=path).params["rpn"][0].data == 0.5).all()


def test_copy_from_copies_nothing_after_shape_mismatch(tmp_path):
    source = make_net(format_net())
    randomize_blobs(get_param_blobs(source))
    source.save(tmp_path / "w.caffemodel")
    net = make_net(format_net(second_num_output=5))
    with pytest.raises(caffe.CaffeError, match=r"net:3: layer 'rpn/3x3': .*the layer has \(5, 2"):
        net.copy_from(tmp_path / "w.caffemodel")
    assert not net.params["rpn"][0].data.any()


def test_copy_from_compares_with_params_as_user_reshaped_them():
    net = make_net(format_net())
    net.params["rpn"][0].reshape(5, 2, 3, 3)
    net.params["rpn"][1].reshape(5)
    with pytest.raises(caffe.CaffeError, match=r"the layer has \(5, 2"):
        net.copy_from(make_net(format_net()).get_weights())
    wider_weights = make_net(format_net(first_num_output=5)).get_weights()
    assert net.copy_from(wider_weights) == ["rpn", "rpn/3x3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(PROTOBUF_CONTENT[:-9], "truncated", id="truncated protobuf"),
        pytest.param(HDF5_CONTENT[:999], "truncated", id="truncated HDF5"),
        pytest.param(b"<!DOCTYPE html><title>404</title>", "HTML page", id="HTML"),
        pytest.param(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS", id="LFS pointer"),
        pytest.param(format_net().encode(), "text file", id="prototxt"),
        pytest.param(b"", "no layers", id="empty"),
    ],
)
def test_read_weights_identifies_file_that_is_no_caffemodel(tmp_path, content, message):
    path = tmp_path / "w.caffemodel"
    path.write_bytes(content)
    with pytest.raises(caffe.CaffeError, match=f": .*{message}"):
        read_weights(path)
