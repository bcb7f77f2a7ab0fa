"""The functions of pycaffe's `caffe.draw`."""

import pytest
from google.protobuf import text_format

import caffe_lite as caffe
from caffe_lite.draw import draw_net, draw_net_to_file
from caffe_lite.proto.schema import NetParameter

from support.inspection import extract_svg_texts
from support.nets import format_layer

pytest.importorskip("pygraphviz")


def format_phase_input(phase, row_count):
    fields = f"include {{ phase: {phase} }} input_param {{ shape {{ dim: {row_count} dim: 2 }} }}"
    return format_layer("Input", "", "x", fields, name=f"for {phase}")


@pytest.fixture
def two_phase_net():
    text = format_phase_input("TRAIN", 8) + format_phase_input("TEST", 1)
    return text_format.Parse(text + format_layer("ReLU", "x", "y", name="relu"), NetParameter())


def test_draw_net_to_file_draws_both_phases_by_default(two_phase_net, tmp_path):
    draw_net_to_file(two_phase_net, tmp_path / "net.svg")
    texts = extract_svg_texts((tmp_path / "net.svg").read_bytes())
    assert {"for TRAIN", "for TEST", "8x2 or 1x2"} <= set(texts)
    assert texts.count("relu") == 1


@pytest.mark.parametrize("phase", [caffe.TEST, "TEST"])
def test_draw_net_draws_only_requested_phase(two_phase_net, phase):
    texts = extract_svg_texts(draw_net(two_phase_net, "LR", "svg", phase))
    assert "for TEST" in texts
    assert "for TRAIN" not in texts


def test_draw_net_rejects_unknown_rankdir(two_phase_net):
    with pytest.raises(caffe.CaffeError, match="rankdir must be"):
        draw_net(two_phase_net, "up")


def test_draw_net_shows_markup_in_names_literally():
    graphviz_escapes = r"\N \G \E \l"
    printable_names = [
        'a"b',
        "c\\",
        "<b>d</b>",
        "e:f",
        graphviz_escapes,
        "&amp;",
        "é层",
        "]}>;",
        "-->",
    ]
    names = [*printable_names, "g\nh\0"]
    net = NetParameter(name=graphviz_escapes, input=["in"], input_dim=[1] * 4)
    for bottom, name in zip(["in", *names], names):
        net.layer.add(name=name, type="ReLU", bottom=[bottom], top=[name])
    net.layer.add(name="", type="<b>d</b>", bottom=[names[0]], top=[""])
    texts = extract_svg_texts(draw_net(net, "TB", "svg"))
    for name in [*printable_names, r"g\nh\x00"]:
        assert texts.count(name) >= 2  # As a layer and as a blob.
