"""Training nets that contain a user's Python layers."""

import re
from pathlib import Path

import pytest

import caffe_lite as caffe
from caffe_lite.proto.weights import read_weights

from support.nets import format_layer, format_python_layer
from support.paths import GOLDEN_DIRECTORY, REPOSITORY_ROOT, TINY_MODEL_DIRECTORY
from support.user_code import DOUBLE_LAYER_SOURCE


@pytest.fixture
def custom_data_argv(write_file):
    """The training command for a net whose data layer is a user's."""
    write_file("tour_layers.py", (GOLDEN_DIRECTORY / "pycaffe/tour_layers.py").read_text())
    write_file(
        "net.prototxt",
        format_python_layer("tour_layers.Batches", "", "x label seven", "4")
        + format_layer("InnerProduct", "x", "fc", "inner_product_param { num_output: 3 }")
        + format_layer("EuclideanLoss", "fc label", "loss"),
    )
    settings = 'base_lr: 0.05 lr_policy: "fixed" max_iter: 30 test_iter: 5 test_interval: 15'
    solver_path = write_file("solver.prototxt", f'net: "net.prototxt" {settings}')
    return "train", "--solver", solver_path, "--cpu"


def test_net_with_custom_data_layer_trains_tests_and_resumes(run_command, custom_data_argv):
    status, first_log, stderr = run_command(*custom_data_argv, "--init", "msra", "--iters", 15)
    assert (status, stderr) == (0, "")
    _, second_log, _ = run_command(*custom_data_argv, "--resume")
    losses = re.findall(r"Test net output #0: loss = (\S+)", first_log + second_log)
    assert float(losses[-1]) < float(losses[0]) / 5
    assert read_weights("output/default/solver_iter_30.caffemodel").layers[1].blobs[0].any()


def test_net_with_custom_data_layer_rejects_imdb(run_command, custom_data_argv):
    _, _, stderr = run_command(*custom_data_argv, "--imdb", "data")
    assert "leave out --imdb" in stderr


def test_identity_layer_in_roi_head_changes_no_detection(
    write_file, run_command, shapes_directory, trained_weights
):
    """The layer follows RoI pooling, so its number of rows changes from pass to pass."""
    write_file("custom.py", DOUBLE_LAYER_SOURCE.replace("2 * ", ""))
    classifier = 'layer {\n  name: "cls_score"\n  type: "InnerProduct"\n  bottom: '
    identity = format_python_layer("custom.Double", "fc7", "identity")
    for name in ("train.prototxt", "test.prototxt", "solver.prototxt"):
        text = (TINY_MODEL_DIRECTORY / name).read_text()
        text = text.replace(TINY_MODEL_DIRECTORY.relative_to(REPOSITORY_ROOT).as_posix(), ".")
        write_file(name, text.replace(f'{classifier}"fc7"', f'{identity}{classifier}"identity"'))

    def train_detector(model_directory, output):
        options = ("--imdb", shapes_directory, "--weights", trained_weights, "--iters", 3, "--cpu")
        solver_path = model_directory / "solver.prototxt"
        status, _, stderr = run_command(
            "train", "--solver", solver_path, *options, "--output", output
        )
        assert (status, stderr) == (0, "")
        (weights,) = Path(output).glob("*.caffemodel")
        return caffe.Detector(model_directory / "test.prototxt", weights, features=["cls_score"])

    image = shapes_directory / "JPEGImages/000001.jpg"
    expected = train_detector(TINY_MODEL_DIRECTORY, "original").detect(image)
    detector = train_detector(Path(), "modified")
    assert expected
    assert detector.detect(image) == expected
    assert detector.net.layer_dict["identity"].observed
