import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.export import to_onnx
from caffe_lite.structures.soft_nms import LINEAR, apply_soft_nms

from support.paths import TINY_MODEL_DIRECTORY

GAUSSIAN = 2
# Boxes 0 and 1 have an IoU of 0.5, box 2 overlaps no other, and box 3 duplicates box 1.
BOXES = np.array([[0, 0, 9, 4], [0, 0, 9, 9], [20, 0, 29, 9], [0, 0, 9, 9]], np.float32)
SCORES = np.array([0.8, 0.9, 0.5, 0.004], np.float32)


@pytest.fixture
def detector(trained_weights):
    return caffe.Detector(TINY_MODEL_DIRECTORY / "test.prototxt", trained_weights)


@pytest.mark.parametrize(
    ("method", "iou_threshold", "decayed_score"),
    [(LINEAR, 0.3, 0.4), (LINEAR, 0.5, 0.8), (GAUSSIAN, 0.3, 0.8 * np.exp(-0.5))],
)
def test_apply_soft_nms_decays_scores_of_overlapping_boxes(method, iou_threshold, decayed_score):
    selected = apply_soft_nms(BOXES, SCORES, method, iou_threshold)
    assert dict(selected) == pytest.approx({1: 0.9, 0: decayed_score, 2: 0.5})
    scores = [score for _, score in selected]
    assert scores == sorted(scores, reverse=True)


def test_detector_with_soft_nms_keeps_boxes_that_nms_drops(device, detector, shapes_directory):
    image_path = shapes_directory / "JPEGImages/000001.jpg"
    hard_detections = detector.detect(image_path)
    detector.net.cfg.TEST.SOFT_NMS = LINEAR
    soft_detections = detector.detect(image_path)
    assert soft_detections[0] == hard_detections[0]
    assert soft_detections[0].roi == hard_detections[0].roi
    assert len(soft_detections) > len(hard_detections)
    assert detector.detect(image_path, max_detections=2) == soft_detections[:2]


def test_to_onnx_rejects_detector_with_soft_nms(detector):
    detector.net.cfg.TEST.SOFT_NMS = LINEAR
    with pytest.raises(caffe.CaffeError, match="SOFT_NMS"):
        to_onnx(detector)
