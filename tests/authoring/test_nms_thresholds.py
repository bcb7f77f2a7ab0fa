"""Fitting the NMS thresholds to objects that overlap."""

from pathlib import Path

import numpy as np
import pytest

from caffe_lite.authoring.nms_thresholds import fit_nms_thresholds
from caffe_lite.datasets.dataset import Dataset, Example, Objects

DISJOINT_OFFSET = 200


def make_box_pairs(offsets, class_names="aa"):
    """Return a dataset whose images each have two 100 px boxes, one of `offsets` apart in x."""
    examples = []
    for offset in offsets:
        boxes = np.array([[0, 0, 99, 99], [offset, 0, offset + 99, 99]], float)
        objects = Objects(list(class_names), boxes, np.zeros(2, bool))
        examples.append(Example(str(len(examples)), Path(), objects, (100, 300)))
    return Dataset("pairs", "all", examples, sorted(set(class_names)))


@pytest.mark.parametrize(
    ("offset", "expected_threshold", "expected_rpn_threshold"), [(40, 0.53, 0.7), (10, 0.8, 0.9)]
)
def test_fit_nms_thresholds_raises_thresholds_for_overlap_within_class(
    offset, expected_threshold, expected_rpn_threshold
):
    actual = fit_nms_thresholds(make_box_pairs([offset, DISJOINT_OFFSET]))
    assert actual == {"TEST.NMS": expected_threshold, "TEST.RPN_NMS_THRESH": expected_rpn_threshold}


@pytest.mark.parametrize(
    ("offsets", "class_names"),
    [([50], "aa"), ([25], "ab"), ([1], "aa"), ([25] + [DISJOINT_OFFSET] * 30, "aa")],
    ids=["slight", "other class", "duplicate label", "rare"],
)
def test_fit_nms_thresholds_keeps_default_for_harmless_overlap(offsets, class_names):
    assert fit_nms_thresholds(make_box_pairs(offsets, class_names)) == {"TEST.NMS": 0.4}
