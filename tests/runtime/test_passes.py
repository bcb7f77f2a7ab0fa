"""The plan's optimizations change no value and no gradient.

To test more random graphs, run: GRAPHS=2000 pytest tests/runtime/test_passes.py
"""

import math
import os

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.runtime import defaults
from caffe_lite.runtime.passes.receptive_fields import ReceptiveField, infer_receptive_fields

from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)
from support.random_graphs import LayerByLayerReference, RandomGraph

GRAPH_COUNT = int(os.environ.get("GRAPHS", 30))
TOLERANCE = 1e-4
OUT_OF_PLACE_LAYERS = [
    ("Convolution", "convolution_param { num_output: 3 kernel_size: 3 pad: 1 }"),
    ("Convolution", "convolution_param { num_output: 3 kernel_size: 1 } param { lr_mult: 0 }"),
    ("Pooling", "pooling_param { kernel_size: 3 pad: 1 }"),
    ("LRN", ""),
]
IN_PLACE_LAYERS = [
    ("ReLU", ""),
    ("ReLU", ""),
    ("ReLU", "relu_param { negative_slope: -0.5 }"),
    ("Scale", "scale_param { bias_term: true }"),
    ("Softmax", ""),
    ("BatchNorm", "batch_norm_param { eps: 0.5 }"),
]


def draw_weights(net, rng):
    """Return each layer's arrays. BatchNorm's are positive: a mean, a variance and their scale."""
    weights = {}
    for name, blobs in net.params.items():
        if net.layer_dict[name].type == "BatchNorm":
            weights[name] = [rng.uniform(0.5, 1.5, blob.shape) for blob in blobs]
        else:
            weights[name] = [
                rng.standard_normal(blob.shape) / math.sqrt(math.prod(blob.shape[1:]))
                for blob in blobs
            ]
    return weights


def assert_same_weight_gradients(graph, net, reference):
    actual = {}
    expected = {}
    for spec in graph.layers:
        if graph.force_backward or "lr_mult: 0" not in spec.settings:
            for index, blob in enumerate(net.params.get(spec.name, [])):
                actual[spec.name, index] = blob.diff
                expected[spec.name, index] = reference.nets[spec.name].params[spec.name][index].diff
    # A gradient that cancels, such as that of a bias before a BatchNorm, is only rounding noise.
    noise = 1e-5 * max((np.abs(array).max() for array in expected.values()), default=0)
    for key, array in expected.items():
        max_error = noise + TOLERANCE * np.abs(array).max()
        np.testing.assert_allclose(
            actual[key], array, rtol=0, atol=max_error, equal_nan=False, err_msg=str(key)
        )


def compare_with_reference(graph, phase, keep, rng):
    """Run three passes that accumulate gradients, with new inputs, and new weights for the last."""
    inputs = graph.draw_inputs(rng)
    text = graph.format_prototxt({name: array.shape for name, array in inputs.items()})
    net = make_net(text, phase, keep=keep, seed=1)
    reference = LayerByLayerReference(graph, phase, seed=1)
    for has_new_weights in (True, False, True):
        if has_new_weights:
            weights = draw_weights(net, rng)
            for name, arrays in weights.items():
                for blob, array in zip(net.params[name], arrays):
                    blob.data[...] = array
        net.forward(**inputs)
        expected_values = reference.forward(inputs, weights)
        for name in {*net.outputs, *(expected_values if keep is None else keep)}:
            assert_close(net.blobs[name].data, expected_values[name], TOLERANCE)
        if phase == caffe.TRAIN:
            actual_gradient = net.backward()["data"]
            expected_gradient = reference.backward()["data"]
            if graph.force_backward:
                assert_close(actual_gradient, expected_gradient, TOLERANCE)
        inputs = graph.draw_inputs(rng)
    if phase == caffe.TRAIN:
        assert_same_weight_gradients(graph, net, reference)


def check_random_graph(seed):
    graph = RandomGraph(seed)
    phase = caffe.TEST if seed % 3 == 2 else caffe.TRAIN
    two_blobs = graph.rng.sample(sorted({spec.top for spec in graph.layers}), 2)
    keep = [(), two_blobs, (), None][seed % 4]
    try:
        compare_with_reference(graph, phase, keep, np.random.default_rng([seed, 0]))
    except AssertionError:
        # Rounding can move a value across a ReLU's threshold or change an argmax, and with it the
        # gradient. That is rare, whereas a bug in the plan shows with any values.
        print(f"keep={keep}\n{graph.format_prototxt({})}")
        for attempt in (1, 2):
            compare_with_reference(graph, phase, keep, np.random.default_rng([seed, attempt]))


@pytest.mark.parametrize("seed", range(GRAPH_COUNT))
def test_planned_net_equals_layer_by_layer_reference_on_cpu(seed):
    check_random_graph(seed)


