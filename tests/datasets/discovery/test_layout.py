"""The directory layouts of datasets, and the splits that their names define."""

import pytest

from caffe_lite.datasets.opening import open_splits
from caffe_lite.errors import CaffeError

from support.labeled import (
    CAT_BOX,
    CAT_XML,
    create_file,
    create_image,
    create_labeled_images,
    format_object,
    get_boxes_by_id,
    get_example_ids,
    get_split_ids,
    list_issue_types,
    open_path,
)


@pytest.mark.parametrize(
    ("image_directory", "annotation_directory"),
    [
        ("", ""),
        ("day 1/am", "day 1/am"),
        ("Fotos", "Etiketten"),
        ("pics/x", "xml/x"),
        ("", "labels"),
    ],
)
def test_open_imdb_reads_any_pair_of_directories(tmp_path, image_directory, annotation_directory):
    create_labeled_images(
        tmp_path / image_directory, "ab", CAT_XML, tmp_path / annotation_directory
    )
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [CAT_BOX], "b": [CAT_BOX]}
    assert dataset.classes == ["cat"]
    assert dataset.issues == []


@pytest.mark.parametrize(
    ("image_pattern", "annotation_pattern"),
    [
        ("{}", "{}"),
        ("{}/img", "{}/ann"),
        ("images/{}", "annotations/{}"),
        ("{}_images", "{}_labels"),
        ("all", "xml/{}2017"),
    ],
)
def test_directory_names_define_splits(tmp_path, image_pattern, annotation_pattern):
    for split, names in (("Train", "ab"), ("valid", "c"), ("TEST", "d")):
        image_directory = tmp_path / image_pattern.format(split)
        create_labeled_images(
            image_directory, names, CAT_XML, tmp_path / annotation_pattern.format(split)
        )
    assert get_split_ids(tmp_path) == {"train": "ab", "val": "c", "test": "d"}
    assert get_example_ids(open_path(tmp_path)) == ["a", "b"]
    assert get_example_ids(open_path(tmp_path, "test")) == ["d"]
    assert get_example_ids(open_path(f"{tmp_path}:validation")) == ["c"]


@pytest.mark.parametrize("pattern", ["{split}/{label}", "{label}/{split}", "cards_{split}/{label}"])
def test_class_directory_named_train_defines_no_split(tmp_path, pattern):
    for split, names in (("train", "ab"), ("test", "cd")):
        for label, name in zip(("bus", "train"), names):
            directory = tmp_path / pattern.format(split=split, label=label)
            create_labeled_images(directory, name, format_object(label))
    assert get_split_ids(tmp_path) == {"train": "ab", "test": "cd"}


def test_class_directories_are_the_training_split_beside_a_test_directory(tmp_path):
    for label, names in (("bus", "abcd"), ("train", "efgh"), ("test_tubes", "ij")):
        create_labeled_images(tmp_path / label, names, format_object(label))
    assert len(open_path(tmp_path, "test").examples) == 10
    create_labeled_images(tmp_path / "test", "k")
    assert len(open_path(tmp_path).examples) == 10
    assert get_split_ids(tmp_path)["test"] == "k"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/a.txt", "0 0.5 0.5 0.1 0.1", "a.txt: these labels are in YOLO's format"),
        ("result.json", '{\n"images": [', "result.json:2: not valid JSON"),
        ("result.json", '{"images": [{}], "categories": []}', "result.json: an entry has no 'id'"),
        ("a.json", "", "a.json:1: not valid JSON"),
        ("a.xml", "", "a.xml:1: not valid XML"),
        ("readme.md", "", "no image has an annotation"),
    ],
)
def test_open_splits_names_the_cause_when_no_label_is_readable(tmp_path, name, content, message):
    create_image(tmp_path / "images/a.jpg")
    create_file(tmp_path / name, content)
    with pytest.raises(CaffeError, match=message):
        open_splits(str(tmp_path), None, "")


def test_open_imdb_reports_unread_labels_only_of_unlabeled_images(tmp_path):
    create_labeled_images(tmp_path, "a")
    create_file(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2")
    create_file(tmp_path / "README.txt", "Cats")
    assert open_path(tmp_path).issues == []
    create_image(tmp_path / "b.jpg")
    create_file(tmp_path / "b.txt", "0 0.5 0.5 0.2 0.2")
    expected = [("b.jpg", "UNLABELED"), ("b.txt", "UNREAD_LABELS")]
    assert list_issue_types(open_path(tmp_path)) == expected
