"""Tests of the datasets that py-faster-rcnn names coco_<year>_<split>."""

import pickle
import zlib

import numpy as np
import pytest

from caffe_lite import CaffeError
from caffe_lite.datasets.discovery.coco_names import sort_like_python2_dict
from caffe_lite.datasets.opening import open_imdb, open_splits
from caffe_lite.datasets.proposals import with_proposals
from caffe_lite.structures.class_names import COCO_CLASSES

from support.coco import make_coco_annotation, write_coco_dataset
from support.detectors import format_voc_object, write_voc
from support.evaluations import LEFT_BOX, make_dataset
from support.labeled import CAT_BOX, create_file, create_image

CLASSES = ["person", "car", "dog"]


@pytest.fixture
def train2014_path(tmp_path):
    return write_coco_dataset(tmp_path, "instances_train2014", "train2014", range(5))


@pytest.mark.parametrize(
    ("name", "file_stem", "image_directory"),
    [
        ("coco_2014_train", "instances_train2014", "train2014"),
        ("coco_2014_val", "instances_val2014", "val2014"),
        ("coco_2014_minival", "instances_minival2014", "val2014"),
        ("coco_2014_valminusminival", "instances_valminusminival2014", "val2014"),
        ("coco_2015_test", "image_info_test2015", "test2015"),
        ("coco_2015_test-dev", "image_info_test-dev2015", "test2015"),
        ("coco_2017_val", "instances_val2017", "val2017"),
    ],
)
@pytest.mark.parametrize("purpose", ["train", "test"])
def test_open_imdb_resolves_coco_name(tmp_path, caplog, name, file_stem, image_directory, purpose):
    write_coco_dataset(tmp_path, file_stem, image_directory, [9, 25, 30])
    create_image(tmp_path / "coco/images" / image_directory / "in_another_subset.jpg")
    caplog.set_level("INFO", "caffe_lite")
    dataset = open_imdb(name, tmp_path, purpose)
    assert (dataset.name, dataset.imdb, dataset.split) == (name, name, name.rpartition("_")[2])
    assert (dataset.classes, dataset.metric) == (CLASSES, "coco")
    assert caplog.text == ""
    assert [example.coco.id for example in dataset.examples] == [9, 25, 30]
    assert all((example.objects is None) == ("test" in name) for example in dataset.examples)


def test_open_imdb_names_missing_annotation_file(tmp_path):
    with pytest.raises(CaffeError, match=r"coco_2017_val needs .*instances_val2017\.json"):
        open_imdb("coco_2017_val", tmp_path)


def test_open_imdb_finds_images_directly_under_coco_directory(tmp_path):
    write_coco_dataset(tmp_path, "instances_val2017", "val2017", [1])
    (tmp_path / "coco/images/val2017").rename(tmp_path / "coco/val2017")
    assert len(open_imdb("coco_2017_val", tmp_path).examples) == 1


def test_open_imdb_names_missing_image_directory(tmp_path):
    write_coco_dataset(tmp_path, "instances_val2017", "val2017", [1])
    (tmp_path / "coco/images/val2017").rename(tmp_path / "elsewhere")
    with pytest.raises(CaffeError, match=r"needs .*images.val2017, which does not exist"):
        open_imdb("coco_2017_val", tmp_path)


def test_join_of_coco_names_keeps_category_order_and_metric(tmp_path, train2014_path):
    write_coco_dataset(tmp_path, "instances_valminusminival2014", "val2014", [7])
    dataset = open_imdb("coco_2014_train+coco_2014_valminusminival", tmp_path)
    assert (dataset.classes, dataset.metric, len(dataset.examples)) == (CLASSES, "coco", 6)


def test_join_with_voc_puts_coco_categories_first(tmp_path, train2014_path):
    write_voc(tmp_path / "VOCdevkit/VOC2007", {"a": format_voc_object("ant", (1, 1, 9, 9))})
    dataset = open_imdb("voc_2007_trainval+coco_2014_train", tmp_path)
    assert (dataset.classes, dataset.metric) == ([*CLASSES, "ant"], "area")


def test_holdout_of_coco_name_keeps_category_order_and_reopens(tmp_path, train2014_path):
    holdout = open_splits("coco_2014_train", None, tmp_path).test
    assert (holdout.imdb, holdout.classes) == ("coco_2014_train:test", CLASSES)
    assert open_imdb(holdout.imdb, tmp_path).examples[0].id == holdout.examples[0].id


def test_coco_file_opened_by_path_has_sorted_classes_and_voc_metric(train2014_path):
    dataset = open_imdb(str(train2014_path), "")
    assert (dataset.classes, dataset.metric) == (sorted(CLASSES), "area")


def test_coco_classes_are_80_names_in_category_order():
    assert len(set(COCO_CLASSES)) == 80
    assert COCO_CLASSES[:3] + COCO_CLASSES[-1:] == ("person", "bicycle", "car", "toothbrush")


def test_crowd_flags_and_areas_survive_removal_of_empty_box(tmp_path):
    annotations = [
        make_coco_annotation(1, bbox=(5, 5, 0, 0)),
        make_coco_annotation(1, iscrowd=1, area=77),
        make_coco_annotation(1, 3),
    ]
    write_coco_dataset(tmp_path, "instances_val2014", "val2014", [1], annotations)
    objects = open_imdb("coco_2014_val", tmp_path).examples[0].objects
    assert objects.crowd.tolist() == [True, False]
    assert objects.difficult.tolist() == [True, False]
    assert objects.areas.tolist() == [77, 600]
    assert objects.boxes.tolist() == [CAT_BOX] * 2


def test_difficult_object_is_not_crowd_by_default():
    objects = make_dataset({"a.jpg": [("cat", LEFT_BOX, True)]}).examples[0].objects
    assert objects.crowd.tolist() == [False]


def test_check_data_counts_crowds(run_command, tmp_path):
    annotations = [make_coco_annotation(image_id) for image_id in range(5)]
    annotations += [make_coco_annotation(image_id, 3, iscrowd=1) for image_id in range(5)]
    write_coco_dataset(tmp_path, "instances_train2014", "train2014", range(5), annotations)
    status, stdout, _ = run_command("check-data", "coco_2014_train", "--set", "DATA_DIR", tmp_path)
    assert status == 0
    assert "has 4 boxes marked difficult or as crowds" in stdout


def test_sort_like_python2_dict_matches_checksum_from_python_2_7():
    keys = sort_like_python2_dict(index * 7919 % 581929 for index in range(90000))
    assert zlib.crc32(str(keys).encode()) == 2814525109


def test_pickled_proposals_follow_python2_dict_order_despite_missing_image(tmp_path):
    python2_order = [802, 776, 1000, 139, 1296, 785, 724, 885, 872, 632, 1268, 285]
    write_coco_dataset(tmp_path, "instances_val2014", "val2014", sorted(python2_order))
    (tmp_path / "coco/images/val2014/COCO_val2014_000000000776.jpg").unlink()
    boxes = [np.array([[index, 0, 40, 40]]) for index in range(12)]
    path = create_file(tmp_path / "p.pkl", pickle.dumps(boxes))
    examples = with_proposals(open_imdb("coco_2014_val", tmp_path), [path], "", "").examples
    assert len(examples) == 11
    for example in examples:
        assert python2_order[int(example.proposals[0, 0])] == example.coco.id
