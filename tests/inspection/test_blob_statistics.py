"""The statistics of blobs and gradients on one image."""

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.proto.weights import read_weights, write_weights

from support.inspection import (
    SMALL_SETTINGS,
    SQRT_LAYER_SOURCE,
    assert_statistics_match,
    format_1x1_convolution,
    format_sqrt_net,
    index_blobs,
    inspect_image,
    write_prototxt,
)
from support.nets import format_inputs, format_layer, get_param_blobs, randomize_blobs
from support.paths import TINY_MODEL_DIRECTORY


def test_collect_statistics_sums_consumers_and_separates_in_place_values(
    image_path, device, tmp_path
):
    text = format_inputs(data=(1, 3, 6, 5), label=(1, 1, 6, 5))
    text += format_1x1_convolution("data", "a", 4)
    text += format_layer("ReLU", "a", "a", name="relu")
    text += format_1x1_convolution("a", "b")
    text += format_1x1_convolution("a", "c", layer_fields="param { lr_mult: 0 }")
    text += format_layer("Eltwise", "b c", "d")
    text += format_layer("SoftmaxWithLoss", "d label", "loss")
    prototxt = write_prototxt(tmp_path, text)
    net = caffe.Net(prototxt, caffe.TRAIN, device=get_cpu_ops())
    randomize_blobs(get_param_blobs(net), scale=0.1)
    net.save(tmp_path / "weights")
    report = inspect_image(prototxt, image_path, device=device, weights_path=tmp_path / "weights")
    blobs = index_blobs(report)

    image = cv2.resize(cv2.imread(str(image_path)).astype(np.float32), (5, 6))
    net.forward(data=(image - caffe.cfg.PIXEL_MEANS).transpose(2, 0, 1)[None])
    assert_statistics_match(blobs["a", "relu"], net.blobs["a"].data)
    for last_backward_layer, writing_layer in (("b", "relu"), ("a", "a")):
        net.backward(end=last_backward_layer)
        expected_norm = np.linalg.norm(net.blobs["a"].diff)
        assert blobs["a", writing_layer]["gradient_norm"] == pytest.approx(expected_norm, rel=1e-4)
    assert blobs["a", "relu"]["gradient_norm"] > blobs["a", "a"]["gradient_norm"]
    assert blobs["data", None]["gradient_norm"] is None
    has_gradient = [param["gradient_norm"] is not None for param in report["params"]]
    assert has_gradient == [True, True, True, True, False, True]


@pytest.mark.parametrize(
    ("net_name", "layer_name", "value", "key"),
    [
        ("test", "conv3", np.nan, "nans"),
        ("train", "rpn_bbox_pred", np.nan, "nans"),
        ("train", "fc7", np.inf, "infinities"),
    ],
)
def test_collect_statistics_names_layer_with_non_finite_bias(
    image_path, snapshot_path, device, tmp_path, net_name, layer_name, value, key
):
    weights = read_weights(snapshot_path)
    layer = next(layer for layer in weights.layers if layer.name == layer_name)
    bias = layer.blobs[1].copy()
    bias[:2] = value
    layer.blobs[1] = bias
    write_weights(tmp_path / "weights", weights)
    report = inspect_image(
        TINY_MODEL_DIRECTORY / f"{net_name}.prototxt",
        image_path,
        device=device,
        settings=UserSettings(overrides=SMALL_SETTINGS),
        weights_path=tmp_path / "weights",
    )
    assert report["first_bad"]["layer"] == layer_name
    assert "weights are not finite" in report["first_bad"]["message"]
    statistics = index_blobs(report)[layer_name, layer_name]
    assert statistics[key] == 2 / len(bias)
    assert np.isfinite([statistics["min"], statistics["max"], statistics["mean"]]).all()


def test_collect_statistics_names_first_non_finite_gradient(image_path, write_file, tmp_path):
    write_file("custom.py", SQRT_LAYER_SOURCE)
    # The convolution's weights are zero, and the square root's gradient at 0 is infinite.
    prototxt = write_prototxt(tmp_path, format_sqrt_net())
    report = inspect_image(prototxt, image_path, import_layers=True)
    assert report["first_bad"]["name"] == "a"
    assert report["first_bad"]["is_gradient"]
    assert index_blobs(report)["a", "a"]["gradient_norm"] == "inf"
