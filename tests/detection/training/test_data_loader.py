"""The stream of training images."""

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.detection.training.data_loader import DataLoader

from support.detectors import format_voc_object, write_voc

CAT_XML = format_voc_object("cat", (11, 21, 30, 50))


@pytest.fixture
def cat_directory(tmp_path):
    return write_voc(tmp_path, {"a": CAT_XML})


def make_loader(directory, seed=0, antialias=False, **train_settings):
    cfg = caffe.Config(ANTIALIAS=antialias)
    cfg.update({"TRAIN.SCALES": [120]})
    cfg.update({f"TRAIN.{key}": value for key, value in train_settings.items()})
    dataset = open_directory_split(directory, "trainval")
    return DataLoader(dataset, dataset.classes, cfg, seed)


def load_first_sample(loader, *, flipped):
    return loader(next(index for index in range(2) if loader.get_sample(index).flipped == flipped))


def render_input(sample):
    data = np.empty((1, *sample.data.resized_size, 3), np.float32)
    get_cpu_ops().preprocess_image(sample.data, data)
    return data


def test_loader_mirrors_image_and_boxes_together(cat_directory):
    loader = make_loader(cat_directory)
    original = load_first_sample(loader, flipped=False)
    mirrored = load_first_sample(loader, flipped=True)
    np.testing.assert_allclose(
        render_input(mirrored), render_input(original)[:, :, ::-1], atol=1e-3
    )
    assert original.im_info.tolist() == [[120, 160, 2]]
    assert original.gt_boxes.tolist() == [[20, 40, 58, 98, 1]]
    assert mirrored.gt_boxes.tolist() == [[100, 40, 138, 98, 1]]


def test_loader_does_not_mirror_without_use_flipped(cat_directory):
    loader = make_loader(cat_directory, USE_FLIPPED=False)
    assert not any(loader.get_sample(index).flipped for index in range(9))


def test_each_epoch_shows_every_view_in_a_new_order(tmp_path):
    write_voc(tmp_path, dict.fromkeys("abcdef", CAT_XML))

    def list_views(indices, seed=0):
        samples = map(make_loader(tmp_path, seed).get_sample, indices)
        return [(sample.example.id, sample.flipped) for sample in samples]

    all_views = [(image_id, flipped) for image_id in "abcdef" for flipped in (False, True)]
    first_epoch = list_views(range(12))
    second_epoch = list_views(range(12, 24))
    assert sorted(first_epoch) == all_views
    assert sorted(second_epoch) == all_views
    assert second_epoch != first_epoch
    assert list_views(range(12), seed=1) != first_epoch
    assert list_views(range(24)) == first_epoch + second_epoch


def test_loader_samples_scales_and_limits_the_long_side(cat_directory):
    loader = make_loader(cat_directory, SCALES=[30, 300], MAX_SIZE=200)
    assert {loader(index).data.resized_size for index in range(20)} == {(30, 40), (150, 200)}


def test_images_of_a_pass_share_scale_and_orientation(shapes_directory):
    loader = make_loader(shapes_directory, IMS_PER_BATCH=4, SCALES=[80, 120])
    passes = [loader.get_pass_samples(pass_index) for pass_index in range(100)]
    views = {(sample.example.id, sample.flipped) for samples in passes for sample in samples}
    assert len(views) == 400
    scale_sets = {frozenset(sample.short_side for sample in samples) for samples in passes}
    assert scale_sets == {frozenset([80]), frozenset([120])}
    is_portrait_sets = [
        {sample.example.size[0] > sample.example.size[1] for sample in samples}
        for samples in passes
    ]
    assert {True} in is_portrait_sets
    assert is_portrait_sets.count({True, False}) <= 1


def test_loader_drops_difficult_objects_and_clips_boxes(tmp_path):
    difficult = format_voc_object("dog", (5, 5, 20, 20), difficult=1)
    oversized = format_voc_object("cat", (81.5, 0, 0, 99))
    outside = format_voc_object("cat", (200, 1, 300, 9))
    write_voc(tmp_path, {"a": difficult + oversized + outside, "b": difficult, "c": ""})
    loader = make_loader(tmp_path, USE_FLIPPED=False)
    assert [example.id for example in loader.examples] == ["a"]
    assert loader(0).gt_boxes.tolist() == [[0, 0, 158, 118, 1]]


def test_loader_keeps_colors_by_default(cat_directory):
    original = cv2.imread(str(cat_directory / "JPEGImages/a.jpg"))
    np.testing.assert_array_equal(make_loader(cat_directory)(5).data.pixels, original)


def test_color_jitter_depends_only_on_sample_index(cat_directory):
    unjittered = make_loader(cat_directory)(7)
    loader = make_loader(cat_directory, COLOR_JITTER=0.3)
    gains = [
        loader(index).data.pixels.mean() / unjittered.data.pixels.mean() for index in range(40)
    ]
    assert len(set(gains)) == 40
    assert 0.7 < min(gains) < 0.9
    assert 1.1 < max(gains) < 1.4
    second_loader = make_loader(cat_directory, COLOR_JITTER=0.3)
    np.testing.assert_array_equal(second_loader(7).data.pixels, loader(7).data.pixels)
    np.testing.assert_array_equal(loader(7).gt_boxes, unjittered.gt_boxes)


@pytest.mark.parametrize("flipped", [False, True])
def test_antialiasing_smooths_large_image_and_keeps_its_labels(tmp_path, flipped):
    write_voc(tmp_path, {"a": format_voc_object("cat", (101, 201, 700, 900))}, size=(1001, 1303))
    aliased = load_first_sample(make_loader(tmp_path), flipped=flipped)
    smoothed = load_first_sample(make_loader(tmp_path, antialias=True), flipped=flipped)
    assert aliased.data.resized_size == (120, 156)
    assert smoothed.data.resized_size == (120, 156)
    np.testing.assert_allclose(smoothed.gt_boxes, aliased.gt_boxes, atol=1)
    np.testing.assert_allclose(smoothed.im_info, aliased.im_info, rtol=2e-3)
    assert smoothed.data.pixels.std() < aliased.data.pixels.std() / 4  # The image is noise.
