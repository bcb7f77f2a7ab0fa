"""The automatic holdout split."""

import pytest

from caffe_lite.datasets.opening import open_splits
from caffe_lite.errors import CaffeError

from support.labeled import (
    TEN_NAMES,
    create_labeled_images,
    create_listed_dataset,
    format_object,
    get_example_ids,
    get_split_ids,
    open_path,
)

EXPECTED_IDS = {"train": "abcefghi", "test": "dj"}


@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda directory: create_labeled_images(directory, TEN_NAMES),
        lambda directory: create_labeled_images(directory / "train", TEN_NAMES),
        lambda directory: create_listed_dataset(directory, default=TEN_NAMES),
    ],
    ids=["flat", "train_directory", "default_list"],
)
def test_holdout_split_is_the_same_in_every_undivided_layout(tmp_path, create_dataset):
    create_dataset(tmp_path)
    assert get_split_ids(tmp_path) == EXPECTED_IDS
    assert get_split_ids(f"{tmp_path}:train") == EXPECTED_IDS
    assert get_example_ids(open_path(f"{tmp_path}:test")) == list(EXPECTED_IDS["test"])
    assert len(open_path(tmp_path, "test").examples) == 10


def test_holdout_split_does_not_take_the_name_of_a_train_list(tmp_path):
    create_listed_dataset(tmp_path, train=TEN_NAMES)
    assert get_split_ids(tmp_path) == EXPECTED_IDS
    assert len(open_path(f"{tmp_path}:train").examples) == 10


def test_holdout_split_keeps_rare_classes_in_training_and_augmented_copies_together(tmp_path):
    copies = [f"{name}_jpg.rf.{digest}" for name in TEN_NAMES for digest in ("0f", "1e")]
    create_labeled_images(tmp_path, copies)
    for name in "klmno":
        create_labeled_images(tmp_path, name, format_object(name))
    splits = open_splits(str(tmp_path), None, "")
    train_photos = {image_id[0] for image_id in get_example_ids(splits.train)}
    test_photos = {image_id[0] for image_id in get_example_ids(splits.test)}
    assert len(test_photos) == 3
    assert train_photos.isdisjoint(test_photos)
    assert train_photos > set("klmno")


def test_holdout_split_rejects_one_image(tmp_path):
    with pytest.raises(CaffeError, match="at least 2 different images"):
        get_split_ids(create_labeled_images(tmp_path, "a"))


def test_holdout_split_divides_two_images(tmp_path):
    assert sorted(get_split_ids(create_labeled_images(tmp_path, "ab")).values()) == ["a", "b"]
