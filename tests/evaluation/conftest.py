"""Fixtures of the evaluation tests."""

import pytest

from caffe_lite.evaluation.evaluator import evaluate_detections

from support.evaluations import LEFT_BOX, LOWER_BOX, RIGHT_BOX, make_dataset, make_detection


@pytest.fixture
def pet_evaluation():
    """An evaluation with a duplicate, a difficult object, an empty image and an absent class."""
    dataset = make_dataset(
        {
            "a.jpg": [("cat", LEFT_BOX), ("Cat", RIGHT_BOX), ("cat", LOWER_BOX, True)],
            "empty.jpg": [],
            "b.jpg": [("dog", LEFT_BOX), ("cat", RIGHT_BOX)],
        }
    )
    detections = [
        [
            make_detection("cat", 0.6, LEFT_BOX),
            make_detection("cat", 0.9, LEFT_BOX),
            make_detection("cat", 0.95, LOWER_BOX),
        ],
        [make_detection("cat", 0.8, LEFT_BOX), make_detection("bird", 0.7, LEFT_BOX)],
        [make_detection("cat", 0.5, LEFT_BOX), make_detection("cat", 0.7, RIGHT_BOX)],
    ]
    return evaluate_detections(dataset, detections, ["cat", "dog", "bird"])
