"""The coverage of ground-truth boxes by anchors."""

import math
from pathlib import Path

import numpy as np
import pytest

from caffe_lite.datasets.dataset import Dataset, Example, Objects
from caffe_lite.evaluation.anchor_coverage import Anchors, compute_anchor_coverage
from caffe_lite.imaging.transforms import PreprocessOptions, compute_scaling
from caffe_lite.structures.anchors import generate_base_anchors, generate_grid_anchors
from caffe_lite.structures.boxes import compute_ious

BASE_ANCHORS = generate_base_anchors(16, (0.5, 1, 2), (8, 16, 32))
OPTIONS = PreprocessOptions(short_side=600, max_size=1000, pixel_means=np.zeros(3))


def compute_coverage(examples, allowed_border=0):
    dataset = Dataset("", "", examples, ["cat"])
    levels = [Anchors(BASE_ANCHORS, 16, allowed_border)]
    return compute_anchor_coverage(dataset, levels, short_side=600, max_size=1000)


def search_anchor_grid(boxes, image_size, allowed_border):
    """Return each box's highest IoU with any usable anchor, by exhaustive search."""
    scaling = compute_scaling(image_size, OPTIONS)
    height, width = scaling.input_size
    anchors = generate_grid_anchors(BASE_ANCHORS, math.ceil(height / 16), math.ceil(width / 16), 16)
    starts_inside = anchors[:, :2] >= -allowed_border
    ends_inside = anchors[:, 2:] < np.add((width, height), allowed_border)
    usable_anchors = anchors[(starts_inside & ends_inside).all(axis=1)]
    return compute_ious(boxes * scaling.scale, usable_anchors).max(axis=1)


@pytest.mark.parametrize("allowed_border", [0, 40, 1000])
def test_compute_anchor_coverage_equals_exhaustive_search(allowed_border):
    rng = np.random.default_rng(0)
    examples = []
    expected_ious = []
    for size in ((375, 500), (333, 901), (640, 427), (375, 500)):
        boxes = np.sort(rng.uniform(0, size[::-1], (30, 2, 2)), axis=1).reshape(-1, 4)
        is_difficult = np.arange(30) == 3
        examples.append(Example("a", Path(), Objects(["cat"] * 30, boxes, is_difficult), size))
        expected_ious.extend(search_anchor_grid(boxes[~is_difficult], size, allowed_border))
    coverage = compute_coverage(examples, allowed_border)
    np.testing.assert_allclose(coverage.best_ious, expected_ious, atol=1e-6)
    assert coverage.format_summary().startswith("Of 116 boxes, anchors cover")
    assert coverage.examples_without_anchors == []


def test_compute_anchor_coverage_lists_image_too_narrow_for_any_anchor():
    objects = Objects(["cat"], np.array([[10.0, 20, 29, 49]]), np.zeros(1, bool))
    examples = [
        Example("a", Path(), objects, (60, 80)),
        Example("wide", Path(), objects, (102, 1000)),
    ]
    coverage = compute_coverage(examples)
    assert [example.id for example in coverage.examples_without_anchors] == ["wide"]
    assert coverage.best_ious[1] == 0


def test_compute_anchor_coverage_takes_best_anchor_over_all_levels():
    boxes = np.array([[0.0, 0, 15, 15], [0, 0, 127, 127]])
    example = Example("a", Path(), Objects(["cat"] * 2, boxes, np.zeros(2, bool)), (600, 600))
    levels = [Anchors(boxes[:1], feat_stride=8), Anchors(boxes[1:], feat_stride=32)]
    dataset = Dataset("", "", [example], ["cat"])
    coverage = compute_anchor_coverage(dataset, levels, short_side=600, max_size=1000)
    assert coverage.best_ious.tolist() == [1, 1]
