"""Every entry of an image directory is either listed or logged."""

import logging

import pytest

from caffe_lite.errors import CaffeError
from caffe_lite.imaging.directories import find_images

from support.image_files import HEIC_HEADER, encode_with_pillow, make_scene
from support.labeled import create_file

JPEG = encode_with_pillow(make_scene(3), "JPEG")


def create_files(directory, contents):
    return [create_file(directory / name, content) for name, content in contents.items()]


def test_find_images_recognizes_any_case_and_unknown_suffixes(tmp_path, caplog):
    names = ["a.JFIF", "b.avif", "c.Jpg", "d", "e.jpg_large", "f.gif"]
    expected = create_files(tmp_path, dict.fromkeys(names, JPEG))
    create_files(tmp_path, dict.fromkeys([".DS_Store", "._c.Jpg", "Thumbs.db"], b"\0"))
    assert find_images([tmp_path]) == expected
    assert caplog.messages == []


def test_find_images_includes_unsupported_image_unless_it_has_a_converted_copy(tmp_path, caplog):
    create_files(tmp_path, {"a.HEIC": HEIC_HEADER, "b.heic": HEIC_HEADER, "b.jpg": JPEG})
    assert [path.name for path in find_images([tmp_path])] == ["a.HEIC", "b.jpg"]
    assert caplog.messages[0].endswith("not supported images: b.heic")


@pytest.mark.parametrize(
    ("name", "expected_level"),
    [
        ("clip.mp4", logging.WARNING),
        (".hidden.jpg", logging.WARNING),
        ("day2/b.jpg", logging.WARNING),
        ("a.xml", logging.INFO),
    ],
)
def test_find_images_logs_skipped_entry(tmp_path, caplog, name, expected_level):
    caplog.set_level(logging.INFO, "caffe_lite")
    create_files(tmp_path, {"a.jpg": JPEG, name: b"other"})
    assert find_images([tmp_path]) == [tmp_path / "a.jpg"]
    (record,) = caplog.records
    assert record.levelno == expected_level
    assert record.getMessage().endswith(name.split("/")[0])


def test_find_images_names_subdirectories_when_there_is_no_image(tmp_path):
    create_file(tmp_path / "day1/a.jpg", JPEG)
    with pytest.raises(CaffeError, match=r"holds no images\. Subdirectories .*: day1"):
        find_images([tmp_path])


def test_find_images_omits_earlier_detect_output(tmp_path):
    names = ["a.jpg", "a_detections.jpg", "a_detections_2.jpg.1", "detections.json"]
    create_files(tmp_path, dict.fromkeys(names, JPEG))
    assert find_images([tmp_path]) == [tmp_path / "a.jpg"]
