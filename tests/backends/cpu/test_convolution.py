"""Winograd and im2col convolution, against direct computations in float64."""

import numpy as np
import pytest
from scipy.signal import convolve, correlate

from caffe_lite.backends import get_cpu_ops

from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)


def make_random_convolution(shape, settings):
    layer = format_layer("Convolution", "x", "y", f"convolution_param {{ {settings} }}")
    net = make_net(f"force_backward: true {format_inputs(x=shape)} {layer}")
    randomize_blobs([net.blobs["x"], *get_param_blobs(net)])
    return net


@pytest.mark.with_fallback
@pytest.mark.parametrize(
    ("shape", "filter_count", "pad_h", "pad_w"),
    [
        ((1, 16, 4, 4), 16, 1, 1),
        ((2, 19, 7, 10), 33, 1, 1),
        ((1, 32, 3, 9), 16, 0, 2),
        ((1, 17, 1, 1), 20, 1, 1),
        ((1, 16, 110, 101), 16, 1, 0),  # several blocks of tiles, forward and backward
        ((3, 3, 40, 37), 5, 1, 1),
    ],
)
def test_3x3_convolution_matches_scipy(device, shape, filter_count, pad_h, pad_w):
    settings = f"num_output: {filter_count} kernel_size: 3 pad_h: {pad_h} pad_w: {pad_w}"
    net = make_random_convolution(shape, settings)
    y = net.forward()["y"].copy()
    dy = np.random.default_rng(1).standard_normal(y.shape)
    net.backward(y=dy)
    net.backward(y=dy)  # The parameters' gradients accumulate.

    filters, bias = (blob.data.astype(np.float64) for blob in net.params["y"])
    padding = [(0, 0), (0, 0), (pad_h, pad_h), (pad_w, pad_w)]
    x = np.pad(net.blobs["x"].data.astype(np.float64), padding)
    filter_indices = [[k] for k in range(filter_count)]
    expected_y = np.concatenate([correlate(x, filters[k], "valid") for k in filter_indices], axis=1)
    expected_dw = np.concatenate([correlate(x, dy[:, k], "valid") for k in filter_indices])
    padded_dx = sum(convolve(dy[:, k], filters[k]) for k in filter_indices)
    expected_dx = padded_dx[..., pad_h : pad_h + shape[2], pad_w : pad_w + shape[3]]
    assert_close(y, expected_y + bias[:, None, None])
    assert_close(net.params["y"][0].diff, 2 * expected_dw)
    assert_close(net.params["y"][1].diff, 2 * dy.sum((0, 2, 3)))
    assert_close(net.blobs["x"].diff, expected_dx)


def test_wide_layers_match_cuda_backend(cuda, monkeypatch):
    """At these sizes the CPU divides each Winograd stage among threads, and tiles its GEMMs."""
    monkeypatch.setattr(cuda, "backward_block_size", 1 << 23)
    settings = "convolution_param { num_output: 256 kernel_size: 3 pad: 1 }"
    text = (
        "force_backward: true "
        + format_inputs(x=(1, 128, 101, 104), rows=(40, 2100))
        + format_layer("Convolution", "x", "conv", settings)
        + format_layer("ReLU", "conv", "conv", name="relu")
        + format_layer("InnerProduct", "rows", "fc", "inner_product_param { num_output: 600 }")
    )
    cpu_net = make_net(text)
    gpu_net = make_net(text, device=cuda)
    for net in (cpu_net, gpu_net):
        randomize_blobs([net.blobs["x"], net.blobs["rows"], *get_param_blobs(net)])
        net.forward()
    # Near zero, rounding decides whether a ReLU is active, so the gradient there is zero.
    activations = cpu_net.blobs["conv"].data
    top_gradients = {"conv": activations * (activations > 1), "fc": cpu_net.blobs["fc"].data}
    for net in (cpu_net, gpu_net):
        net.backward(**top_gradients)
        net.backward(**top_gradients)
    cpu_blobs = [*cpu_net.blobs.values(), *get_param_blobs(cpu_net)]
    gpu_blobs = [*gpu_net.blobs.values(), *get_param_blobs(gpu_net)]
    for cpu_blob, gpu_blob in zip(cpu_blobs, gpu_blobs):
        assert_close(cpu_blob.data, gpu_blob.data)
        assert_close(cpu_blob.diff, gpu_blob.diff)


def extract_windows(x, kernel_size, stride, pad, dilation):
    """Return the windows of the (N, C, H, W) x as (N, C, OH, OW, kernel_size, kernel_size)."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    extent = dilation * (kernel_size - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (extent, extent), axis=(2, 3))
    return windows[:, :, ::stride, ::stride, ::dilation, ::dilation]


@pytest.mark.parametrize("seed", range(40))
def test_cpu_convolution_matches_einsum_for_random_geometry(seed, monkeypatch):
    """The channel counts are near vector and panel widths, and the inputs dense to very sparse."""
    rng = np.random.default_rng(seed)
    kernel_size, stride = [(3, 1), (3, 1), (1, 1), (1, 2), (3, 2), (5, 2), (2, 1)][seed % 7]
    group_count = rng.choice([1, 1, 1, 2])
    dilation = rng.choice([1, 2, 3])
    pad = rng.choice([0, 1, 4])
    group_inputs, group_outputs = rng.choice([1, 3, 15, 16, 17, 48, 65, 130], 2)
    batch_size = rng.integers(1, 3)
    shape = tuple(map(int, (batch_size, group_count * group_inputs, *rng.integers(13, 24, 2))))
    net = make_random_convolution(
        shape,
        f"num_output: {group_count * group_outputs} kernel_size: {kernel_size} stride: {stride} "
        f"pad: {pad} dilation: {dilation} group: {group_count}",
    )
    density = rng.choice([0.05, 0.3, 1])
    net.blobs["x"].data[...] *= rng.random(shape) < density
    y = net.forward()["y"].copy()
    dy = rng.standard_normal(y.shape) * (rng.random(y.shape) < density)
    dx = net.backward(y=dy)["x"].astype(float)
    filters, bias = net.params["y"]

    def extract_grouped_windows(x):
        windows = extract_windows(x, kernel_size, stride, pad, dilation)
        return windows.reshape(batch_size, group_count, group_inputs, *windows.shape[2:])

    def convolve_directly(x):
        grouped_filters = filters.data.reshape(group_count, group_outputs, *filters.shape[1:])
        windows = extract_grouped_windows(x)
        grouped_y = np.einsum("ngchwij,gkcij->ngkhw", windows, grouped_filters, optimize=True)
        return grouped_y.reshape(y.shape)

    x = net.blobs["x"].data
    assert_close(y, convolve_directly(x) + bias.data[:, None, None])
    grouped_dy = dy.reshape(batch_size, group_count, group_outputs, *dy.shape[2:])
    dw = np.einsum("ngchwij,ngkhw->gkcij", extract_grouped_windows(x), grouped_dy, optimize=True)
    assert_close(filters.diff, dw.reshape(filters.shape))
    # The backward pass is the adjoint of the forward pass: <dx, v> = <dy, conv(v)> for any v.
    probe = rng.standard_normal(shape)
    adjoint_error = (dx * probe).sum() - (dy * convolve_directly(probe)).sum()
    assert abs(adjoint_error) <= 1e-5 * np.linalg.norm(dx)

    monkeypatch.setattr(get_cpu_ops().thread_pool, "thread_count", 3)
    np.testing.assert_array_equal(net.forward()["y"], y)
