"""The roles of splits, the exclusion of held-out images, and the summary of issues."""

import shutil

from caffe_lite.datasets.opening import open_splits

from support.detectors import format_voc_object
from support.labeled import (
    CAT_BOX,
    create_image,
    create_labeled_images,
    create_voc_xml,
    format_object,
    get_boxes_by_id,
    get_example_ids,
    get_split_ids,
    list_issue_types,
    open_path,
)


def test_open_splits_uses_validation_set_for_testing_only_without_test_split(tmp_path):
    val_directory = create_labeled_images(tmp_path / "more", "c", format_object("ant"))
    create_labeled_images(tmp_path / "data/train", "ab")
    splits = open_splits(str(tmp_path / "data"), str(val_directory), "")
    assert get_example_ids(splits.train) == ["a", "b"]
    assert splits.val is None
    assert get_example_ids(splits.test) == ["c"]
    assert splits.train.classes == splits.test.classes == ["ant", "cat"]

    create_labeled_images(tmp_path / "data/test", "d")
    splits = open_splits(str(tmp_path / "data"), str(val_directory), "")
    assert get_example_ids(splits.val) == ["c"]


def test_copy_of_test_image_is_excluded_from_training(tmp_path):
    create_labeled_images(tmp_path / "train", "ab")
    create_labeled_images(tmp_path / "test", "c")
    shutil.copy(tmp_path / "test/c.jpg", tmp_path / "train/b.jpg")
    assert get_split_ids(tmp_path) == {"train": "a", "test": "c"}
    assert list_issue_types(open_path(tmp_path)) == [("b.jpg", "ALSO_HELD_OUT")]


def test_open_splits_keeps_training_images_when_all_are_held_out(tmp_path):
    create_labeled_images(tmp_path, "c")
    splits = open_splits(str(tmp_path), str(tmp_path), "")
    assert list_issue_types(splits.train) == [("c.jpg", "ALL_HELD_OUT")]


def test_open_imdb_opens_test_split_without_annotations(tmp_path):
    create_labeled_images(tmp_path / "train", "a")
    create_image(tmp_path / "test/b.jpg")
    dataset = open_path(tmp_path, "test")
    (example,) = dataset.examples
    assert (example.id, example.objects, example.size) == ("b", None, (60, 80))
    assert dataset.classes == ["cat"]


def test_open_imdb_sees_edits_and_writes_no_cache(tmp_path):
    open_path(create_labeled_images(tmp_path, "ab"))
    create_voc_xml(tmp_path / "a.xml", format_voc_object("dog", (2, 2, 9, 9)))
    (tmp_path / "b.jpg").rename(tmp_path / "c.jpg")
    (tmp_path / "b.xml").rename(tmp_path / "c.xml")
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [[1, 1, 8, 8]], "c": [CAT_BOX]}
    assert dataset.classes == ["cat", "dog"]
    assert len(list(tmp_path.iterdir())) == 4


def test_open_imdb_logs_one_truncated_summary_that_names_files(tmp_path, caplog):
    open_path(
        create_labeled_images(tmp_path, "abcdefgh", format_voc_object("cat", (-3, 5, 20, 20)))
    )
    (summary,) = caplog.messages
    assert "(8): clipped" in summary
    assert "a.xml: object 1 ('cat')" in summary
    assert "and 3 more" in summary
