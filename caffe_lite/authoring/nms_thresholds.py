"""NMS thresholds that keep overlapping objects of one class from suppressing each other."""

import logging
import math

import numpy as np

from caffe_lite.authoring.anchor_fitting import compute_balanced_quantiles
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.structures.boxes import compute_ious

log = logging.getLogger("caffe_lite")

_DEFAULT_THRESHOLD = 0.4
_MAX_THRESHOLD = 0.8
_DEFAULT_RPN_THRESHOLD = 0.7
_QUANTILE = 0.95
_MARGIN = 0.1
"""Predicted boxes overlap more than labeled boxes do, and proposals more than detections."""
_DUPLICATE_IOU = 0.9
"""Two boxes with a higher IoU count as one object that was labeled twice."""
_MAX_IMAGES = 2000
_MAX_OBJECTS_PER_IMAGE = 200


def fit_nms_thresholds(dataset: Dataset) -> dict[str, float]:
    """Return the TEST thresholds for `dataset`, by dotted key."""
    ious, class_ids = _compute_neighbor_ious(dataset)
    iou = compute_balanced_quantiles(ious, class_ids, [_QUANTILE]).item()
    if iou <= _DEFAULT_THRESHOLD:
        return {"TEST.NMS": _DEFAULT_THRESHOLD}
    threshold = round(min(iou + _MARGIN, _MAX_THRESHOLD), 2)
    log.info("Objects of one class overlap by IoU %.2f, so TEST.NMS is %g", iou, threshold)
    return {
        "TEST.NMS": threshold,
        "TEST.RPN_NMS_THRESH": round(max(threshold + _MARGIN, _DEFAULT_RPN_THRESHOLD), 2),
    }


def _compute_neighbor_ious(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each sampled object's maximum IoU within its class, and its class; both are (G,)."""
    objects_by_image = [
        example.objects
        for example in dataset.examples
        if example.objects and not example.objects.difficult.all()
    ]
    max_ious = []
    sampled_class_ids = []
    for objects in objects_by_image[:: math.ceil(len(objects_by_image) / _MAX_IMAGES)]:
        boxes = objects.boxes[~objects.difficult]
        class_ids = objects.get_class_ids(dataset.classes)[~objects.difficult]
        step = math.ceil(len(boxes) / _MAX_OBJECTS_PER_IMAGE)
        pair_ious = compute_ious(boxes[::step], boxes)
        is_neighbor = (class_ids[::step, None] == class_ids) & (pair_ious <= _DUPLICATE_IOU)
        max_ious.append(pair_ious.max(axis=1, where=is_neighbor, initial=0))
        sampled_class_ids.append(class_ids[::step])
    return np.concatenate(max_ious), np.concatenate(sampled_class_ids)
