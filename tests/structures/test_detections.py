"""`Detection` and its array form."""

import pickle

import numpy as np
import pytest

from caffe_lite.structures.detections import Detection, DetectionArray, concatenate_rows

FIELDS = ("cat", 2, 0.5, (1.0, 2.0, 3.0, 4.0))


@pytest.fixture
def detection():
    detection = Detection(*FIELDS)
    detection.roi = 7
    detection.features = {"fc7": np.arange(3)}
    return detection


def test_detection_with_features_behaves_as_tuple_of_four(detection):
    assert tuple(detection) == FIELDS
    assert detection == Detection(*FIELDS)
    assert hash(detection) == hash(FIELDS)
    assert list(detection._asdict()) == ["label", "class_id", "score", "box"]
    assert repr(detection).startswith("Detection(label=")


def test_pickle_and_replace_keep_roi_and_features(detection):
    for duplicate in (pickle.loads(pickle.dumps(detection)), detection._replace(score=0.5)):
        assert duplicate == detection
        assert duplicate.roi == 7
        np.testing.assert_array_equal(duplicate.features["fc7"], np.arange(3))


def test_pickle_accepts_detection_without_features():
    assert pickle.loads(pickle.dumps(Detection(*FIELDS))).features == {}


def test_detection_array_round_trips_detections(detection):
    detections = [detection, Detection("dog", 1, 0.25, (0, 0, 9, 9))]
    array = DetectionArray.from_detections(detections)
    assert list(array) == detections
    assert list(array[1:]) == detections[1:]


def test_concatenate_rows_skips_image_without_detections(detection):
    assert concatenate_rows([[], [detection]]).tolist() == [[1, 2, 3, 4, 0.5, 2]]
