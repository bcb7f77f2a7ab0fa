"""Errors in label_options.yml."""

import pytest

from caffe_lite.datasets.label_options import find_label_options
from caffe_lite.errors import CaffeError

from support.coco import make_coco_annotation, open_one_image_coco
from support.labeled import create_file, create_labeled_images


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("box_size: image", "unknown key 'box_size'"),
        ("box_scale: [2]", "box_scale must be one of auto, annotation, image"),
    ],
)
def test_find_label_options_names_invalid_option(tmp_path, text, message):
    create_file(tmp_path / "label_options.yml", text)
    with pytest.raises(CaffeError, match=f"label_options.yml:1: {message}"):
        find_label_options(tmp_path / "train")


def test_open_imdb_fails_for_invalid_option_instead_of_excluding_the_annotation(tmp_path):
    create_labeled_images(tmp_path, "b")
    create_file(tmp_path / "label_options.yml", "iscrowd: never")
    with pytest.raises(CaffeError, match="iscrowd must be one of auto, crowd, object"):
        open_one_image_coco(tmp_path, [make_coco_annotation(1, iscrowd=1)])
