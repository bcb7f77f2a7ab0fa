"""tf32 and bf16: which arrays are rounded, and how the precision is selected."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.proto.weights import read_weights
from caffe_lite.runtime import defaults
from caffe_lite.structures.boxes import compute_ious

from support.detectors import create_tiny_trainer
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY

CONVOLUTION = "convolution_param { num_output: 16 kernel_size: 3 pad: 1 }"


def list_bf16_blobs(net):
    return {name for name, blob in net.blobs.items() if blob.gpu_data.dtype != np.float32}


def test_only_hidden_activations_are_bf16(open_cuda, shapes_directory, tmp_path):
    ops = open_cuda("bf16")
    hidden = {"conv1", "conv2", "pool2", "conv3", "pool3", "conv4", "conv5", "rpn/output"}
    hidden |= {"pool5", "fc6", "fc7"}
    for name, phase in (("test", caffe.TEST), ("train", caffe.TRAIN)):
        net = caffe.Net(TINY_MODEL_DIRECTORY / f"{name}.prototxt", phase, device=ops)
        assert list_bf16_blobs(net) == hidden
        assert all(
            blob.gpu_data.dtype == blob.gpu_diff.dtype == "f4" for blob in get_param_blobs(net)
        )
        assert all(blob.data.dtype == blob.diff.dtype == "f4" for blob in net.blobs.values())


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 5e-3), ("bf16", 3e-2)])
def test_detections_are_close_to_cpu(open_cuda, precision, tolerance, shapes_directory):
    # Fixed weights: those of a fresh_net run vary with the machine, and with them which RoIs tie.
    weights_path = REPOSITORY_ROOT / "tests/stored/v3/tiny_trained.caffemodel"
    prototxt = TINY_MODEL_DIRECTORY / "test.prototxt"
    for image in sorted(shapes_directory.glob("JPEGImages/00021[0-3]*")):
        expected, actual = (
            sorted(caffe.Detector(prototxt, weights_path, device=ops).detect(image, 0.8))
            for ops in (get_cpu_ops(), open_cuda(precision))
        )
        assert expected
        assert [detection.label for detection in actual] == [
            detection.label for detection in expected
        ]
        # Rounding may let a neighboring RoI win, so boxes are compared by IoU.
        boxes = (
            np.array([detection.box for detection in detections])
            for detections in (expected, actual)
        )
        assert compute_ious(*boxes).max(1).min() > 0.7
        assert_close(
            [detection.score for detection in actual],
            [detection.score for detection in expected],
            tolerance,
        )


def test_bf16_training_keeps_small_steps_and_refreshes_weight_copies(
    open_cuda, shapes_directory, trained_weights, tmp_path
):
    ops = open_cuda("bf16")
    weights = read_weights(trained_weights)
    solver = create_tiny_trainer(
        shapes_directory, tmp_path, "TRAIN.SCALES", "[96]", weights=weights, device=ops
    ).solver
    solver.param.base_lr = 1e-5
    initial_weights = solver.net.params["fc7"][0].data.copy()
    solver.step(8)
    steps = np.abs(solver.net.params["fc7"][0].values.read_host() - initial_weights)
    # Which units are dead, and so have no gradient, depends on rounding during training.
    has_gradient = solver.net.params["fc7"][0].gradients.read_host() != 0
    is_small = (steps > 0) & (steps < np.abs(initial_weights) / 1024)  # bf16 would lose these.
    assert is_small[has_gradient].mean() > 0.5

    solver.param.base_lr = 1e-2
    solver.step(3)
    fresh_net = create_tiny_trainer(
        shapes_directory, tmp_path, "TRAIN.SCALES", "[96]", device=ops
    ).solver.net
    fresh_net.copy_from(solver.net.get_weights())
    fresh_net.context.pass_index = solver.net.context.pass_index
    assert fresh_net.forward() == solver.net.forward()


@pytest.mark.parametrize(
    ("scale", "bf16_blobs"), [("param { lr_mult: 0 }", {"a", "b", "sum"}), ("", {"b", "sum"})]
)
def test_residual_block_in_bf16_is_close_to_cpu(open_cuda, scale, bf16_blobs):
    text = format_inputs(x=(1, 16, 6, 7)) + format_layer("Convolution", "x", "a", CONVOLUTION)
    text += format_layer(
        "BatchNorm", "a", "a", "batch_norm_param { use_global_stats: true eps: 1 }", "bn"
    )
    text += format_layer("Scale", "a", "a", scale, "scale")
    text += format_layer("Convolution", "a", "b", CONVOLUTION)
    text += format_layer("Eltwise", "a b", "sum")
    text += format_layer("Convolution", "sum", "y", CONVOLUTION)
    text += format_layer(
        "Eltwise", "y y", "loss", "eltwise_param { operation: PROD } loss_weight: 1"
    )
    nets = [make_net(text, device=ops) for ops in (get_cpu_ops(), open_cuda("bf16"))]
    for net in nets:
        randomize_blobs([net.blobs["x"], *(net.params[name][0] for name in "aby")], scale=0.1)
        net.forward()
        net.backward()
    assert list_bf16_blobs(nets[1]) == bf16_blobs
    for expected, actual in zip(*([*net.blobs.values(), *get_param_blobs(net)] for net in nets)):
        assert_close(actual.data, expected.data, 2e-2)
        assert_close(actual.diff, expected.diff, 2e-2)


def test_nets_follow_set_precision(open_cuda, monkeypatch):
    monkeypatch.setattr(defaults, "get_gpu_ops", lambda device_id, precision: open_cuda(precision))
    text = format_inputs(x=(1, 16, 4, 4)) + format_layer("Convolution", "x", "c", CONVOLUTION)
    net = make_net(text + format_layer("Convolution", "c", "y", CONVOLUTION))
    randomize_blobs([net.blobs["x"], *get_param_blobs(net)])
    expected = net.forward()["y"].copy()
    caffe.set_precision("bf16")
    np.testing.assert_array_equal(net.forward()["y"], expected)  # Still on the CPU.
    caffe.set_mode_gpu()
    assert 1e-4 < np.abs(net.forward()["y"] - expected).max() / np.abs(expected).max() < 2e-2
    net.blobs["c"].data[...] = 0.5
    assert net.blobs["c"].gpu_data.get().astype(float).mean() == 0.5
    caffe.set_precision("fp32")
    assert_close(net.forward()["y"], expected)
    with pytest.raises(caffe.CaffeError, match="one of fp32, tf32, bf16, not 'fp16'"):
        caffe.set_precision("fp16")


def test_set_mode_gpu_alone_gives_fp32(open_cuda, monkeypatch):
    monkeypatch.setattr(defaults, "get_gpu_ops", lambda device_id, precision: open_cuda(precision))
    caffe.set_mode_gpu()
    assert make_net(format_inputs(x=(1,))).context.ops.precision == "fp32"
