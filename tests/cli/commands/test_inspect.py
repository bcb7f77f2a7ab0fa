"""Tests of `caffe-lite inspect` on the bundled models."""

import json
import re

import pytest

from support.nets import format_inputs, format_layer

VGG16_DIRECTORY = "models/pascal_voc/VGG16/faster_rcnn_end2end"


def test_inspect_json_gives_shapes_and_costs_of_vgg16(run_command):
    status, stdout, _ = run_command(
        "inspect", f"{VGG16_DIRECTORY}/test.prototxt", "--json", "--shape", "data=1,3,600,1000"
    )
    assert status == 0
    report = json.loads(stdout)
    assert report["phase"] == "TEST"
    assert report["blobs"]["conv5_3"] == [1, 512, 38, 63]
    assert report["blobs"]["pool5"] == [None, 512, 7, 7]
    assert report["params"]["fc6"] == [[4096, 25088], [4096]]
    layers = {layer["name"]: layer for layer in report["layers"]}
    # The Faster R-CNN paper gives 228 pixels for VGG16's RPN.
    assert layers["rpn_conv/3x3"]["receptive_field"] == [228, 228]
    assert layers["rpn_conv/3x3"]["stride"] == [16, 16]
    assert layers["fc6"]["flops"] == 2 * 300 * 25088 * 4096
    assert layers["conv1_2"]["memory_bytes"] == 4 * (64 * 600 * 1000 + 64 * 64 * 9 + 64)


def test_inspect_shows_training_net_of_solver_with_settings(run_command):
    solver = f"{VGG16_DIRECTORY}/solver.prototxt"
    _, stdout, _ = run_command("inspect", solver, "--set", "TRAIN.MAX_SIZE", "800")
    assert "phase TRAIN" in stdout
    assert "137,078,239 parameters" in stdout
    assert re.search(r"conv2_2 .* 1x128x300x400 .* frozen\n", stdout)
    assert re.search(r"fc7 .* fc7 \?x4096 .* learning\n", stdout)


@pytest.mark.parametrize(("phase", "expected_blobs"), [("train", ["x", "y"]), ("TEST", ["x"])])
def test_inspect_phase_selects_layers(run_command, tmp_path, phase, expected_blobs):
    prototxt = format_inputs(x=(2,)) + format_layer("ReLU", "x", "y", "include { phase: TRAIN }")
    (tmp_path / "net.prototxt").write_text(prototxt)
    _, stdout, _ = run_command("inspect", "net.prototxt", "--json", "--phase", phase)
    assert list(json.loads(stdout)["blobs"]) == expected_blobs
