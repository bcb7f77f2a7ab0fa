"""Fitting the input size and the anchors to a dataset."""

from pathlib import Path

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.authoring.anchor_fitting import fit_anchors
from caffe_lite.datasets.dataset import Dataset, Example, Objects
from caffe_lite.evaluation.anchor_coverage import compute_anchor_coverage


def make_single_box_dataset(image_size, **classes):
    """Return images with one box each. Each class is given as (width, height, box count)."""
    rng = np.random.default_rng(0)
    examples = []
    for name, (width, height, count) in classes.items():
        for _ in range(count):
            x, y = rng.uniform(0, np.subtract(image_size[::-1], (width, height)))
            boxes = np.array([[x, y, x + width - 1, y + height - 1]])
            objects = Objects([name], boxes, np.zeros(1, bool))
            examples.append(Example(str(len(examples)), Path(), objects, image_size))
    return Dataset("synthetic", "all", examples, sorted(classes))


def make_jittered_dataset(image_size, box_sizes, seed=0):
    """Return 30 images with one box of each (width, height), scaled by 0.8 to 1.2."""
    rng = np.random.default_rng(seed)
    class_names = [str(box_size) for box_size in box_sizes]
    examples = []
    for index in range(30):
        extents = np.array(box_sizes) * rng.uniform(0.8, 1.2, (len(box_sizes), 1))
        corners = rng.uniform(0, np.array(image_size[::-1]) - extents)
        boxes = np.hstack([corners, corners + extents - 1])
        objects = Objects(class_names, boxes, np.zeros(len(boxes), bool))
        examples.append(Example(str(index), Path(), objects, image_size))
    return Dataset("synthetic", "all", examples, sorted(class_names))


def measure_coverage(dataset, fit):
    return compute_anchor_coverage(
        dataset, [fit.build_anchors()], short_side=fit.short_side, max_size=fit.max_size
    )


@pytest.mark.parametrize(
    ("image_size", "box_sizes", "expected_short_side"),
    [
        ((3000, 4000), [(1500, 2000)], 384),
        ((3000, 4000), [(120, 120), (900, 900)], 900),
        ((720, 1280), [(30, 150), (200, 40)], 864),
        ((64, 64), [(30, 30)], 160),
        ((200, 2000), [(100, 60)], 200),
    ],
)
def test_fit_anchors_covers_unseen_boxes_of_same_distribution(
    image_size, box_sizes, expected_short_side
):
    fit = fit_anchors(make_jittered_dataset(image_size, box_sizes), caffe.Config())
    coverage = measure_coverage(make_jittered_dataset(image_size, box_sizes, seed=1), fit)
    assert fit.short_side == pytest.approx(expected_short_side, rel=0.07)
    assert np.mean(coverage.best_ious >= 0.5) >= 0.9
    assert not coverage.examples_without_anchors
    assert len(fit.build_anchors().base_anchors) <= 35


@pytest.mark.parametrize(
    ("image_size", "box_size", "feat_stride", "expected_short_side"),
    [((3000, 4000), 20, 16, 4064), ((3000, 4000), 20, 8, 2400), ((200, 200), 8, 16, 704)],
)
def test_fit_anchors_enlarges_input_until_small_objects_are_covered(
    image_size, box_size, feat_stride, expected_short_side
):
    dataset = make_single_box_dataset(image_size, dot=(box_size, box_size, 400))
    fit = fit_anchors(dataset, caffe.Config(), feat_stride)
    assert fit.short_side == expected_short_side
    assert np.mean(measure_coverage(dataset, fit).best_ious >= 0.5) > 0.6


@pytest.mark.parametrize(
    ("image_size", "box_size"),
    [((6000, 8000), (12, 12)), ((200, 200), (3, 3)), ((3000, 4000), (3, 90))],
)
def test_fit_anchors_raises_when_no_feasible_size_covers_class(image_size, box_size):
    dataset = make_single_box_dataset(image_size, dot=(*box_size, 10), large=(150, 150, 50))
    with pytest.raises(caffe.CaffeError, match=r"'dot' is too small.*tiles.*TEST.SCALES \["):
        fit_anchors(dataset, caffe.Config())


@pytest.mark.parametrize(("box_size", "expected_short_side"), [(40, 2112), (5, 384)])
def test_fit_anchors_enlarges_input_for_small_minority_of_class_if_feasible(
    box_size, expected_short_side
):
    dataset = make_single_box_dataset((3000, 4000), car=(400, 400, 6))
    dataset.examples += make_single_box_dataset((3000, 4000), car=(box_size, box_size, 4)).examples
    assert fit_anchors(dataset, caffe.Config()).short_side == expected_short_side


def test_fit_anchors_accepts_class_of_one_tiny_box():
    dataset = make_single_box_dataset((3000, 4000), stray=(3, 3, 1), large=(900, 900, 50))
    assert fit_anchors(dataset, caffe.Config()).short_side == 1024


def test_fit_anchors_keeps_user_size_and_warns_when_objects_are_too_small(caplog):
    cfg = caffe.Config()
    cfg.update({"TEST.SCALES": [600]})
    dataset = make_single_box_dataset((3000, 4000), dot=(20, 20, 10))
    assert fit_anchors(dataset, cfg).short_side == 600
    assert "'dot' measures 4 px" in caplog.text
