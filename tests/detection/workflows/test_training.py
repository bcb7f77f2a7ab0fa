"""The `train` command: graph construction, resuming, signals and validation."""

import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.evaluation.metrics_log import read_metrics
from caffe_lite.proto.weights import read_weights
from caffe_lite.runtime.graph import Graph
from caffe_lite.solver.solver import Solver

from support import forks
from support.detectors import copy_tiny_model, get_train_arguments, write_single_class_voc
from support.paths import TINY_MODEL_DIRECTORY
from support.recipes import find_solver_file, write_recipe

# Together, these use everything that has a state or draws random numbers.
ADAM_SOLVER_EDITS = [
    ('lr_policy: "step"', 'lr_policy: "cosine" max_iter: 12 warmup_iter: 3 type: "Adam"'),
    ("iter_size: 1", "iter_size: 2"),
]
AUGMENTATION = (
    *("--set", "TRAIN.SCALES", "[64, 96]", "TRAIN.COLOR_JITTER", 0.3),
    *("TRAIN.BBOX_NORMALIZE_MEANS", "[0.01, -0.02, 0.1, 0.05]"),
)


@pytest.fixture
def data_directory(tmp_path):
    return write_single_class_voc(tmp_path / "data", "abcde")


@pytest.fixture
def train(run_command, data_directory):
    def run_train(*arguments, model=TINY_MODEL_DIRECTORY):
        return run_command(
            "train", "--cpu", *get_train_arguments(data_directory, model), *arguments
        )

    return run_train


@pytest.fixture
def built_graphs(monkeypatch):
    graphs = []
    initialize = Graph.__init__

    def record_graph(graph, *arguments, **options):
        graphs.append(graph)
        initialize(graph, *arguments, **options)

    monkeypatch.setattr(Graph, "__init__", record_graph)
    return graphs


def get_snapshot_path(output, iteration):
    return Path(output, f"tiny_faster_rcnn_iter_{iteration}.caffemodel")


@pytest.mark.parametrize("recipe", ["end2end", "fast_rcnn", "matlab_rpn", "pvanet"])
def test_train_builds_at_most_two_graphs(run_command, data_directory, built_graphs, recipe):
    model = Path("model")
    if recipe == "pvanet":
        model.mkdir()
        forks.write_model(model, forks.make_pvanet_nets())
    else:
        write_recipe(model, recipe)
    solver_path = find_solver_file(model)
    arguments = "--solver", solver_path, "--imdb", data_directory, "--output", "out"
    overrides = "--set", "TRAIN.PROPOSAL_METHOD", "gt"
    for run_arguments in (["--iters", 1], ["--iters", 2, "--resume"]):
        built_graphs.clear()
        assert run_command("train", *arguments, *run_arguments, *overrides)[0] == 0
        assert len(built_graphs) <= 2


def test_train_reports_prototxt_errors_before_opening_the_data(run_command, tmp_path):
    model = copy_tiny_model(tmp_path, train=[('type: "ROIPooling"', 'type: "RoiPooling"')])
    _, _, stderr = run_command("train", *get_train_arguments("missing", model))
    assert "RoiPooling" in stderr


def test_train_does_not_take_invalid_data_layer_for_custom_one(train, tmp_path):
    model = copy_tiny_model(tmp_path, train=[("'num_classes': 4", "'num_classes': many")])
    _, _, stderr = train("--set", "TRAIN.SCALE_MULTIPLE_OF", 32, model=model)
    assert "layer 'input-data'" in stderr


