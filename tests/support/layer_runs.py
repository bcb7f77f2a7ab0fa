"""Helpers that run single layers on arrays, and inputs that the layer tests share."""

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import (
    format_inputs,
    format_layer,
    format_python_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)

IMAGE_SHAPE = (2, 4, 5, 6)

GT_BOXES = np.float32([[20, 20, 55, 55, 1], [60, 50, 105, 90, 2]])
IM_INFO = [[128, 128, 1]]


def run_forward(layers_text, phase=caffe.TRAIN, **inputs):
    """Return a net with force_backward, after a forward pass on the arrays `inputs`."""
    arrays = {name: np.array(values) for name, values in inputs.items()}
    input_text = format_inputs(**{name: array.shape for name, array in arrays.items()})
    net = make_net(f"force_backward: true {input_text}{layers_text}", phase)
    net.forward(**arrays)
    return net


def run_layer(layer_type, settings="", tops="y", **bottoms):
    """Run one layer forward and backward on the arrays `bottoms`, and return the net's blobs."""
    net = run_forward(format_layer(layer_type, " ".join(bottoms), tops, settings), **bottoms)
    net.backward()
    return net.blobs


def make_random_layer_net(layer_type, settings="", bottom_count=1):
    """Return a net of the layer "y", with random params and random bottoms x0, x1, ..."""
    names = [f"x{index}" for index in range(bottom_count)]
    text = format_inputs(**dict.fromkeys(names, IMAGE_SHAPE))
    net = make_net(text + format_layer(layer_type, " ".join(names), "y", settings))
    randomize_blobs([*(net.blobs[name] for name in names), *get_param_blobs(net)])
    return net


def assert_layer_rejected(layer_type, settings, message, bottom_count=1):
    """Assert that building or running the layer raises an error that names it and `message`."""
    with pytest.raises(caffe.CaffeError, match=f"layer 'y': .*{message}"):
        make_random_layer_net(layer_type, settings, bottom_count).forward()


def format_roi_sampler(class_count):
    """Return a ProposalTargetLayer over the blobs `proposals` and `gt_boxes`."""
    return format_python_layer(
        "rpn.proposal_target_layer.ProposalTargetLayer",
        "proposals gt_boxes",
        "rois labels targets inside outside",
        f"num_classes: {class_count}",
    )


def make_train_config(**settings):
    """Return the default Config with the TRAIN keys in `settings` replaced."""
    cfg = caffe.Config()
    cfg.update({f"TRAIN.{key}": value for key, value in settings.items()})
    return cfg


def assert_devices_sample_alike(text, cfg, cuda, **inputs):
    """Assert that two passes of a sampling net give the same outputs on the CPU and on `cuda`."""
    cpu_net = make_net(text, cfg=cfg, seed=5)
    gpu_net = make_net(text, cfg=cfg, seed=5, device=cuda)
    for _ in range(2):
        actual = gpu_net.forward(**inputs)
        for name, expected in cpu_net.forward(**inputs).items():
            np.testing.assert_allclose(actual[name], expected, atol=1e-6)
