"""The text, the JSON and the exit status of `inspect`."""

import re

import numpy as np
import pytest

from caffe_lite.proto.weights import LayerWeights, Weights, write_weights

from support.inspection import (
    NET_WITH_UNKNOWN_TYPES,
    SMALL_SETTINGS,
    SQRT_LAYER_SOURCE,
    format_1x1_convolution,
    format_sqrt_net,
    parse_strict_json,
    write_prototxt,
)
from support.nets import format_inputs, format_layer
from support.paths import TINY_MODEL_DIRECTORY


@pytest.fixture
def inspect_as_json(run_command, tmp_path):
    """A function that inspects a prototxt's text, and returns the status, the JSON and stderr."""

    def run_inspect(text, *options):
        status, stdout, stderr = run_command(
            "inspect", write_prototxt(tmp_path, text), "--json", *options
        )
        return status, parse_strict_json(stdout), stderr

    return run_inspect


def write_convolution_weights(path, num_output):
    blobs = [np.ones((num_output, 3, 1, 1)), np.ones(num_output)]
    write_weights(path, Weights([LayerWeights("a", "Convolution", blobs)]))


def test_inspect_json_lists_errors_and_known_shapes_of_invalid_net(inspect_as_json):
    status, report, stderr = inspect_as_json(NET_WITH_UNKNOWN_TYPES, "--shape", "b=1,7,4,4")
    assert status == 1
    assert len(stderr.splitlines()) == 2
    assert [error["line"] for error in report["problems"]] == [3, 5]
    assert "Warp" in report["problems"][0]["message"]
    assert "Swirl" in report["problems"][1]["message"]
    assert not report["complete"]
    assert report["params"]["c"] == [[2, 7, 1, 1], [2]]
    assert report["layers"][1]["trouble"] == "fault"
    assert report["layers"][1]["tops"] == [{"name": "b", "shape": [1, 7, 4, 4]}]


def test_inspect_table_marks_unknown_shapes_of_invalid_net(run_command, tmp_path):
    stdout = run_command("inspect", write_prototxt(tmp_path, NET_WITH_UNKNOWN_TYPES))[1]
    assert re.search(r"c +Convolution +b unknown +c unknown\n", stdout)
    assert "These totals leave out" in stdout


def test_inspect_json_sends_warnings_to_stderr(inspect_as_json):
    text = format_inputs(data=(1, 3))
    text += format_layer("ReLU", "data", "a", "dropout_param { dropout_ratio: 0.1 }")
    status, _, stderr = inspect_as_json(text)
    assert status == 0
    assert "warning: " in stderr


def test_inspect_reports_weights_but_skips_image_for_invalid_net(inspect_as_json):
    write_convolution_weights("weights", 2)
    options = ("--weights", "weights", "--image", "missing.png")
    status, report, _ = inspect_as_json(NET_WITH_UNKNOWN_TYPES, *options)
    assert status == 1
    assert report["weights"]["layers"][0] == {"name": "a", "status": "loads", "remarks": []}
    assert "image" not in report


def test_inspect_runs_image_without_mismatched_weights(inspect_as_json, image_path):
    write_convolution_weights("weights", 4)
    text = format_inputs(data=(1, 3, 4, 4)) + format_1x1_convolution("data", "a")
    status, report, _ = inspect_as_json(
        text, "--weights", "weights", "--image", image_path, "--cpu"
    )
    assert status == 0
    assert not report["weights"]["accepted"]
    assert "initialized by their fillers" in report["image"]["notes"][-1]


def test_inspect_prints_every_section_for_training_net(run_command, image_path, snapshot_path):
    options = ("--weights", snapshot_path, "--image", image_path, "--cpu", "--set", *SMALL_SETTINGS)
    imdb = image_path.parents[1]
    prototxt = TINY_MODEL_DIRECTORY / "train.prototxt"
    status, stdout, _ = run_command("inspect", prototxt, "--imdb", imdb, *options)
    assert status == 0
    assert re.search(r"(?s)FLOPs.*Weights from.*Boxes: the 2 in.*gradient norm.*\nLoss \d", stdout)
    assert stdout.endswith("No blob holds NaN or infinity.\n")


@pytest.mark.parametrize("argv", [["inspect", "net.prototxt"], ["draw", "net.prototxt", "net.dot"]])
def test_command_suggests_import_layers_and_imports_nothing(
    run_command, write_file, tmp_path, argv
):
    write_file("custom.py", SQRT_LAYER_SOURCE)
    write_prototxt(tmp_path, format_sqrt_net())
    status, stdout, stderr = run_command(*argv)
    assert (status, stderr) == (0, "")
    assert "--import-layers" in stdout
    assert "setup has run" not in stdout


def test_inspect_image_requires_import_layers_for_custom_layer(
    inspect_as_json, write_file, image_path
):
    write_file("custom.py", SQRT_LAYER_SOURCE)
    status, _, stderr = inspect_as_json(format_sqrt_net(), "--image", image_path)
    assert status == 1
    assert re.search("layer 'sqrt': .* add --import-layers", stderr)


def test_inspect_json_keeps_statistics_before_failing_layer(
    inspect_as_json, write_file, image_path
):
    write_file("custom.py", SQRT_LAYER_SOURCE)
    options = ("--import-layers", "--image", image_path, "--cpu")
    status, report, stderr = inspect_as_json(format_sqrt_net("fail"), *options)
    assert status == 1
    assert "forward has failed" in stderr
    assert "forward has failed" in report["image"]["error"]
    assert [blob["name"] for blob in report["image"]["blobs"]] == ["data", "label", "a"]
