"""The prediction of which layers of a weights file load."""

import re

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.inspection.summary import summarize_net
from caffe_lite.inspection.tables import format_matches_table
from caffe_lite.inspection.weight_matching import match_weights
from caffe_lite.proto.weights import LayerWeights, Weights

from support.inspection import NET_WITH_UNKNOWN_TYPES, format_1x1_convolution, load_lenient_graph
from support.nets import format_inputs, format_layer, make_net

SHARED_PARAMS = 'param { name: "w" } param { name: "b" }'
NET = (
    format_inputs(data=(1, 3, 4, 4))
    + format_layer("ReLU", "data", "relu")
    + "".join(
        format_1x1_convolution("data", name)
        for name in ("valid", "zero", "nan", "conv_1", "wide", "no_bias")
    )
    + "".join(
        format_1x1_convolution("data", name, layer_fields=SHARED_PARAMS)
        for name in ("first", "second", "third")
    )
)
FILTERS = np.ones((2, 3, 1, 1), np.float32)
BIAS = np.ones(2, np.float32)
COMPATIBLE_BLOBS = {
    "zero": [0 * FILTERS, BIAS],
    "nan": [FILTERS, np.array([np.nan, 1], np.float32)],
    "conv1": [FILTERS, BIAS],
    "first": [FILTERS, BIAS],
    "second": [2 * FILTERS, BIAS],
    "valid": [FILTERS, BIAS.reshape(1, 1, 1, 2)],
    "relu": [np.ones(3, np.float32)],
    "empty": [],
}
MISMATCHED_BLOBS = {"wide": [np.ones((4, 3, 1, 1)), np.ones(4)], "no_bias": [FILTERS]}


def make_weights(blobs_by_layer):
    return Weights([LayerWeights(name, "", blobs) for name, blobs in blobs_by_layer.items()])


def match_with_net(directory, text, weights):
    graph = load_lenient_graph(directory, text)
    return match_weights(graph, summarize_net(graph), weights)


def test_match_weights_explains_status_of_each_layer(tmp_path):
    matches = match_with_net(tmp_path, NET, make_weights(COMPATIBLE_BLOBS | MISMATCHED_BLOBS))
    actual = {layer.name: f"{layer.status}: {'; '.join(layer.remarks)}" for layer in matches.layers}
    expected_patterns = {
        "valid": "loads: $",
        "zero": "loads: .*all zero",
        "nan": "loads: blob 1 is NaN or infinite in 1 of 2",
        "conv_1": "missing: .*all zero. Did you mean 'conv1'",
        "wide": "does not fit: other shapes: the net needs 2x3x1x1, 2; .* 4x3x1x1, 4",
        "no_bias": "does not fit: another number of blobs",
        "first": "loads: param 'w' is then overwritten by 'second', which differs$",
        "second": "loads: $",
        "third": "shared: param 'w' comes from 'second'",
        "conv1": "unused: .*no such layer",
        "relu": "unused: .*has no weights",
    }
    assert list(actual) == list(expected_patterns)
    for name, pattern in expected_patterns.items():
        assert re.match(pattern, actual[name])


def test_match_weights_rejects_file_that_copy_from_rejects(tmp_path):
    weights = make_weights(COMPATIBLE_BLOBS | MISMATCHED_BLOBS)
    matches = match_with_net(tmp_path, NET, weights)
    assert not matches.is_accepted
    assert "rejects the entire file" in format_matches_table(matches)
    with pytest.raises(caffe.CaffeError, match="layer 'wide'"):
        make_net(NET, caffe.TEST).copy_from(weights)


def test_match_weights_lists_layers_that_copy_from_loads(tmp_path):
    weights = make_weights(COMPATIBLE_BLOBS)
    matches = match_with_net(tmp_path, NET, weights)
    net = make_net(NET, caffe.TEST)
    loaded_names = {layer.name for layer in matches.layers if layer.status == "loads"}
    assert matches.is_accepted
    assert loaded_names == set(net.copy_from(weights))
    for name in ("first", "third"):
        np.testing.assert_array_equal(net.params[name][0].data, 2 * FILTERS)


def test_match_weights_marks_layers_of_unknown_shape_in_net_with_errors(tmp_path):
    weights = make_weights({"a": [FILTERS, BIAS], "b": [FILTERS, BIAS]})
    matches = match_with_net(tmp_path, NET_WITH_UNKNOWN_TYPES, weights)
    statuses = {layer.name: layer.status for layer in matches.layers}
    assert statuses == {"a": "loads", "b": "unknown", "c": "unknown", "d": "missing"}
