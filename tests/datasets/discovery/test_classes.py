"""The classes of a dataset, with spellings that differ in case or by a typo."""

import pytest

from caffe_lite.datasets.opening import open_directory_split

from support.coco import make_coco_annotation, open_one_image_coco
from support.detectors import format_voc_object, write_voc
from support.labeled import (
    create_coco_json,
    create_file,
    create_image,
    create_labeled_images,
    format_object,
    list_issue_types,
    open_path,
)


def test_classes_come_from_all_splits_in_their_most_common_spelling(tmp_path):
    spellings = ["WBC", "WBC", " wbc "]
    objects = [
        format_voc_object(name, (1, 1, 9, 9 + index)) for index, name in enumerate(spellings)
    ]
    write_voc(tmp_path, {"a": "".join(objects)})
    write_voc(tmp_path, {"b": format_object("platelet")}, split="test")
    train = open_directory_split(tmp_path, "trainval")
    assert train.classes == ["platelet", "WBC"]
    assert open_directory_split(tmp_path, "test").classes == train.classes
    assert train.examples[0].objects.get_class_ids(train.classes).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("labels", "file_name", "text", "expected"),
    [
        (("Cat", "cat"), "label_options.yml", "", ["Cat"]),
        (("Cat", "cat"), "label_options.yml", "class_case: distinct", ["Cat", "cat"]),
        (("Cat", "cat"), "labelmap.txt", "Cat:1,2,3::\ncat:4,5,6::", ["Cat", "cat"]),
        (("K", "k"), "label_options.yml", "", ["K", "k"]),
        (("K", "k"), "label_options.yml", "class_case: merged", ["K"]),
    ],
)
def test_voc_labels_that_differ_in_case_merge_only_if_typed(
    tmp_path, labels, file_name, text, expected
):
    create_file(tmp_path / file_name, text)
    for stem, label in zip("ab", labels):
        create_labeled_images(tmp_path, stem, format_object(label))
    dataset = open_path(tmp_path)
    assert dataset.classes == expected
    assert list_issue_types(dataset) == ([("b.xml", "MERGED_CASE")] if len(expected) == 1 else [])


def test_coco_categories_that_differ_in_case_are_distinct_classes(tmp_path):
    categories = [{"id": 1, "name": "King"}, {"id": 2, "name": "king"}]
    records = [make_coco_annotation(1, 1), make_coco_annotation(1, 2, (40, 0, 20, 20))]
    dataset = open_one_image_coco(tmp_path, records, categories)
    assert dataset.classes == ["King", "king"]
    assert dataset.examples[0].objects.get_class_ids(dataset.classes).tolist() == [1, 2]
    assert open_path(f"{tmp_path}+{tmp_path}").classes == ["King", "king"]


def test_coco_files_that_each_use_one_spelling_share_a_class(tmp_path):
    for split, label in (("train", "Cat"), ("test", "cat")):
        create_image(tmp_path / split / "a.jpg")
        create_coco_json(tmp_path / split / "labels.json", ["a.jpg"], [{"id": 7, "name": label}])
    assert len(open_path(tmp_path).classes) == 1


def test_typo_is_reported_with_its_file_and_counts(tmp_path):
    for names, label in (("abcde", "YanHuo"), ("f", "yanhou"), ("g", "yanhuo2"), ("h", "smoke")):
        create_labeled_images(tmp_path, names, format_object(label))
    (issue,) = open_path(tmp_path).issues
    assert (
        str(issue) == f"{tmp_path / 'f.xml'}: 'yanhou' resembles 'yanhuo' (label counts: 1 and 5)"
    )
