"""Tests of the evaluation of a dataset in its metric."""

import logging

import pytest

from caffe_lite.evaluation.detection_table import DetectionTable
from caffe_lite.evaluation.evaluator import evaluate_detections

from support.evaluations import LEFT_BOX, RIGHT_BOX, make_dataset, make_detection


def capture_logged_results(evaluation, caplog):
    with caplog.at_level(logging.INFO, "caffe_lite"):
        evaluation.log_results()
    return caplog.messages


def test_class_ap_is_zero_without_detections_and_none_without_objects(pet_evaluation):
    expected = {"cat": pytest.approx(5 / 9), "dog": 0, "bird": None}
    assert pet_evaluation.compute_class_aps() == expected


@pytest.mark.parametrize(("metric", "expected"), [("area", 5 / 9 / 2), ("voc07", 6 / 11 / 2)])
def test_mean_ap_defaults_to_metric_of_dataset(pet_evaluation, metric, expected):
    pet_evaluation.dataset.metric = metric
    assert pet_evaluation.compute_mean_ap() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("objects_by_file", "detections", "expected"),
    [
        ({"a.jpg": [("cat", LEFT_BOX)]}, [[]], 0),
        ({"a.jpg": []}, [[make_detection("cat", 1, LEFT_BOX)]], None),
        ({}, [], None),
    ],
    ids=["no detections", "no objects", "no images"],
)
def test_mean_ap_handles_empty_inputs(objects_by_file, detections, expected):
    evaluation = evaluate_detections(make_dataset(objects_by_file), detections, ["cat"])
    assert evaluation.compute_mean_ap() == expected


def test_evaluate_detections_extends_prebuilt_table_with_unknown_classes():
    dataset = make_dataset({"a.jpg": [("cat", LEFT_BOX), ("fox", RIGHT_BOX)]})
    detections = [[make_detection("cat", 0.9, LEFT_BOX)]]
    table = DetectionTable(detections, ["cat"])
    evaluation = evaluate_detections(dataset, detections, ["cat"], table=table)
    assert evaluation.compute_class_aps() == {"cat": 1, "fox": 0}


def test_evaluate_detections_gives_no_ap_if_any_image_lacks_annotations(pet_evaluation, caplog):
    pet_evaluation.dataset.examples[1].objects = None
    evaluation = evaluate_detections(pet_evaluation.dataset, pet_evaluation.detections, ["cat"])
    assert evaluation.compute_class_aps() == {}
    assert evaluation.compute_mean_ap() is None
    assert evaluation.matched_detection_indices == []
    messages = capture_logged_results(evaluation, caplog)
    assert messages == ["pets is not annotated, so there is no AP to report"]


def test_log_results_prints_each_class_and_then_the_mean(pet_evaluation, caplog):
    assert capture_logged_results(pet_evaluation, caplog)[1:] == [
        "AP for cat = 0.5556",
        "AP for dog = 0.0000",
        "AP for bird = n/a",
        "By VOC 2007's 11 points, the mean is 0.2727",
        "Mean AP = 0.2778",
    ]


def test_log_results_lists_unknown_classes_with_files_and_counts(caplog):
    dataset = make_dataset(
        {
            "a.jpg": [("CIRCLE", LEFT_BOX), ("cirlce", RIGHT_BOX)],
            "b.jpg": [("cirlce", LEFT_BOX), ("cirlce", RIGHT_BOX)],
        }
    )
    messages = capture_logged_results(evaluate_detections(dataset, [[], []], ["circle"]), caplog)
    assert messages[0].splitlines()[1:] == ["  'cirlce': 3 in b.jpg (2), a.jpg (1)"]
    assert "AP for cirlce = 0.0000" in messages
    assert "CIRCLE" not in caplog.text
