"""The images that validation excludes, and the boxes that it repairs."""

import cv2
import numpy as np
import pytest

from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.codecs import read_image

from support.detectors import format_voc_object, write_voc
from support.labeled import (
    CAT_BOX,
    CAT_XML,
    create_file,
    create_image,
    create_labeled_images,
    create_voc_xml,
    get_boxes_by_id,
    get_example_ids,
    list_issue_types,
    open_path,
)


def test_missing_and_truncated_files_are_reported_and_excluded(tmp_path, caplog):
    write_voc(tmp_path, dict.fromkeys("abcde", CAT_XML))
    (tmp_path / "JPEGImages/b.jpg").unlink()
    (tmp_path / "Annotations/c.xml").unlink()
    create_file(tmp_path / "JPEGImages/d.jpg", (tmp_path / "JPEGImages/d.jpg").read_bytes()[:-200])
    create_file(tmp_path / "JPEGImages/e.jpg", b"")
    dataset = open_directory_split(tmp_path, "trainval")
    assert get_example_ids(dataset) == ["a"]
    assert list_issue_types(dataset) == [
        ("c.jpg", "UNLABELED"),
        ("d.jpg", "BAD_IMAGE"),
        ("e.jpg", "BAD_IMAGE"),
        ("trainval.txt", "MISSING_IMAGE"),
    ]
    assert "trainval.txt:2: no image is named 'b'" in caplog.text


def test_empty_annotation_is_a_negative_and_absent_annotation_is_not(tmp_path):
    create_labeled_images(tmp_path, "a")
    create_labeled_images(tmp_path, "b", objects="")
    create_image(tmp_path / "c.jpg")
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [CAT_BOX], "b": []}
    assert list_issue_types(dataset) == [("c.jpg", "UNLABELED")]


@pytest.mark.parametrize(
    ("voc_boxes", "expected_boxes", "expected_issues"),
    [
        ([(1, 1, 80, 60)], [[0, 0, 79, 59]], []),
        ([(0, 5, 81, 60)], [[0, 4, 79, 59]], ["CLIPPED"]),
        ([(5, 0, 9, 9)], [[4, 0, 8, 8]], ["CLIPPED"]),
        ([(7, 7, 7, 7), (3, 9, 30, 9)], [], ["NO_AREA", "NO_AREA"]),
        ([(90, 1, 99, 9), (11, 21, 30, 50)], [CAT_BOX], ["OUTSIDE"]),
        ([(30, 50, 11, 21), (11, 21, 30, 50)], [CAT_BOX], ["SWAPPED", "REPEATED"]),
    ],
)
def test_invalid_boxes_are_repaired_or_removed(
    tmp_path, voc_boxes, expected_boxes, expected_issues
):
    objects = "".join(format_voc_object("cat", box) for box in voc_boxes)
    dataset = open_path(create_labeled_images(tmp_path, "a", objects))
    assert get_boxes_by_id(dataset) == {"a": expected_boxes}
    assert [issue.type.name for issue in dataset.issues] == expected_issues


def test_fractional_coordinates_are_rejected(tmp_path):
    create_labeled_images(tmp_path, "a", format_voc_object("cat", (0.1, 0.2, 0.5, 1)))
    with pytest.raises(CaffeError, match="must be in pixels"):
        open_path(tmp_path)


def create_tagged_photo(directory, orientation):
    """Write an 80x60 JPEG in which CAT_BOX is white, and return that box in the upright image."""
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[20:50, 10:30] = 255
    image = read_image(create_image(directory / "a.jpg", pixels=pixels, orientation=orientation))
    left, top, width, height = cv2.boundingRect((image[..., 0] > 127).astype(np.uint8))
    return [left, top, left + width - 1, top + height - 1]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_stored_pixels_are_rotated(tmp_path, orientation):
    upright_box = create_tagged_photo(tmp_path, orientation)
    create_voc_xml(tmp_path / "a.xml", CAT_XML, (60, 80))
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [upright_box]}
    assert dataset.examples[0].size == (80, 60)
    assert list_issue_types(dataset) == [("a.xml", "EXIF_ROTATED")]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_upright_image_are_kept(tmp_path, orientation):
    upright_box = create_tagged_photo(tmp_path, orientation)
    create_voc_xml(tmp_path / "a.xml", format_voc_object("cat", np.add(upright_box, 1)), (80, 60))
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [upright_box]}
    assert dataset.issues == []


@pytest.mark.parametrize(
    ("orientation", "stated_size", "objects", "expected_issue"),
    [
        (3, (60, 80), CAT_XML, "EXIF_ROTATED"),
        (6, None, CAT_XML, "EXIF_ROTATED"),
        (6, None, format_voc_object("cat", (50, 5, 75, 20)), "EXIF_ROTATED"),
        (1, (80, 60), CAT_XML, "WRONG_SIZE"),
    ],
    ids=["half_turn", "no_size", "overflowing_box", "swapped_size"],
)
def test_inferred_rotation_is_reported(tmp_path, orientation, stated_size, objects, expected_issue):
    create_tagged_photo(tmp_path, orientation)
    create_voc_xml(tmp_path / "a.xml", objects, stated_size)
    assert list_issue_types(open_path(tmp_path)) == [("a.xml", expected_issue)]


@pytest.mark.parametrize(
    ("name", "channel_count", "dtype"),
    [
        ("a.jpg", 1, np.uint8),
        ("a.PNG", 4, np.uint8),
        ("a.png", 3, np.uint16),
        ("a.tif", 1, np.uint16),
        ("a.webp", 4, np.uint8),
        ("a.bmp", 3, np.uint8),
    ],
)
def test_gray_alpha_and_16_bit_images_are_usable(tmp_path, name, channel_count, dtype):
    create_image(
        tmp_path / name, pixels=np.full((60, 80, channel_count), np.iinfo(dtype).max, dtype)
    )
    create_voc_xml(tmp_path / "a.xml")
    (example,) = open_path(tmp_path).examples
    assert example.size == (60, 80)
    assert read_image(example.image_path).mean(axis=(0, 1)).tolist() == [255] * 3
