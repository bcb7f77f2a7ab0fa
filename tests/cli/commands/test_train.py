"""Tests of `caffe-lite train` as users run it."""

import os
import re
import signal
import subprocess
import sys

import pytest

from caffe_lite.proto.weights import read_weights

from support.detectors import copy_tiny_model, format_voc_object, get_train_arguments, write_voc
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY

FIRST_SNAPSHOT = "tiny_faster_rcnn_iter_1.caffemodel"
ONE_ITERATION = "--iters", 1, "--output", "."


def write_dataset(directory, class_names):
    """Write a trainval split with one image for each class."""
    images = {name: format_voc_object(name, (5, 5, 40, 40)) for name in class_names}
    return write_voc(directory / "data", images)


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path, ["circle", "square", "triangle"])


def test_train_uses_log_format_and_paths_of_py_faster_rcnn(run_command, shapes_directory):
    arguments = get_train_arguments(shapes_directory)
    status, stdout, stderr = run_command("train", *arguments, "--iters", 2, "--cpu")
    path = "output/faster_rcnn_end2end/shapes_trainval/tiny_faster_rcnn_iter_2.caffemodel"
    assert (status, stderr) == (0, "")
    assert "Using the CPU" in stdout
    assert "conv5 1x64x20x40" in stdout
    assert re.search(r"^Iteration 0, loss = \d", stdout, re.MULTILINE)
    assert stdout.endswith(f"Wrote snapshot to: {path}\ndone solving\n")
    assert read_weights(path).info.classes == ["circle", "square", "triangle"]


def test_train_notes_net_with_more_classes_than_dataset(run_command, tmp_path):
    arguments = get_train_arguments(write_dataset(tmp_path, "x"))
    status, stdout, _ = run_command("train", *arguments, *ONE_ITERATION)
    assert status == 0
    assert "the net scores 4 classes and the data has 2" in stdout


def test_train_lists_sufficient_edits_for_net_with_too_few_classes(run_command, tmp_path):
    data = write_dataset(tmp_path, "abcde")
    model_directory = copy_tiny_model(tmp_path)
    train = "train", *get_train_arguments(data, model_directory), *ONE_ITERATION
    status, _, stderr = run_command(*train)
    assert status == 1
    edits = re.findall(r"^  (\S+):(\d+): layer '.*?': (.*) -> (\d+)$", stderr, re.MULTILINE)
    assert [int(new_value) for *_, new_value in edits] == [6, 6, 6, 24, 6, 24]

    for path, line_number, old_field, new_value in edits:
        lines = (tmp_path / path).read_text().split("\n")
        index = int(line_number) - 1
        lines[index] = lines[index].replace(old_field, f"{old_field.split()[0]} {new_value}")
        (tmp_path / path).write_text("\n".join(lines))
    assert run_command(*train)[0] == 0
    model = "--def", model_directory / "test.prototxt", "--net", FIRST_SNAPSHOT
    assert run_command("test", *model, "--imdb", f"{data}:trainval")[0] == 0


def test_train_rejects_all_zero_weights_unless_init_fills_them(run_command, shapes_directory):
    solver = "models/pascal_voc/ZF/faster_rcnn_end2end/solver.prototxt"
    train = "train", "--solver", solver, "--imdb", f"{shapes_directory}:trainval", "--iters", 2
    status, _, stderr = run_command(*train)
    assert status == 1
    assert re.search("layer 'conv1': .*weights are all zero", stderr)
    assert "--weights hf:timm/vgg16.tv_in1k" in stderr
    assert "--init msra" in stderr

    status, stdout, _ = run_command(*train, "--init", "msra", "--set", "TRAIN.SCALES", "[200]")
    assert status == 0
    assert "(msra): conv1, conv2, conv3, conv4, conv5, fc6, fc7\n" in stdout
    # Uniform predictions cost log(21) + log(2) = 3.7, and unscaled weights several times that.
    assert float(re.search(r"Iteration 0, loss = (\S+)", stdout)[1]) < 6


def test_train_rejects_unavailable_gpu(run_command, data):
    status, _, stderr = run_command("train", *get_train_arguments(data), "--gpu", 99)
    assert status == 1
    assert stderr.startswith("error: --gpu 99: ")


def test_train_keeps_settings_stored_in_initial_weights(
    run_command, shapes_directory, trained_weights
):
    _, stdout, _ = run_command(
        *("train", "--solver", TINY_MODEL_DIRECTORY / "solver.prototxt", *ONE_ITERATION),
        *("--imdb", f"{shapes_directory}:test", "--weights", trained_weights),
    )
    assert "trained with: TRAIN.SCALES [160]" in stdout
    info = read_weights(FIRST_SNAPSHOT).info
    info.training_images.pop()  # this run's training set
    assert info == read_weights(trained_weights).info


def test_train_rand_replaces_default_seed_by_new_one_each_run(run_command, data):
    seeds = []
    for flags in [], ["--rand"], ["--rand"]:
        _, stdout, _ = run_command("train", *get_train_arguments(data), "--iters", 0, *flags)
        seeds.append(re.search(r"with seed (\d+)", stdout)[1])
    assert seeds[0] == "3"
    assert len(set(seeds)) == 3


def test_train_needs_no_settings_for_rpn_alone(run_command, data, tmp_path):
    train_path = copy_tiny_model(tmp_path) / "train.prototxt"
    prototxt = train_path.read_text()
    train_path.write_text(prototxt[: prototxt.index('layer {\n  name: "rpn_cls_prob"')])
    solver = train_path.with_name("solver.prototxt")
    status, stdout, _ = run_command(
        "train", "--solver", solver, "--imdb", f"{data}:trainval", *ONE_ITERATION
    )
    assert status == 0
    assert re.findall(r"output #\d: (\w+)", stdout) == ["rpn_cls_loss", "rpn_loss_bbox"]
    assert read_weights(FIRST_SNAPSHOT).info.box_form is None


def test_train_script_shows_progress_on_terminal_and_snapshots_on_sigint(data, tmp_path):
    termios = pytest.importorskip("termios")
    master_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 100))
    script = REPOSITORY_ROOT / "scripts/train_net.py"
    command = [sys.executable, script, *get_train_arguments(data), "--output", tmp_path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal_fd, text=True
    ) as process:
        os.close(terminal_fd)
        terminal_output = b""
        while not re.search(rb"[1-9]\d*/40000 \[\d+:\d+<\d+:\d+", terminal_output):
            terminal_output += os.read(master_fd, 4096)
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=60)
    os.close(master_fd)
    assert process.returncode == 130
    assert "done solving" not in stdout
    assert f"Wrote snapshot to: {next(tmp_path.glob('*.caffemodel'))}" in stdout
