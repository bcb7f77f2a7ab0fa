"""Counts and sizes of a dataset's objects."""

import numpy as np
import pytest

from caffe_lite.datasets.statistics import ALL_CLASSES, Count, count_objects, measure_box_sizes

from support.detectors import format_voc_object
from support.labeled import CAT_XML, create_labeled_images, format_object, open_path


@pytest.fixture
def dataset(tmp_path):
    difficult_cat = format_voc_object("cat", (1, 1, 60, 10), difficult=1)
    create_labeled_images(tmp_path / "train", "a", CAT_XML + difficult_cat)
    create_labeled_images(tmp_path / "train", "b")
    create_labeled_images(tmp_path / "train", "c", objects="")
    create_labeled_images(tmp_path / "test", "d", format_object("dog"))
    return open_path(tmp_path)


def test_count_objects_includes_absent_classes_and_empty_images(dataset):
    counts = count_objects(dataset)
    assert counts.by_class == {"cat": Count(image_count=2, box_count=3), "dog": Count(0, 0)}
    assert counts.total == Count(image_count=3, box_count=3)
    assert counts.empty_image_count == 1
    assert counts.difficult_count == 1
    assert not counts.has_crowds


def test_measure_box_sizes_omits_absent_classes(dataset):
    sizes = measure_box_sizes(dataset)
    assert list(sizes) == ["cat", ALL_CLASSES]
    np.testing.assert_allclose(sizes["cat"].percentiles, np.sqrt(600))
    assert sizes["cat"].median_aspect_ratio == pytest.approx(20 / 30)
