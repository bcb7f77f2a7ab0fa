"""Tests of `caffe-lite reval` on py-faster-rcnn's detections.pkl."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from support.detectors import format_voc_object, write_voc
from support.labeled import CAT_BOX, CAT_XML, create_file

CAT_ID = 8
DOG_ID = 12
DOG_XML = format_voc_object("dog", (41, 1, 60, 20))


@pytest.fixture
def reval(tmp_path):
    """The command for a VOC set whose first image is missing and whose second has a duplicate."""
    images = dict.fromkeys("cba", CAT_XML + DOG_XML)
    voc_directory = write_voc(tmp_path / "VOCdevkit2007/VOC2007", images, "test")
    (voc_directory / "JPEGImages/c.jpg").unlink()
    all_boxes = [[[], [], []] for _ in range(21)]
    cat_rows = [[0, 0, 9, 9, 1]], [[11, 20, 29, 49, 0.8], [*CAT_BOX, 0.9]], [[*CAT_BOX, 0.7]]
    all_boxes[CAT_ID] = [np.array(rows, np.float32) for rows in cat_rows]
    all_boxes[DOG_ID][2] = np.array([[*CAT_BOX, 0.95]], np.float32)
    create_file(tmp_path / "run/detections.pkl", pickle.dumps(all_boxes, 2))
    return "reval", "run", "--skip-unusable", "--set", "DATA_DIR", tmp_path


def test_reval_scores_pickle_and_writes_only_beside_it(run_command, reval):
    assert f"AP for cat = {(6 + 5 * 2 / 3) / 11:.4f}" in run_command(*reval)[1]
    assert Path("run/report_test.html").exists()
    assert not Path("VOCdevkit2007/results").exists()


def test_reval_nms_removes_duplicates_at_configured_threshold(run_command, reval):
    assert "AP for cat = 1.0000" in run_command(*reval, "--nms")[1]
    assert "AP for cat = 0.8485" in run_command(*reval, "--nms", "--set", "TEST.NMS", 0.99)[1]


@pytest.mark.parametrize("flag", ["--comp", "--matlab"])
def test_reval_writes_into_devkit_on_request(run_command, reval, flag):
    status, stdout, _ = run_command(*reval, flag)
    assert status == 0
    assert ("MATLAB is not run" in stdout) == (flag == "--matlab")
    results = Path("VOCdevkit2007/results/VOC2007/Main/comp4_det_test_cat.txt").read_text()
    assert results.startswith("b 0.900 11.0 21.0 30.0 50.0\n")


def test_reval_requires_classes_if_detections_contradict_dataset_order(run_command, tmp_path):
    write_voc(tmp_path / "data", {"a": CAT_XML + DOG_XML}, "test")
    all_boxes = [[[]], [np.array([[40, 0, 59, 19, 0.9]])], [np.array([[*CAT_BOX, 0.9]])]]
    create_file(tmp_path / "detections.pkl", pickle.dumps(all_boxes, 2))
    command = "reval", "detections.pkl", "--imdb", "data:test"
    status, _, stderr = run_command(*command)
    assert status == 1
    assert "fit the order dog,cat" in stderr
    assert "Mean AP = 1.0000" in run_command(*command, "--classes", "dog,cat")[1]


def test_reval_names_both_files_if_neither_exists(run_command):
    assert "detections.npz nor" in run_command("reval", "nowhere")[2]


def test_reval_rejects_repeated_class_name(run_command, reval):
    assert "each once" in run_command(*reval, "--classes", "cat,Cat")[2]


@pytest.mark.parametrize(
    ("all_boxes", "expected_message"),
    [
        ([[[]] * 4] * 21, "is for 4 images"),
        ([[[]] * 3, [[]] * 3, [[]]], "an entry for each image"),
        ([np.zeros((1, 4))] * 3, "pickle of a list of lists"),
        ([[np.array([[0, 0, 300, 9, 1]])] * 3] * 21, "b.jpg lies outside"),
    ],
)
def test_reval_rejects_pickle_that_does_not_fit(run_command, reval, all_boxes, expected_message):
    Path("run/detections.pkl").write_bytes(pickle.dumps(all_boxes))
    assert expected_message in run_command(*reval)[2]
