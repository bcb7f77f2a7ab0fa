"""Net summaries, for nets with layers that are not built."""

from caffe_lite.inspection.summary import summarize_net

from support.inspection import (
    NET_WITH_UNKNOWN_TYPES,
    SQRT_LAYER_SOURCE,
    format_sqrt_net,
    load_lenient_graph,
)
from support.nets import format_python_layer
from support.paths import TINY_MODEL_DIRECTORY


def test_summarize_net_leaves_shapes_unknown_after_unbuilt_layer(tmp_path):
    summary = summarize_net(load_lenient_graph(tmp_path, NET_WITH_UNKNOWN_TYPES))
    layers = {layer.name: layer for layer in summary.layers}
    assert not summary.is_complete
    assert [summary.blobs[name] for name in "bcd"] == [None, None, (1, 5, 8, 8)]
    assert [layers[name].trouble for name in "abc"] == [None, "fault", None]
    assert layers["c"].params is None
    assert summary.param_count == 8 + 15
    assert layers["a"].stride == (1, 1)
    assert layers["d"].stride is None


def test_summarize_net_accepts_shape_for_top_of_unbuilt_layer(tmp_path):
    graph = load_lenient_graph(tmp_path, NET_WITH_UNKNOWN_TYPES)
    summary = summarize_net(graph, {"b": (1, 7, 4, 4)})
    assert summary.layers[2].params == [(2, 7, 1, 1), (2,)]


def test_summarize_net_marks_custom_layer_that_is_not_imported(tmp_path, write_file):
    write_file("custom.py", SQRT_LAYER_SOURCE)
    graph = load_lenient_graph(tmp_path, format_sqrt_net())
    summary = summarize_net(graph)
    assert not graph.errors
    assert summary.layers[1].trouble == "not imported"
    assert summary.blobs["sqrt"] is None


def test_summarize_net_has_shapes_of_imported_custom_layer(tmp_path, write_file):
    write_file("custom.py", SQRT_LAYER_SOURCE)
    summary = summarize_net(load_lenient_graph(tmp_path, format_sqrt_net(), import_layers=True))
    assert summary.blobs["sqrt"] == (1, 2, 4, 4)
    assert summary.layers[1].params == [(1,)]


def test_summarize_net_propagates_dynamic_axis_through_custom_layer(tmp_path, write_file):
    write_file("custom.py", SQRT_LAYER_SOURCE)
    text = (TINY_MODEL_DIRECTORY / "test.prototxt").read_text()
    text += format_python_layer("custom.Sqrt", "fc7", "sqrt", "")
    summary = summarize_net(load_lenient_graph(tmp_path, text, import_layers=True))
    assert summary.blobs["sqrt"] == (None, 128)
