"""The splits that VOC's image lists define."""

import pytest

from caffe_lite.datasets.opening import open_directory_split, open_splits

from support.detectors import write_voc
from support.labeled import (
    CAT_XML,
    TEN_NAMES,
    create_file,
    create_listed_dataset,
    get_example_ids,
    get_split_ids,
    open_path,
)


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        (
            {"train": "ab", "val": "c", "trainval": "abc", "test": "d", "cat_test": "a"},
            {"train": "abc", "test": "d"},
        ),
        ({"train": "ab", "val": "c", "trainval": "abc"}, {"train": "ab", "test": "c"}),
        ({"Train": "ab", "Validation": "c", "Test": "d"}, {"train": "ab", "val": "c", "test": "d"}),
        ({"default": "ab", "test": "c"}, {"train": "ab", "test": "c"}),
        ({"train": "abc", "test": "cd"}, {"train": "ab", "test": "cd"}),
    ],
)
def test_image_lists_define_splits(tmp_path, lists, expected):
    assert get_split_ids(create_listed_dataset(tmp_path, **lists)) == expected


@pytest.mark.parametrize("split", ["test", "val"])
def test_unlisted_images_are_trained_on_when_only_held_out_lists_exist(tmp_path, split):
    create_listed_dataset(tmp_path, **{split: "ab"})
    assert get_split_ids(tmp_path) == {"train": TEN_NAMES[2:], "test": "ab"}


def test_unlisted_images_are_reported_unless_a_split_is_named(tmp_path, caplog):
    create_listed_dataset(tmp_path, default="abcd")
    assert open_path(f"{tmp_path}:default").issues == []
    open_splits(str(tmp_path), None, "")
    assert "in no split that is used (6): excluded" in caplog.text


def test_image_list_accepts_any_line_ending_suffix_flag_and_repeat(tmp_path):
    write_voc(tmp_path, dict.fromkeys(["a b", "c.1", "d", "e"], CAT_XML))
    (tmp_path / "JPEGImages/d.jpg").rename(tmp_path / "JPEGImages/d.JPEG")
    create_file(tmp_path / "ImageSets/Main/trainval.txt", "\ufeffa b \r\n\r\nc.1\r\nd -1\re.jpg\nd")
    assert get_example_ids(open_directory_split(tmp_path, "trainval")) == ["a b", "c.1", "d", "e"]