@pytest.mark.parametrize("seed", range(GRAPH_COUNT, GRAPH_COUNT + GRAPH_COUNT // 10))
def test_planned_net_equals_layer_by_layer_reference_on_gpu(cuda, seed, monkeypatch):
    monkeypatch.setattr(defaults, "get_gpu_ops", lambda *_: cuda)
    caffe.set_mode_gpu()
    check_random_graph(seed)


def format_random_net(seed, in_place):
    """Return a net whose computation depends only on `seed`, with or without in-place layers."""
    rng = np.random.default_rng(seed)
    text = format_inputs(x=(2, 3, 4, 5), target=(2, 3, 4, 5))
    blobs = ["x"]
    for number in range(12):
        name = f"n{number}"
        index = int(rng.integers(max(len(blobs) - 3, 0), len(blobs)))
        category = ("unary", "in_place", "binary")[rng.integers(3)] if number else "unary"
        if category == "unary":
            layer_type, settings = OUT_OF_PLACE_LAYERS[rng.integers(len(OUT_OF_PLACE_LAYERS))]
            text += format_layer(layer_type, blobs[index], name, settings)
            blobs.append(name)
        elif category == "in_place":
            index = max(index, 1)  # The input must stay intact.
            layer_type, settings = IN_PLACE_LAYERS[rng.integers(len(IN_PLACE_LAYERS))]
            top = blobs[index] if in_place else name
            text += format_layer(layer_type, blobs[index], top, settings, name)
            blobs[index] = top
        else:
            settings = f"eltwise_param {{ operation: {rng.choice(['SUM', 'PROD'])} }}"
            text += format_layer("Eltwise", f"{blobs[index]} {blobs[-1]}", name, settings)
            blobs.append(name)
    text += format_layer("Eltwise", " ".join(blobs[-3:]), "sum")
    return text + format_layer("SmoothL1Loss", "sum target", "loss")


def assert_same_param_diffs(actual_net, expected_net):
    for actual, expected in zip(get_param_blobs(actual_net), get_param_blobs(expected_net)):
        assert_close(actual.diff, expected.diff)


@pytest.mark.parametrize("seed", range(30))
def test_in_place_net_with_shared_memory_equals_out_of_place_net(device, seed):
    reference = make_net(format_random_net(seed, in_place=False))
    optimized = make_net(format_random_net(seed, in_place=True), keep=())
    for net in (reference, optimized):
        randomize_blobs(get_param_blobs(net), scale=0.4)
        for width in (6, 5):
            x, target = np.random.default_rng(width).standard_normal((2, 2, 3, 4, width))
            net.forward(x=x, target=target)
            net.backward()
    assert len(optimized.blobs) < len(reference.blobs)
    assert_close(optimized.blobs["loss"].data, reference.blobs["loss"].data)
    assert_same_param_diffs(optimized, reference)


def run_batch_norm_chain(shape, scale_param_block, in_place):
    """Run a frozen BatchNorm, a Scale and a ReLU forward and backward, and return the net."""
    normalized, scaled = ("y", "y") if in_place else ("normalized", "scaled")
    scale_settings = f"scale_param {{ bias_term: true }} {scale_param_block}"
    frozen = "batch_norm_param { use_global_stats: true }"
    net = make_net(
        format_inputs(x=shape)
        + format_layer("Scale", "x", "first")
        + format_layer("BatchNorm", "first", normalized, frozen, name="norm")
        + format_layer("Scale", normalized, scaled, scale_settings, name="scale")
        + format_layer("ReLU", scaled, "y", "loss_weight: 1", name="relu")
    )
    randomize_blobs([net.blobs["x"], *get_param_blobs(net)])
    for blob in net.params["norm"][1:]:
        blob.data[...] = np.abs(blob.data) + 0.5
    net.forward()
    net.backward()
    return net


@pytest.mark.parametrize("shape", [(2, 19, 3, 4), (5, 3), (2, 3, 4)])
@pytest.mark.parametrize(("param_block", "fused_count"), [("param { lr_mult: 0 }", 2), ("", 0)])
def test_frozen_batch_norm_fuses_only_frozen_scale_and_relu(
    device, shape, param_block, fused_count
):
    reference = run_batch_norm_chain(shape, param_block, in_place=False)
    optimized = run_batch_norm_chain(shape, param_block, in_place=True)
    assert not reference.layer_dict["norm"].fused_layers
    assert len(optimized.layer_dict["norm"].fused_layers) == fused_count
    assert_close(optimized.blobs["y"].data, reference.blobs["y"].data)
    assert_same_param_diffs(optimized, reference)


def test_convolution_fuses_scale_without_bias(device):
    net = make_net(
        format_inputs(x=(1, 1, 1, 1))
        + format_layer(
            "Convolution", "x", "y", "convolution_param { num_output: 2 kernel_size: 1 }"
        )
        + format_layer("Scale", "y", "y", "param { lr_mult: 0 }", name="scale")
    )
    net.params["y"][0].data[...] = 2
    net.params["y"][1].data[...] = 1
    net.params["scale"][0].data[...] = [3, -4]
    assert net.forward(x=np.full((1, 1, 1, 1), 5))["y"].ravel().tolist() == [33, -44]
    assert list(net.layer_dict["y"].fused_layers.values()) == [net.layer_dict["scale"]]


def test_infer_receptive_fields_accumulates_windows_until_map_ends():
    dilated = "convolution_param { num_output: 1 kernel_size: 3 dilation: 2 }"
    net = make_net(
        format_inputs(x=(1, 1, 16, 16))
        + format_layer("Pooling", "x", "pool", "pooling_param { kernel_size: 2 stride: 2 }")
        + format_layer("Convolution", "pool", "conv", dilated)
        + format_layer("InnerProduct", "conv", "fc", "inner_product_param { num_output: 1 }")
    )
    fields = infer_receptive_fields(net.graph, net.plan.shapes)
    assert {value.name: field for value, field in fields.items()} == {
        "x": ReceptiveField(stride=(1, 1), size=(1, 1)),
        "pool": ReceptiveField(stride=(2, 2), size=(2, 2)),
        "conv": ReceptiveField(stride=(2, 2), size=(10, 10)),
    }
