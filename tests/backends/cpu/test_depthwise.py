"""Depthwise convolution, against an ungrouped convolution with diagonal filters."""

import numpy as np
import pytest

from support import fake_driver
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)


def make_convolution_net(shape, group_count, window, device=None):
    settings = f"convolution_param {{ num_output: {shape[1]} group: {group_count} {window} }}"
    text = format_inputs(x=shape) + format_layer("Convolution", "x", "y", settings)
    return make_net(f"force_backward: true {text}", device=device)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 35, 7, 9), "kernel_size: 3 pad: 1"),
        ((1, 16, 9, 8), "kernel_size: 4 stride: 2 pad: 1"),
        ((3, 5, 6, 11), "kernel_size: [2, 3] stride: [1, 3] pad: [0, 4] dilation: [3, 2]"),
        ((1, 17, 1, 1), "kernel_size: 5 pad: 3 stride: 2"),
        ((1, 3, 4, 4), "kernel_size: 1"),
        ((0, 3, 4, 4), "kernel_size: 3"),
    ],
)
def test_depthwise_convolution_matches_diagonal_filters(shape, window):
    depthwise = make_convolution_net(shape, shape[1], window)
    reference = make_convolution_net(shape, 1, window)
    filters, bias = depthwise.params["y"]
    reference_filters, reference_bias = reference.params["y"]
    diagonal = np.diag_indices(shape[1])
    for seed in range(2):  # The second pass has new weights, and accumulates their gradients.
        randomize_blobs([depthwise.blobs["x"], *get_param_blobs(depthwise)], seed)
        reference_filters.data[diagonal] = filters.data[:, 0]
        reference_bias.data[...] = bias.data
        assert_close(depthwise.forward()["y"], reference.forward(x=depthwise.blobs["x"].data)["y"])
        dy = np.random.default_rng(9).standard_normal(depthwise.blobs["y"].shape)
        assert_close(depthwise.backward(y=dy)["x"], reference.backward(y=dy)["x"])
        assert_close(filters.diff[:, 0], reference_filters.diff[diagonal])


@pytest.mark.with_fallback
def test_gpu_call_count_is_independent_of_group_count(cuda):
    def count_device_calls(group_count):
        net = make_convolution_net((1, group_count, 4, 4), group_count, "kernel_size: 3", cuda)
        net.forward()
        net.backward()
        with fake_driver.count_calls() as calls:
            net.forward()
            net.backward()
        return sum(calls.values()) - calls["allocate"]

    assert count_device_calls(32) == count_device_calls(8)
