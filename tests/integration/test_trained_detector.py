"""Weights that a Trainer wrote, loaded by Net and Detector."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import Weights, read_weights, write_weights

from support.detectors import copy_tiny_model
from support.paths import TINY_MODEL_DIRECTORY

TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"


@pytest.fixture
def detector(trained_weights):
    return caffe.Detector(TEST_NET, trained_weights)


@pytest.fixture
def image_path(shapes_directory):
    return shapes_directory / "JPEGImages/000210.jpg"


def test_copy_from_clears_model_info_only_for_complete_weights(trained_weights):
    net = caffe.Net(TEST_NET, trained_weights, caffe.TEST)
    weights = read_weights(trained_weights)
    net.copy_from(Weights(weights.layers[:3]))
    assert net.info == weights.info
    net.copy_from(Weights(weights.layers))
    assert net.info == ModelInfo()


def test_detector_takes_classes_and_scales_from_weights(detector):
    assert detector.classes == ["circle", "square", "triangle"]
    assert detector.net.cfg.TEST.SCALES == (160,)


def test_detector_applies_user_settings_over_stored_settings(trained_weights):
    cfg = caffe.Config()
    cfg.TEST.NMS = 0.4
    cfg.update_from_list(["TEST.MAX_SIZE", "1000"])
    test_cfg = caffe.Detector(TEST_NET, trained_weights, cfg).net.cfg.TEST
    assert (test_cfg.NMS, test_cfg.MAX_SIZE, test_cfg.SCALES) == (0.4, 1000, (160,))


def test_detector_rejects_diverged_weights(trained_weights):
    weights = read_weights(trained_weights)
    weights.layers[1].blobs[1] = np.full(16, np.nan)
    with pytest.raises(caffe.CaffeError, match=r"layer 'conv1'.* NaN"):
        caffe.Detector(TEST_NET, weights)


def test_detector_rejects_weights_that_lack_a_layer(trained_weights, tmp_path):
    weights = read_weights(trained_weights)
    weights.layers = [layer for layer in weights.layers if layer.name != "cls_score"]
    path = tmp_path / "incomplete.caffemodel"
    write_weights(path, weights)
    with pytest.raises(
        caffe.CaffeError, match=r"test.prototxt:\d+: layer 'cls_score':.* no weights"
    ):
        caffe.Detector(TEST_NET, path)


def test_detector_rejects_anchors_that_differ_from_training(trained_weights, tmp_path):
    model = copy_tiny_model(tmp_path, test=[("[2, 3, 4]", "[2, 4, 8]")])
    with pytest.raises(caffe.CaffeError, match=r"test.prototxt:\d+: .* trained with 32x32, 48x48"):
        caffe.Detector(model / "test.prototxt", trained_weights)


def test_detect_gives_same_results_for_paths_and_for_arrays_on_threads(detector, shapes_directory):
    paths = sorted(shapes_directory.glob("JPEGImages/00021*"))
    expected = [detector.detect(path) for path in paths]
    for detections in expected:
        assert detections[0].score == max(detection.score for detection in detections)
    images = [cv2.imread(str(path)) for path in paths]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(detector.detect, images)) == expected


def test_detect_accepts_grayscale_array(detector, image_path):
    gray = cv2.imread(str(image_path), cv2.IMREAD_GRAYSCALE)
    assert detector.detect(gray) == detector.detect(np.dstack([gray] * 3))


def test_detect_rejects_channels_first_array(detector):
    with pytest.raises(caffe.CaffeError, match="height, width, 3"):
        detector.detect(np.zeros((3, 50, 50)))


def test_detect_truncates_at_max_detections_but_keeps_ties(device, detector, image_path):
    detector.net.cfg.TEST.NMS = 1.0
    all_detections = detector.detect(image_path, np.array(-1.0), max_detections=0)
    assert len(all_detections) == 3 * detector.net.blobs["rois"].num
    assert len(all_detections) > 128
    assert detector.detect(image_path, -1, np.inf) == all_detections
    for max_detections in (1, 40, 150.0):
        min_score = all_detections[int(max_detections) - 1].score
        expected = [detection for detection in all_detections if detection.score >= min_score]
        assert detector.detect(image_path, -1, max_detections) == expected

    for blob in detector.net.params["cls_score"]:
        blob.data[...] = 0  # All scores are now equal.
    tied_class_ids = [detection.class_id for detection in detector.detect(image_path, 0, 1)]
    assert tied_class_ids == sorted(detection.class_id for detection in all_detections)


def test_detect_finds_same_boxes_in_large_image_with_antialiasing(trained_weights, image_path):
    large_image = np.kron(cv2.imread(str(image_path)), np.ones((5, 5, 1), np.uint8))

    def detect(antialias):
        cfg = caffe.Config(ANTIALIAS=antialias)
        return caffe.Detector(TEST_NET, trained_weights, cfg).detect(large_image, 0.8)

    expected = detect(antialias=False)
    assert expected
    for actual_detection, expected_detection in zip(detect(antialias=True), expected, strict=True):
        assert actual_detection.label == expected_detection.label
        np.testing.assert_allclose(actual_detection.box, expected_detection.box, atol=0.5)
