"""CropAndResize, compared with its definition and with values from PyTorch's grid_sample."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cpu import threads
from caffe_lite.proto.model_info import ModelInfo

from support.layer_runs import format_roi_sampler, run_forward
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    list_captured_passes,
    make_net,
    randomize_blobs,
)

STRIDE = 4
ROIS = [
    [0, 0, 0, 32, 24],  # Exactly the 7 x 9 map
    [1, 5.5, 3.25, 21, 9.5],
    [1, -9, -6, 12, 40],  # Partly outside
    [0, 30, 20, 30, 20],  # One point
    [0, 50, 50, 70, 70],  # Entirely outside
    [1, 20, 9, 8, 3],  # Negative size
    [1, 0.7, 24, 32, 24],  # Along the bottom edge
    [0, -1, 1.1, 33, 24],  # Slightly beyond both vertical edges
]
INPUTS = format_inputs(x=(1, 3, 14, 14), rois=(2, 5), labels=(2,))


def format_crop(height, width, bottoms="x rois", extra_fields=""):
    settings = f"crop_and_resize_param {{ crop_h: {height} crop_w: {width} spatial_scale: 0.25 }}"
    return format_layer("CropAndResize", bottoms, "y", f"{settings} {extra_fields}")


def compute_sample_positions(start, end, count):
    return (np.linspace(start, end, count) if count > 1 else np.array([(start + end) / 2])) / STRIDE


def compute_reference_crop(x, roi, height, width):
    image_index, x1, y1, x2, y2 = roi
    rows = compute_sample_positions(y1, y2, height)
    columns = compute_sample_positions(x1, x2, width)
    grid = np.meshgrid(rows, columns, indexing="ij")
    return [map_coordinates(plane, grid, order=1) for plane in x[image_index]]


def make_trainable_net(input_text, ops, crop_fields=""):
    """Return a classifier in which both bottoms of the crop come from learnable layers."""
    text = (
        input_text
        + format_layer(
            "Convolution", "x", "conv", "convolution_param { num_output: 8 kernel_size: 1 }"
        )
        + format_layer("InnerProduct", "rois", "refined", "inner_product_param { num_output: 5 }")
        + format_crop(4, 4, "conv refined", crop_fields)
        + format_layer("Pooling", "y", "pool", "pooling_param { kernel_size: 2 stride: 2 }")
        + format_layer("InnerProduct", "pool", "fc", "inner_product_param { num_output: 2 }")
        + format_layer("SoftmaxWithLoss", "fc labels", "loss")
    )
    net = make_net(text, device=ops, seed=0)
    randomize_blobs([net.blobs["x"], *net.params["conv"], *net.params["fc"]], scale=0.3)
    net.params["refined"][0].data[...] = np.eye(5)
    return net


@pytest.mark.parametrize(("height", "width"), [(14, 14), (1, 3), (2, 1)])
@pytest.mark.parametrize("shape", [(2, 8, 7, 9), (2, 3, 1, 1)])
def test_forward_samples_bilinearly_with_zeros_outside(device, shape, height, width):
    x = np.random.default_rng(0).standard_normal(shape)
    net = run_forward(format_crop(height, width), x=x, rois=np.reshape(ROIS, (-1, 5, 1, 1)))
    expected = [compute_reference_crop(x, roi, height, width) for roi in ROIS]
    assert_close(net.blobs["y"].data, expected)


def test_values_and_roi_gradient_match_pytorch(device):
    x = np.sin(np.arange(126.0)).reshape(2, 1, 7, 9)
    net = run_forward(format_crop(2, 3), x=x, rois=ROIS[1:2])
    expected = [-0.4778831, -0.1264249, 0.5818329, 0.2645438, 0.0074335, -0.2769015]
    assert_close(net.blobs["y"].data.ravel(), expected)
    roi_gradient = net.backward(y=np.arange(6).reshape(1, 1, 2, 3))["rois"]
    assert_close(roi_gradient, [[0, -0.016816, 0.8391165, 0.0214759, 0.3041378]])


def test_roi_gradient_on_map_edge_uses_interior_derivative(device):
    ramp = np.add.outer(3 * np.arange(7), np.arange(9))
    net = run_forward(format_crop(2, 2), x=ramp[None, None], rois=ROIS[:1])
    assert_close(net.backward(y=np.ones((1, 1, 2, 2)))["rois"], [[0, 0.5, 1.5, 0.5, 1.5]])


def test_gradients_do_not_depend_on_thread_count(monkeypatch):
    monkeypatch.setattr(threads, "MIN_ELEMENTS_PER_THREAD", 1)
    x = np.random.default_rng(0).standard_normal((2, 40, 7, 9))
    gradients = {}
    for thread_count in (1, 3):
        monkeypatch.setattr(get_cpu_ops().thread_pool, "thread_count", thread_count)
        net = run_forward(format_crop(5, 4), x=x, rois=ROIS)
        gradients[thread_count] = net.backward(y=net.blobs["y"].data)
    np.testing.assert_equal(gradients[3], gradients[1])


@pytest.mark.parametrize("propagate_down", [(True, False), (False, True)])
def test_backward_computes_only_requested_gradients(device, propagate_down):
    fields = " ".join(f"propagate_down: {str(flag).lower()}" for flag in propagate_down)
    net = make_trainable_net(INPUTS, device, fields)
    net.forward(rois=np.array([ROIS[0], ROIS[-1]]))
    net.backward()
    assert (net.blobs["conv"].diff.any(), net.blobs["refined"].diff.any()) == propagate_down


def test_rois_stay_float32_when_features_are_bf16(open_cuda):
    net = make_trainable_net(INPUTS, open_cuda("bf16"))
    bf16_blobs = {name for name, blob in net.blobs.items() if blob.values.low_precision}
    assert bf16_blobs == {"conv", "y", "pool"}


def test_padded_and_replayed_gradients_match_cpu(cuda):
    text = format_inputs(x=(1, 3, 14, 14), proposals=(1, 5), gt_boxes=(1, 5))
    text += format_roi_sampler(class_count=2)
    cpu_net = make_trainable_net(text, get_cpu_ops())
    gpu_net = make_trainable_net(text, cuda)
    for seed in range(6):
        corners = np.random.default_rng(seed).uniform(3, 25, (20, 2, 2)).cumsum(1)
        proposals = np.pad(corners.reshape(20, 4), ((0, 0), (1, 0)))
        for net in (cpu_net, gpu_net):
            net.clear_param_diffs()
            net.forward(proposals=proposals, gt_boxes=np.array([[8.5, 8.5, 30, 30, 1]]))
            net.backward()
        crops = gpu_net.blobs["y"]
        assert 2 < crops.num < crops.values.shape[0]
        for actual, expected in zip(get_param_blobs(gpu_net), get_param_blobs(cpu_net)):
            assert_close(actual.diff, expected.diff, 1e-4)
    assert set(list_captured_passes(gpu_net)) == {"forward", "backward"}


def test_record_training_info_describes_geometry():
    info = ModelInfo()
    make_net(INPUTS + format_crop(14, 7)).graph.nodes[0].layer.record_training_info(info)
    assert info.geometry == {"RoI features": ["CropAndResize to 14x7 at scale 0.25"]}


def test_setup_rejects_crop_size_of_zero():
    with pytest.raises(caffe.CaffeError, match="needs a crop_h and a crop_w above 0"):
        make_net(INPUTS + format_crop(14, 0))
