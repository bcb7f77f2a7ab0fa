"""Net diagrams, and the `draw` command."""

import re
import struct
from pathlib import Path

import pytest

from caffe_lite.inspection.diagram import format_dot_source, render_diagram
from caffe_lite.inspection.summary import summarize_net

from support.inspection import extract_svg_texts, load_lenient_graph, write_prototxt
from support.nets import format_inputs, format_layer
from support.paths import TINY_MODEL_DIRECTORY

pygraphviz = pytest.importorskip("pygraphviz")

DRAW_TINY_NET = ("draw", TINY_MODEL_DIRECTORY / "test.prototxt")


def format_diagram(directory, text):
    graph = load_lenient_graph(directory, text)
    return format_dot_source([(graph, summarize_net(graph))], "TB")


@pytest.mark.parametrize(
    ("suffix", "signature"),
    [
        ("PNG", b"\x89PNG"),
        ("svg", b"<?xml"),
        ("dot", b"digraph"),
        ("pdf", b"%PDF"),
        ("jpg", b"\xff\xd8"),
    ],
)
def test_draw_writes_each_format_without_external_program(
    run_command, tmp_path, monkeypatch, suffix, signature
):
    monkeypatch.setenv("PATH", "")
    prototxt = write_prototxt(tmp_path, format_inputs(x=(1, 2)) + format_layer("ReLU", "x", "y"))
    assert run_command("draw", prototxt, f"new/net.{suffix}")[0] == 0
    assert Path(f"new/net.{suffix}").read_bytes().startswith(signature)


def test_draw_shows_layers_settings_and_shapes(run_command):
    run_command(*DRAW_TINY_NET, "net.svg", "--shape", "data=1,3,64,96")
    texts = extract_svg_texts(Path("net.svg").read_bytes())
    assert {"conv1", "relu1 (ReLU)", "1x16x32x48", "?x5", "outputs=128"} <= set(texts)


def test_draw_merges_in_place_layers_and_connects_consumers(run_command):
    run_command(*DRAW_TINY_NET, "net.dot", "--rankdir", "lr")
    drawing = pygraphviz.AGraph("net.dot")
    boxes = {re.search(r"<b>(.*?)</b>|$", box.attr["label"])[1]: box for box in drawing.nodes()}
    assert drawing.graph_attr["rankdir"] == "LR"
    assert "relu5" in boxes["conv5"].attr["label"]
    assert set(drawing.successors(boxes["conv5"])) == {boxes["rpn_conv/3x3"], boxes["roi_pool5"]}


def test_draw_rejects_unknown_suffix_and_writes_nothing(run_command, tmp_path):
    status, _, stderr = run_command(*DRAW_TINY_NET, "net.txt")
    assert status == 1
    assert "svg, png" in stderr
    assert not list(tmp_path.iterdir())


def test_draw_marks_and_reports_errors_of_invalid_net(run_command, tmp_path):
    prototxt = write_prototxt(tmp_path, format_inputs(x=(1, 2)) + format_layer("Warp", "x y", "z"))
    status, _, stderr = run_command("draw", prototxt, "net.svg")
    assert status == 1
    assert len(stderr.splitlines()) == 2
    assert stderr == run_command("inspect", prototxt)[2]
    assert {"fault", "unknown", "1x2"} <= set(extract_svg_texts(Path("net.svg").read_bytes()))


def test_format_dot_source_colors_pvanet_proposal_as_proposal_layer(tmp_path):
    text = format_inputs(prob=(1, 2, 4, 4), deltas=(1, 4, 4, 4), im_info=(1, 6))
    settings = "proposal_param { ratio: 1 scale: 1 }"
    text += format_layer("Proposal", "prob deltas im_info", "rois", settings)
    assert 'bgcolor="#d9ccf2"' in format_diagram(tmp_path, text)


def test_format_dot_source_colors_eltwise_as_joining_layer(tmp_path):
    text = format_inputs(a=(1, 2), b=(1, 2)) + format_layer("Eltwise", "a b", "sum")
    assert 'bgcolor="#bde8e3"' in format_diagram(tmp_path, text)


def test_format_dot_source_separates_in_place_layer_whose_bottom_has_other_consumer(tmp_path):
    text = format_inputs(x=(1, 2)) + format_layer("ReLU", "x", "a") + format_layer("ReLU", "a", "b")
    source = format_diagram(tmp_path, text + format_layer("ReLU", "a", "a", name="late"))
    assert "<b>late</b>" in source
    assert "late (ReLU)" not in source


def test_render_diagram_scales_down_oversized_png(caplog):
    png = render_diagram('digraph { ranksep=900; a -> b; b [label="end"] }', "png")
    width, height = struct.unpack(">II", png[16:24])
    assert width > 1
    assert 31_000 < height <= 32_000
    assert "An SVG file has no" in caplog.text
