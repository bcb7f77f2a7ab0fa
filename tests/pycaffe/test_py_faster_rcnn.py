"""The box functions that py-faster-rcnn's scripts import."""

import numpy as np

from caffe_lite.pycaffe.py_faster_rcnn.bbox_transform import (
    bbox_transform,
    bbox_transform_inv,
    clip_boxes,
)
from caffe_lite.pycaffe.py_faster_rcnn.nms_wrapper import nms
from caffe_lite.structures.boxes import compute_ious

from support.nets import assert_close


def draw_boxes(seed):
    return np.random.default_rng(seed).uniform(0, 30, (40, 2, 2)).cumsum(1).reshape(40, 4)


def test_bbox_transform_inv_inverts_transform_for_each_class():
    rois = draw_boxes(0)
    gt_boxes = draw_boxes(1)
    deltas = np.tile(bbox_transform(rois, gt_boxes), 2)
    expected = gt_boxes + np.array([0, 0, 1, 1])  # py-faster-rcnn's decoding adds one pixel.
    assert_close(bbox_transform_inv(rois, deltas), np.tile(expected, 2))


def test_bbox_transform_inv_accepts_no_boxes():
    assert bbox_transform_inv(np.zeros((0, 4)), np.zeros((0, 8))).shape == (0, 8)


def test_clip_boxes_works_in_place_on_each_class():
    boxes = np.tile(draw_boxes(0), 2)
    assert clip_boxes(boxes, (20, 25, 3)) is boxes
    assert boxes[:, 0::2].max() == 24
    assert boxes[:, 1::2].max() == 19


def test_nms_matches_greedy_reference():
    boxes = draw_boxes(0)
    scores = np.random.default_rng(2).random(len(boxes))
    expected = []
    for index in np.argsort(-scores):
        if (compute_ious(boxes[[index]], boxes[expected]) <= 0.3).all():
            expected.append(index)
    assert nms(np.column_stack([boxes, scores]), 0.3) == expected


def test_nms_accepts_no_detections():
    assert nms(np.zeros((0, 5)), 0.3) == []
