"""Files written by earlier format versions, which every later release must open and resume.

The files in tests/stored are never regenerated.
"""

import json
import shutil

import pytest

import caffe_lite as caffe
from caffe_lite.config import Config
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.workflows.alternating import AlternatingTrainer
from caffe_lite.proto.model_info import ModelInfo

from support.detectors import format_voc_object, write_voc
from support.paths import REPOSITORY_ROOT

STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored"


@pytest.fixture
def data_directory(tmp_path):
    """The one-image dataset that the stored runs were trained on."""
    return write_voc(tmp_path / "data", {"a": format_voc_object("cat", (11, 11, 45, 45))})


@pytest.fixture
def resume_training(run_command, data_directory):
    """A function that trains to iteration 3, checks that it resumed at 2, and returns the log."""

    def resume(solver_path, *arguments):
        imdb = f"{data_directory}:trainval"
        status, output, _ = run_command(
            "train", "--solver", solver_path, "--imdb", imdb, "--iters", 3, *arguments
        )
        assert status == 0
        assert "at iteration 2" in output
        return output

    return resume


def copy_stored_run(name, tmp_path):
    return shutil.copytree(STORED_DIRECTORY / name, tmp_path / "run")


def get_model_paths(name):
    directory = STORED_DIRECTORY / name
    return directory / "test.prototxt", directory / "snap_iter_2.caffemodel"


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_solver_restores_version_1_state(monkeypatch, suffix):
    monkeypatch.chdir(STORED_DIRECTORY / "v1")
    solver = caffe.get_solver("solver.prototxt")
    solver.restore(f"snap_iter_2.solverstate{suffix}")
    assert solver.iter == 2
    assert solver.net.context.seed == 11
    expected_info = ModelInfo(["cat"], "normalized", [0.0] * 4, [0.1] * 4, {"TEST.NMS": 0.4})
    assert solver.net.info == expected_info
    # Two steps at learning rate 1 and momentum 0.5, on a gradient of 1, leave a history of 1.5.
    assert solver.net.params["fc"][1].data.tolist() == [-2.5]
    solver.step(1)
    assert solver.net.params["fc"][1].data.tolist() == [-4.25]


def test_detector_reads_version_2_record():
    detector = caffe.Detector(*get_model_paths("v2"))
    assert detector.classes == ["cat"]
    assert detector.net.cfg.TEST.SCALES == (60,)
    assert detector.net.info.geometry["anchors"] == ["32x32 every 16 px"]


def test_train_resumes_version_2_run(resume_training, tmp_path):
    directory = copy_stored_run("v2", tmp_path)
    output = resume_training(directory / "solver.prototxt", "--output", directory, "--resume")
    assert "seed 11" in output
    assert "warning" not in output
    assert len((directory / "metrics.jsonl").read_text().splitlines()) == 2


def test_proposer_reads_version_3_rpn_with_mean_image(data_directory):
    proposer = caffe.Proposer(*get_model_paths("v3/rpn"))
    assert proposer.net.cfg.PIXEL_MEANS.shape == (2, 2, 3)
    assert len(proposer.propose(data_directory / "JPEGImages/a.jpg")[0]) > 0


def test_detector_reads_version_3_fast_rcnn(data_directory):
    detector = caffe.Detector(*get_model_paths("v3/fast_rcnn"))
    detections = detector.detect(data_directory / "JPEGImages/a.jpg", 0, proposals=[[9, 9, 40, 40]])
    assert detections[0].label == "cat"


@pytest.mark.parametrize(
    ("name", "rpn_std_count", "box_std_count"), [("v3/rpn", 4, 0), ("v3/fast_rcnn", 0, 8)]
)
def test_train_resumes_version_3_run_with_measured_statistics(
    resume_training, tmp_path, name, rpn_std_count, box_std_count
):
    directory = copy_stored_run(name, tmp_path)
    info = Checkpoint.read(directory).info
    assert len(info.rpn_stds) == rpn_std_count
    assert len(info.box_stds) == box_std_count
    arguments = "--output", directory, "--resume", "--set", "TRAIN.PROPOSAL_METHOD", "gt"
    assert "warning" not in resume_training(directory / "solver.prototxt", *arguments)


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_solver_restores_plateau_state(suffix):
    # The loss is the bias, which rises by the learning rate, so the first loss stays the minimum.
    directory = STORED_DIRECTORY / "v3/plateau"
    solver = caffe.get_solver(directory / "solver.prototxt")
    solver.restore(directory / f"snap_iter_4.solverstate{suffix}")
    plateau = solver.schedule.plateau
    assert plateau.step_count == 1
    assert plateau.state.iter_last_event == 2
    assert solver.smoothed_loss == 2.25
    solver.step(2)
    assert plateau.step_count == 2
    assert solver.net.params["fc"][1].data.tolist() == [3.75]


def test_train_resumes_run_of_two_ranks_and_appends_metrics(resume_training, tmp_path):
    directory = copy_stored_run("v3/ranks", tmp_path)
    metrics_path = directory / "metrics.jsonl"
    stored_metrics = metrics_path.read_text()
    output = resume_training(STORED_DIRECTORY / "v2/solver.prototxt", "--resume", directory)
    assert "iter_size x ranks was 2 and is 1\n" in output
    assert "Kept" not in output
    assert json.loads(metrics_path.read_text().removeprefix(stored_metrics))["iteration"] == 3


def test_alternating_trainer_compares_stage_lengths_with_stored_record(tmp_path, data_directory):
    directory = copy_stored_run("v3/alt_opt", tmp_path)
    (directory / "fast_rcnn_stage2_iter_1.caffemodel").touch()
    dataset = open_imdb(f"{data_directory}:trainval", "")
    with pytest.raises(caffe.CaffeError, match="the length of stage1_rpn was 2 and is 3"):
        AlternatingTrainer(directory, dataset, Config(), [3, 2, 2, 2])._check_record(directory)
    AlternatingTrainer(directory, dataset, Config(), [2, 2, 2, 2])._check_record(directory)
