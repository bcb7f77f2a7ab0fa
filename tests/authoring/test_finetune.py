"""Fine-tuning, from labeled images to a tested detector."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

import caffe_lite as caffe
from caffe_lite.authoring.finetune import finetune_detector
from caffe_lite.authoring.model_files import ModelOptions
from caffe_lite.backends import get_cpu_ops
from caffe_lite.detection.training.hooks import snapshot as snapshot_hooks
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.solver.solver import Solver

from support.detectors import format_voc_object, write_voc
from support.photos import copy_labeled_photos, parse_suggested_command
from support.recipes import replace_in_file

TINY_ON_CPU = ("--backbone", "tiny", "--cpu")


@pytest.fixture(scope="module")
def photos(shapes_directory, tmp_path_factory):
    return copy_labeled_photos(tmp_path_factory.mktemp("data") / "all", shapes_directory, range(10))


@pytest.fixture(scope="module")
def earlier_weights(photos, tmp_path_factory):
    """The weights after one iteration on `photos`, with PIXEL_MEANS 9."""
    options = ModelOptions(
        imdb=str(photos),
        output_directory=tmp_path_factory.mktemp("run"),
        backbone="tiny",
        settings=UserSettings(overrides=["PIXEL_MEANS", "9,9,9"]),
    )
    finetune_detector(options, choose_device=lambda _: get_cpu_ops(), iterations=1)
    return options.output_directory / "tiny_faster_rcnn_iter_1.caffemodel"


def find_mean_ap(stdout):
    return float(re.search(r"^Mean AP = (\S+)$", stdout, re.MULTILINE)[1])


def get_tested_weights(stdout):
    argv = parse_suggested_command(stdout)
    return Path(argv[argv.index("--net") + 1]).name


def test_finetune_trains_accurate_detector_from_photos(run_command, shapes_directory, tmp_path):
    data = copy_labeled_photos(tmp_path / "my photos", shapes_directory, range(150))
    status, stdout, stderr = run_command(
        "finetune", data, "--output", "my run", "--iters", 300, *TINY_ON_CPU
    )
    assert (status, stderr) == (0, "")
    assert "120 images" in stdout
    assert "30 images" in stdout
    assert stdout.splitlines()[-3].startswith("Mean AP = ")
    mean_ap = find_mean_ap(stdout)
    assert mean_ap > 0.5
    assert f"{mean_ap:.3f}" in Path("my run/report.html").read_text()

    detect_argv = parse_suggested_command(stdout)
    assert run_command(*detect_argv)[0] == 0
    (record,) = json.loads(Path("output/detections/detections.json").read_text())
    assert record["detections"]
    labels = {detection["label"] for detection in record["detections"]}
    assert labels <= {"circle", "square", "triangle"}

    test_stdout = run_command("test", *detect_argv[1:5], "--imdb", f"{data}:test", "--cpu")[1]
    assert find_mean_ap(test_stdout) == mean_ap


def test_finetune_tests_best_weights_only_with_separate_validation_set(
    run_command, shapes_directory, tmp_path
):
    copy_labeled_photos(tmp_path / "data/train", shapes_directory, range(6))
    copy_labeled_photos(tmp_path / "data/test", shapes_directory, range(6, 9))
    copy_labeled_photos(tmp_path / "val", shapes_directory, range(9, 11))
    argv = ("finetune", "data", "--iters", 3, *TINY_ON_CPU)
    stdout = run_command(*argv, "--output", "a")[1]
    assert get_tested_weights(stdout) == "tiny_faster_rcnn_iter_3.caffemodel"
    stdout = run_command(*argv, "--output", "b", "--val", "val")[1]
    assert get_tested_weights(stdout) == "tiny_faster_rcnn_best.caffemodel"
    assert "caffemodel on data:test" in stdout


def test_train_then_resumed_finetune_equals_one_run_in_moved_directory(run_command, photos):
    run_command("finetune", photos, "--output", "original", "--iters", 8, *TINY_ON_CPU)
    shutil.copytree("original", "copy", ignore=shutil.ignore_patterns("tiny*"))
    Path("train.prototxt").write_text("A net in the working directory must be ignored.")
    argv = ("train", "--solver", "copy/solver.prototxt", "--imdb", f"{photos}:train")
    argv += ("--output", "copy", "--cpu")
    assert "raise max_iter to --iters 9" in run_command(*argv, "--iters", 9)[2]
    assert run_command(*argv, "--iters", 5)[0] == 0
    assert run_command("finetune", photos, "--output", "copy", "--resume", "--cpu")[0] == 0
    name = "tiny_faster_rcnn_iter_8.caffemodel"
    assert Path("copy", name).read_bytes() == Path("original", name).read_bytes()


def test_finetune_reinitializes_heads_of_detector_with_other_classes(
    run_command, earlier_weights, tmp_path
):
    objects = {name: format_voc_object("cat", (5, 5, 40, 40 + ord(name) % 9)) for name in "abcde"}
    data = write_voc(tmp_path / "cats", objects)
    status, stdout, _ = run_command(
        "finetune", data, "--output", "m", "--iters", 1, "--weights", earlier_weights, *TINY_ON_CPU
    )
    assert status == 0
    assert re.search("reinitialized: .*cls_score, bbox_pred", stdout)
    assert re.findall(r"AP for (\w+)", stdout) == ["cat"]


def test_finetune_takes_backbone_and_settings_from_weights(run_command, photos, earlier_weights):
    argv = ("finetune", photos, "--output", "m", "--iters", 1, "--weights", earlier_weights)
    assert run_command(*argv)[0] == 0
    detector = caffe.Detector("m/test.prototxt", "m/tiny_faster_rcnn_iter_1.caffemodel")
    assert detector.net.cfg.PIXEL_MEANS.tolist() == [[[9, 9, 9]]]


def test_finetune_records_schedule_that_minutes_determine(run_command, photos):
    argv = ("finetune", photos, "--output", "m", "--minutes", 0.01, *TINY_ON_CPU)
    status, stdout, _ = run_command(*argv)
    solver = SolverDefinition.read("m/solver.prototxt").message
    assert status == 0
    assert get_tested_weights(stdout) == f"tiny_faster_rcnn_iter_{solver.max_iter}.caffemodel"
    assert solver.max_iter < 5000
    assert solver.warmup_iter <= solver.max_iter // 4


def test_finetune_detector_counts_minutes_from_start_time(photos, tmp_path, monkeypatch):
    def check_deadline(trainer, splits, deadline):
        assert deadline < time.monotonic()
        raise SystemExit

    monkeypatch.setattr("caffe_lite.authoring.finetune._train_detector", check_deadline)
    options = ModelOptions(imdb=str(photos), output_directory=tmp_path / "m", backbone="tiny")
    with pytest.raises(SystemExit):
        finetune_detector(
            options,
            choose_device=lambda _: get_cpu_ops(),
            minutes=10,
            start_time=time.monotonic() - 601,
        )


def test_finetune_resumes_from_recovery_snapshot_with_edited_files(
    run_command, photos, monkeypatch
):
    run_iteration = Solver.run_iteration

    def crash_at_iteration_3(solver):
        if solver.iter == 3:
            raise SystemExit
        return run_iteration(solver)

    argv = ("finetune", photos, "--output", "m", *TINY_ON_CPU)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(snapshot_hooks, "RECOVERY_INTERVAL_SECONDS", 0)
        patch.setattr(Solver, "run_iteration", crash_at_iteration_3)
        run_command(*argv, "--iters", 6)
    assert {path.stem for path in Path("m").glob("*iter*")} == {"tiny_faster_rcnn_iter_3"}

    replace_in_file(Path("m/cfg.yml"), "USE_FLIPPED: true", "USE_FLIPPED: false")
    status, stdout, _ = run_command(*argv, "--resume")
    assert status == 0
    assert "stopped: TRAIN.USE_FLIPPED was True and is False\n" in stdout
    finished_stdout = run_command(*argv, "--resume", "--minutes", 1)[1]
    assert parse_suggested_command(finished_stdout) == parse_suggested_command(stdout)

    replace_in_file(Path("m/train.prototxt"), "'scales': [", "'scales': [1")
    assert "was trained with" in run_command(*argv, "--resume")[2]


def test_finetune_rejects_resume_without_earlier_run(run_command, photos):
    stderr = run_command("finetune", photos, "--output", "m", "--resume")[2]
    assert "leave out --resume" in stderr
    assert not Path("m").exists()