@pytest.mark.parametrize("solver_edits", [[], ADAM_SOLVER_EDITS], ids=["SGD", "Adam"])
def test_resumed_run_equals_uninterrupted_run(
    run_command, train, data_directory, tmp_path, solver_edits
):
    model = copy_tiny_model(tmp_path, solver=solver_edits)
    train("--iters", 12, "--output", "uninterrupted", *AUGMENTATION, model=model)
    train("--iters", 5, "--output", "first", *AUGMENTATION, model=model)
    shutil.move("first", "moved")

    # The state supplies the settings, and overrides --rand and --weights.
    command = "train", "--cpu", "--solver", model / "solver.prototxt", "--output", "moved"
    command += "--imdb", f"{data_directory}:trainval", "--rand", "--weights", "hf:no/such"
    run_command(*command, "--iters", 8, "--resume")
    status, stdout, _ = run_command(
        *command, "--iters", 12, "--resume", get_snapshot_path("moved", 8)
    )
    assert status == 0
    assert "at iteration 8" in stdout
    assert "warning" not in stdout

    expected_path = get_snapshot_path("uninterrupted", 12)
    actual_path = get_snapshot_path("moved", 12)
    assert actual_path.read_bytes() == expected_path.read_bytes()
    expected_history = Checkpoint.read(expected_path).state.history
    actual_history = Checkpoint.read(actual_path).state.history
    for actual, expected in zip(actual_history, expected_history, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert [row["iteration"] for row in read_metrics(Path("moved/metrics.jsonl"))] == [5, 8, 12]


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_leaves_state_that_resumes_exactly(train, monkeypatch, request, signal_name):
    number = getattr(signal, signal_name)
    # A signal that the command fails to catch must not kill the test process.
    previous_handler = signal.signal(number, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(number, previous_handler))
    run_iteration = Solver.run_iteration

    def signal_second_iteration(solver):
        if solver.iter == 1:
            signal.raise_signal(number)
        run_iteration(solver)

    with monkeypatch.context() as patch:
        patch.setattr(Solver, "run_iteration", signal_second_iteration)
        status, stdout, _ = train("--iters", 4, "--output", "stopped")
    assert status == 128 + number
    assert "Stopped at iteration 2 of 4. To continue, add --resume" in stdout

    train("--iters", 4, "--output", "stopped", "--resume")
    train("--iters", 4, "--output", "uninterrupted")
    expected = get_snapshot_path("uninterrupted", 4).read_bytes()
    assert get_snapshot_path("stopped", 4).read_bytes() == expected


def test_finished_run_is_unchanged_by_resume_and_backed_up_by_restart(train):
    def read_snapshots_and_metrics():
        return {path: path.read_bytes() for path in Path("out").glob("[tm]*")}

    train("--iters", 2, "--output", "out")
    expected_contents = read_snapshots_and_metrics()
    assert train("--iters", 2, "--output", "out", "--resume")[0] == 0
    assert read_snapshots_and_metrics() == expected_contents
    train("--iters", 2, "--output", "out")
    for path, content in expected_contents.items():
        assert Path(f"{path}.1").read_bytes() == content


def test_resume_writes_beside_the_state_instead_of_its_stored_root_dir(train, tmp_path):
    train("--iters", 1, "--output", "out", "--set", "ROOT_DIR", tmp_path / "elsewhere")
    assert train("--iters", 2, "--resume", Checkpoint.read("out").path)[0] == 0
    assert Checkpoint.read("out").state.iter == 2
    assert not (tmp_path / "elsewhere").exists()


def test_validation_keeps_best_weights_and_does_not_affect_training(
    run_command, shapes_directory, trained_weights, tmp_path
):
    # The learning rate rises until it degrades the trained weights, so the best are not the last.
    model = copy_tiny_model(tmp_path, solver=[("base_lr: 0.003", "base_lr: 0.1 warmup_iter: 45")])
    command = "train", "--cpu", *get_train_arguments(shapes_directory, model)
    command += "--weights", trained_weights, "--iters", 45
    status, stdout, _ = run_command(
        *command, "--val", f"{shapes_directory}:test", "--val-every", 20, "--output", "out"
    )
    assert status == 0
    assert "Iteration 20, validation mAP = " in stdout
    assert "<svg" in Path("out/report.html").read_text()

    rows = read_metrics(Path("out/metrics.jsonl"))
    scores = {row["iteration"]: row["mAP"] for row in rows if "mAP" in row}
    assert list(scores) == [20, 40, 45]
    assert max(scores.values()) > scores[45]
    loss_rows = [row for row in rows if "loss" in row]
    assert [row["iteration"] for row in loss_rows] == [20, 40, 45]
    assert loss_rows[0]["lr"] == pytest.approx(0.1 * 20 / 45)
    assert loss_rows[0]["loss"] == pytest.approx(sum(loss_rows[0]["losses"].values()))

    best_model = "--def", model / "test.prototxt", "--net", "out/tiny_faster_rcnn_best.caffemodel"
    _, stdout, _ = run_command("test", *best_model, "--imdb", shapes_directory, "--cpu")
    assert f"Mean AP = {max(scores.values()):.4f}" in stdout

    run_command(*command, "--output", "unvalidated")
    last_path = get_snapshot_path("out", 45)
    assert last_path.read_bytes() == get_snapshot_path("unvalidated", 45).read_bytes()
    assert read_weights(last_path).info.box_form == "folded"


def test_validation_rejects_mismatched_test_net_before_training(train, data_directory, tmp_path):
    model = copy_tiny_model(tmp_path, test=[('name: "fc7"', 'name: "fc7_new"')])
    status, stdout, stderr = train("--val", f"{data_directory}:trainval", model=model)
    assert status == 1
    assert "layer 'fc7_new'" in stderr
    assert "Iteration 0" not in stdout


def test_validation_requires_test_net(train, data_directory, tmp_path):
    model = copy_tiny_model(tmp_path)
    (model / "test.prototxt").unlink()
    assert "name it with --def" in train("--val", data_directory, model=model)[2]


def test_train_accepts_roi_sample_below_its_quota(train, data_directory):
    # py-faster-rcnn fails on a float index in this case.
    overrides = "--set", "TRAIN.BATCH_SIZE", 4001, "TRAIN.FG_FRACTION", 0.33
    assert train("--iters", 2, "--val", f"{data_directory}:trainval", *overrides)[0] == 0
