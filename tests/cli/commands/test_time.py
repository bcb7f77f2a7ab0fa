"""The `time` command."""

import re
from pathlib import Path

import pytest

from support.command_gpu import emulated_gpu as emulated_gpu
from support.nets import format_inputs, format_layer
from support.paths import PY_FASTER_RCNN_ROOT, TINY_MODEL_DIRECTORY, requires_py_faster_rcnn

TIME_TEST_NET = ("time", TINY_MODEL_DIRECTORY / "test.prototxt", "--cpu", "--iterations", 1)


def parse_times(stdout):
    """Return the cells of each row that hold a time or "fused", by the row's first cell."""
    rows = (re.split(r"\s{2,}", line) for line in stdout.splitlines())
    return {row[0]: [cell for cell in row[1:] if re.match(r"\d|fused", cell)] for row in rows}


@pytest.fixture
def classifier(tmp_path):
    text = format_inputs(x=(2, 3, 4, 4))
    text += format_layer("Input", "", "label", "input_param { shape { dim: 2 } }")
    text += format_layer("InnerProduct", "x", "y", "inner_product_param { num_output: 3 }")
    text += format_layer("Split", "label", "label_copy")
    text += format_layer("SoftmaxWithLoss", "y label_copy", "loss")
    (tmp_path / "net").write_text(text)
    return tmp_path / "net"


@pytest.mark.parametrize("device_option", ["--cpu", "--gpu=0"], ids=["cpu", "emulated"])
def test_time_reports_both_passes_of_training_net(run_command, emulated_gpu, device_option):
    options = ("--shape", "data=1,3,96,128", "--iterations", 1, "--set", "TRAIN.BATCH_SIZE", 16)
    solver = TINY_MODEL_DIRECTORY / "solver.prototxt"
    status, stdout, _ = run_command("time", solver, device_option, *options)
    assert status == 0
    assert "data 1x3x96x128" in stdout
    assert ("GPU 0 (emulated) in tf32" in stdout) == (device_option != "--cpu")
    times = parse_times(stdout)
    assert times["relu1"][0] == "fused"
    assert len(times["proposal"]) == 1
    for name in ("conv1", "fc6", "loss_cls", "(all layers)", "(whole pass)"):
        assert [float(cell) > 0 for cell in times[name]] == [True, True]


def test_time_reports_only_forward_pass_of_test_net_with_weights(run_command, trained_weights):
    stdout = run_command(*TIME_TEST_NET, "--weights", trained_weights)[1]
    assert len(parse_times(stdout)["conv2"]) == 1
    assert "--backward" in stdout
    assert "Filled" not in stdout


def test_time_runs_test_net_backward_on_request(run_command):
    assert len(parse_times(run_command(*TIME_TEST_NET, "--backward")[1])["conv2"]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--iterations", 0], "at least 1"),
        (["--shape", "image=1,3,9,9"], "'image' is not an input"),
    ],
)
def test_time_rejects_invalid_option(run_command, options, message):
    assert message in run_command(*TIME_TEST_NET, *options)[2]


def test_time_reshapes_inputs_of_classifier(run_command, classifier):
    shapes = ("--shape", "x=5,3,9,9", "--shape", "label=5")
    assert len(parse_times(run_command("time", classifier, "--cpu", *shapes)[1])["y"]) == 2


def test_time_rejects_weights_of_other_net(run_command, classifier, trained_weights):
    stderr = run_command("time", classifier, "--cpu", "--weights", trained_weights)[2]
    assert "no layer in common" in stderr


@requires_py_faster_rcnn
@pytest.mark.parametrize("name", ["train.prototxt", "test.prototxt"])
def test_time_runs_fast_rcnn_without_proposals(run_command, name):
    path = PY_FASTER_RCNN_ROOT / "models/pascal_voc/VGG_CNN_M_1024/fast_rcnn" / name
    # Narrow layers make the random initialization cheap, and have no effect on the inputs.
    text = re.sub(r"num_output: (4096|1024|512)", "num_output: 16", path.read_text())
    Path(name).write_text(text)
    options = ("--shape", "data=1,3,99,99", "--iterations", 1, "--set", "TRAIN.BATCH_SIZE", 4)
    assert float(parse_times(run_command("time", name, "--cpu", *options)[1])["fc6"][0]) > 0
