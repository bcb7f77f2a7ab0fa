"""Matching of annotations to images."""

import unicodedata

import pytest

from support.labeled import (
    CAT_BOX,
    CAT_XML,
    create_coco_json,
    create_image,
    create_labeled_images,
    create_voc_xml,
    format_object,
    get_boxes_by_id,
    get_example_ids,
    list_issue_types,
    open_path,
)


def test_names_match_in_any_case_and_unicode_form(tmp_path):
    create_image(tmp_path / "猫" / unicodedata.normalize("NFD", "Été.JPG"))
    create_voc_xml(tmp_path / "猫/été.XML")
    create_image(tmp_path / "b.png")
    create_voc_xml(tmp_path / "b.png.xml")
    dataset = open_path(tmp_path)
    assert len(dataset.examples) == 2
    assert dataset.issues == []


def test_filename_element_is_used_when_no_image_has_the_stem(tmp_path):
    create_image(tmp_path / "renamed.jpg")
    create_voc_xml(tmp_path / "c.xml", rf"<filename>C:\old\renamed.jpg</filename>{CAT_XML}")
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["renamed"]
    assert list_issue_types(dataset) == [("c.xml", "MATCHED_BY_FILENAME")]


def test_filename_element_is_rejected_if_size_differs_or_two_files_give_it(tmp_path):
    create_labeled_images(tmp_path, "a")
    for stem, image_name, size in (
        ("b", "x.jpg", (99, 99)),
        ("c", "y.jpg", None),
        ("d", "y.jpg", None),
    ):
        create_image(tmp_path / image_name)
        create_voc_xml(
            tmp_path / f"{stem}.xml", f"<filename>{image_name}</filename>{CAT_XML}", size
        )
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["a"]
    assert list_issue_types(dataset)[:3] == [(f"{stem}.xml", "AMBIGUOUS_IMAGE") for stem in "bcd"]


def test_images_with_equal_stems_match_by_directory_name(tmp_path):
    for label in ("cat", "dog"):
        objects = format_object(label)
        create_labeled_images(tmp_path / "img" / label, "1", objects, tmp_path / "ann" / label)
    create_voc_xml(tmp_path / "ann/eel/1.xml")
    dataset = open_path(tmp_path)
    names_by_id = {example.id: example.objects.names for example in dataset.examples}
    assert names_by_id == {"img/cat/1.jpg": ["cat"], "img/dog/1.jpg": ["dog"]}
    assert list_issue_types(dataset) == [("1.xml", "AMBIGUOUS_IMAGE")]


@pytest.mark.parametrize(
    ("image_directory", "annotation_directory", "other_directory"),
    [
        ("cats", "cats", "dogs"),
        ("", "", "more"),
        ("img/cats", "ann/cats", "img/dogs"),
        ("JPEGImages", "Annotations", "masks"),
    ],
)
def test_missing_image_is_not_replaced_by_another_with_its_name(
    tmp_path, image_directory, annotation_directory, other_directory
):
    create_labeled_images(
        tmp_path / image_directory, "ab", CAT_XML, tmp_path / annotation_directory
    )
    (tmp_path / image_directory / "b.jpg").unlink()
    create_image(tmp_path / other_directory / "b.jpg")
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["a"]
    assert ("b.xml", "AMBIGUOUS_IMAGE") in list_issue_types(dataset)


def test_annotation_does_not_match_directory_that_its_siblings_bypassed(tmp_path):
    objects = "<filename>a.jpg</filename>" + CAT_XML
    create_labeled_images(tmp_path / "fotos", "a", objects, tmp_path / "xml")
    create_image(tmp_path / "masks/a.png")
    create_image(tmp_path / "masks/b.png")
    create_voc_xml(tmp_path / "xml/b.xml")
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["fotos/a.jpg"]
    assert ("b.xml", "AMBIGUOUS_IMAGE") in list_issue_types(dataset)


def test_annotation_does_not_match_directory_that_other_annotations_claim(tmp_path):
    create_labeled_images(tmp_path / "dogs", "a")
    create_image(tmp_path / "dogs/b.jpg")
    create_voc_xml(tmp_path / "cats/b.xml")
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["a"]
    assert ("b.xml", "AMBIGUOUS_IMAGE") in list_issue_types(dataset)


def test_annotation_directory_matches_several_image_directories(tmp_path):
    for directory, names in (("day 1", "ab"), ("night", "c")):
        create_labeled_images(tmp_path / directory, names, CAT_XML, tmp_path / "Annotations")
    create_image(tmp_path / "SegmentationClass/a.png")
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["a", "b", "c"]
    assert dataset.issues == []


@pytest.mark.parametrize(
    "directories_by_file",
    [
        {"instances_Train": "images/Train", "instances_default": "images/default"},
        {"a": "images_a", "b": "images_b"},
        {"batch1": "batch_1", "batch2": "batch_2"},
        {"a": "images", "b": "images/b"},
    ],
)
def test_coco_files_with_equal_image_names_match_by_file_name(tmp_path, directories_by_file):
    for stem, directory in directories_by_file.items():
        create_image(tmp_path / directory / "0.jpg")
        categories = [{"id": 7, "name": directory}]
        create_coco_json(tmp_path / f"annotations/{stem}.json", ["0.jpg"], categories)
    dataset = open_path(tmp_path)
    actual = {example.objects.names[0]: example.image_path.parent for example in dataset.examples}
    assert actual == {directory: tmp_path / directory for directory in directories_by_file.values()}
    assert dataset.issues == []


def test_tie_between_directories_is_reported(tmp_path):
    for name in ("x/0.jpg", "y/0.jpg", "x/1.jpg"):
        create_image(tmp_path / name)
    dataset = open_path(create_coco_json(tmp_path / "all.json", ["0.jpg", "1.jpg"]))
    assert get_example_ids(dataset) == ["1"]
    assert list_issue_types(dataset) == [("all.json", "AMBIGUOUS_IMAGE")]


def test_image_is_excluded_only_if_its_two_annotations_disagree(tmp_path):
    create_image(tmp_path / "a.jpg")
    create_image(tmp_path / "b.jpg")
    create_coco_json(tmp_path / "first.json", ["a.jpg", "b.jpg"])
    create_coco_json(tmp_path / "second.json", ["a.jpg"], bbox=[11, 20, 20, 30])
    create_coco_json(tmp_path / "third.json", ["b.jpg"], bbox=[40, 20, 20, 30])
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [CAT_BOX]}
    expected = [("first.json", "CONFLICTING"), ("second.json", "SECOND_ANNOTATION")]
    assert list_issue_types(dataset) == expected
