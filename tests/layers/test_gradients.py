"""Every differentiable layer type's backward pass, compared with finite differences."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.runtime.registry import list_layer_types

from support.gradient_cases import CASES
from support.nets import format_inputs, format_layer, get_param_blobs, make_net, randomize_blobs

STEP = 1e-2
ELEMENTS_PER_BLOB = 25
UNCHECKED_TYPES = {
    "Accuracy",
    "ArgMax",
    "BoxAnnotatorOHEM",
    "DummyData",
    "FrcnnProposal",
    "Input",
    "Module",
    "Proposal",
    "Python",
    "Silence",
    "Threshold",
}


def make_case_net(layer_type, bottoms, settings, rng):
    """Return a net of one layer, with its inputs x0, x1, ... filled."""
    shapes = {
        f"x{index}": bottom if isinstance(bottom, tuple) else np.shape(bottom)
        for index, bottom in enumerate(bottoms)
    }
    tops = "y z" if layer_type in ("Split", "Slice") else "y"
    text = format_inputs(**shapes) + format_layer(layer_type, " ".join(shapes), tops, settings)
    net = make_net(f"force_backward: true {text}")
    spacing = 0.1 if layer_type.endswith("Pooling") else 0.05
    for index, bottom in enumerate(bottoms):
        blob = net.blobs[f"x{index}"]
        if isinstance(bottom, tuple):
            # The values are more than STEP from 0 and from each other, where max is not smooth.
            levels = rng.permutation(blob.count) - blob.count // 2 + 0.25 * (index + 1)
            blob.data[...] = spacing * levels.reshape(blob.shape)
        else:
            blob.data[...] = bottom
    return net


def compute_objective(net, top_weights):
    caffe.set_random_seed(7)  # Dropout must draw the same mask each time.
    return sum(float((top * top_weights[name]).sum()) for name, top in net.forward().items())


def estimate_derivative(net, top_weights, blob, index):
    original = blob.data.flat[index]
    blob.data.flat[index] = original + STEP
    upper = compute_objective(net, top_weights)
    blob.data.flat[index] = original - STEP
    lower = compute_objective(net, top_weights)
    blob.data.flat[index] = original
    return (upper - lower) / (2 * STEP)


def test_cases_cover_every_differentiable_layer_type():
    builtin_types = {name for name in list_layer_types() if "." not in name}
    assert {layer_type for layer_type, _, _ in CASES} == builtin_types - UNCHECKED_TYPES


@pytest.mark.parametrize(
    ("layer_type", "bottoms", "settings"), CASES, ids=[case[0] for case in CASES]
)
def test_backward_matches_finite_differences(device, layer_type, bottoms, settings):
    rng = np.random.default_rng(1)
    net = make_case_net(layer_type, bottoms, settings, rng)
    params = [] if layer_type == "BatchNorm" else get_param_blobs(net)
    randomize_blobs(params)
    top_weights = {name: rng.standard_normal(net.blobs[name].shape) for name in net.outputs}
    if "Loss" in layer_type:
        top_weights = {"y": np.float64(1)}
    compute_objective(net, top_weights)
    net.backward(**top_weights)

    checked_bottoms = [
        net.blobs[f"x{index}"]
        for index, bottom in enumerate(bottoms)
        if not isinstance(bottom, list)
    ]
    for blob in checked_bottoms + params:
        gradient = blob.diff.copy().ravel()
        assert gradient.any()
        tolerance = 3e-3 * float(abs(gradient).max())
        for index in rng.permutation(blob.count)[:ELEMENTS_PER_BLOB]:
            estimate = estimate_derivative(net, top_weights, blob, index)
            assert gradient[index] == pytest.approx(estimate, abs=tolerance)
