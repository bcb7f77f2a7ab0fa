"""Resolution of dataset names, and selection of their splits."""

import pytest

from caffe_lite.datasets.opening import open_imdb, open_splits
from caffe_lite.errors import CaffeError
from caffe_lite.structures.class_names import VOC_CLASSES

from support.detectors import write_voc
from support.labeled import (
    CAT_XML,
    TEN_NAMES,
    create_coco_json,
    create_file,
    create_image,
    create_labeled_images,
    create_listed_dataset,
    format_object,
    get_example_ids,
    open_path,
)


@pytest.fixture
def data_dir(tmp_path):
    write_voc(tmp_path / "VOCdevkit2007/VOC2007", {"a": CAT_XML})
    write_voc(tmp_path / "VOCdevkit/VOC2012", {"b": CAT_XML})
    return tmp_path


def test_open_imdb_joins_voc_names_from_both_devkit_layouts(data_dir):
    dataset = open_imdb("voc_2007_trainval+voc_2012_trainval", data_dir)
    assert get_example_ids(dataset) == ["a", "b"]
    assert dataset.name == "voc_2007_trainval+voc_2012_trainval"
    assert dataset.classes == list(VOC_CLASSES)


@pytest.mark.parametrize(("year", "expected"), [(2007, "voc07"), (2012, "area")])
def test_voc_year_selects_the_metric(data_dir, year, expected):
    assert open_imdb(f"voc_{year}_trainval", data_dir).metric == expected


def test_voc_name_selects_the_metric_of_a_linked_directory(tmp_path):
    (tmp_path / "VOCdevkit2007").mkdir()
    (tmp_path / "VOCdevkit2007/VOC2007").symlink_to(write_voc(tmp_path / "copy", {"a": CAT_XML}))
    assert open_imdb("voc_2007_trainval", tmp_path).metric == "voc07"


def test_open_imdb_joins_directory_and_voc_name(data_dir):
    directory = write_voc(data_dir / "c++ données", {"c": format_object("Émeu")})
    assert len(open_imdb(f"{directory}:trainval+voc_2007_trainval", data_dir).classes) == 21


def test_open_imdb_joins_directories_whose_names_contain_plus(tmp_path):
    first = create_labeled_images(tmp_path / "c++", "a")
    second = write_voc(tmp_path / "c", {"b": CAT_XML})
    assert get_example_ids(open_path(f"{first}+{second}:trainval+{first}")) == ["a", "b", "a"]


def test_open_imdb_lists_the_splits_for_unknown_split(tmp_path):
    write_voc(tmp_path, {"a": CAT_XML})
    with pytest.raises(CaffeError, match=r"no split 'val'\. The splits are: trainval, train, test"):
        open_path(f"{tmp_path}:val")


def test_open_imdb_rejects_unknown_name(tmp_path):
    with pytest.raises(CaffeError, match="no such directory or file"):
        open_path(tmp_path / "absent")


def test_open_imdb_logs_holdout_names_only_for_data_without_test_split(tmp_path, caplog):
    caplog.set_level("INFO", "caffe_lite")
    open_path(create_labeled_images(tmp_path / "flat", TEN_NAMES), "test")
    open_path(create_listed_dataset(tmp_path / "listed", train=TEN_NAMES), "test")
    open_path(create_listed_dataset(tmp_path / "split", cards_train="ab", cards_test="c"), "test")
    flat_message, listed_message = caplog.messages
    assert "flat:test is the 20%" in flat_message
    assert "listed:train-20 is the 20%" in listed_message


@pytest.mark.parametrize("corrupt_split", ["train", "test"])
@pytest.mark.parametrize(
    ("image_pattern", "annotation_pattern"),
    [("{}", "{}/_annotations.coco.json"), ("images", "annotations/instances_{}.json")],
)
def test_split_with_corrupt_json_is_not_replaced_by_another(
    tmp_path, corrupt_split, image_pattern, annotation_pattern
):
    for split in ("train", "val", "test"):
        create_image(tmp_path / image_pattern.format(split) / f"photo_{split}.jpg")
        create_coco_json(tmp_path / annotation_pattern.format(split), [f"photo_{split}.jpg"])
    create_file(tmp_path / annotation_pattern.format(corrupt_split), '{"images": [')
    message = rf"json:1: not valid JSON.*split '{corrupt_split}'"
    with pytest.raises(CaffeError, match=message):
        open_splits(str(tmp_path), None, "")
    with pytest.raises(CaffeError, match=message):
        open_path(tmp_path, corrupt_split)
    with pytest.raises(CaffeError, match=message):
        open_path(f"{tmp_path}:{corrupt_split}")
    val = open_path(f"{tmp_path}:val", "test")
    assert get_example_ids(val) == ["photo_val"]
    assert val.omissions == []


def test_test_split_with_only_corrupt_xml_is_not_replaced_by_val(tmp_path):
    for split in ("val", "test"):
        create_labeled_images(tmp_path / split, [split])
    create_file(tmp_path / "test/test.xml", "<annotation>")
    with pytest.raises(CaffeError, match=r"test.xml:1: not valid XML.*split 'test'"):
        open_path(tmp_path, "test")


def test_corrupt_json_is_not_taken_for_a_split_when_all_images_are_annotated(tmp_path):
    create_labeled_images(tmp_path, "ab")
    create_file(tmp_path / "train_log.json", "{}\n{}")
    assert get_example_ids(open_path(tmp_path)) == ["a", "b"]
