"""A new annotation format needs only a reader and its registration."""

import json
from unittest.mock import Mock

import numpy as np
import pytest

from caffe_lite.datasets.annotation import Annotation, AnnotationFormat, Label
from caffe_lite.datasets.readers import base, registry
from caffe_lite.datasets.readers.base import AnnotationReader
from caffe_lite.datasets.readers.registry import read_annotation_file

from support.labeled import (
    CAT_BOX,
    create_coco_json,
    create_file,
    create_image,
    get_boxes_by_id,
    open_path,
)


class ToyReader(AnnotationReader):
    """One JSON file per image, with class indices and corners as fractions of the image."""

    format = AnnotationFormat("toy JSON", is_per_image=True)
    suffixes = (".json",)
    class_list_names = ("toy_classes.txt",)

    def matches_file(self, file, context):
        return "toy_boxes" in file.json

    def read_annotations(self, file, context):
        height, width = context.get_image_size(file.path, file.path.stem)
        classes = context.get_class_list(file.path)

        def parse_label(index, record):
            class_index, *fractions = record
            return Label(classes[class_index], np.multiply(fractions, [width, height] * 2))

        annotation = Annotation(file.path, self.format, declared_classes=classes)
        annotation.read_objects(parse_label, file.json["toy_boxes"])
        return [annotation]


@pytest.fixture(autouse=True)
def register_toy_reader(monkeypatch):
    monkeypatch.setattr(registry, "READERS", [*registry.READERS, ToyReader()])


def create_toy_example(directory, name, size=(60, 80)):
    create_image(directory / f"images/{name}.jpg", size)
    content = json.dumps({"toy_boxes": [[1, 0.25, 0.5, 0.5, 1]]})
    return create_file(directory / f"labels/{name}.json", content)


def test_open_imdb_gives_new_reader_the_image_size_and_class_list(tmp_path):
    create_file(tmp_path / "toy_classes.txt", "dog\ncat\n")
    create_toy_example(tmp_path, "a")
    create_toy_example(tmp_path, "b", size=(20, 40))
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [[20, 30, 39, 59]], "b": [[10, 10, 19, 19]]}
    assert dataset.examples[0].objects.names == ["cat"]
    assert dataset.classes == ["cat", "dog"]
    assert dataset.issues == []


def test_open_imdb_gives_new_reader_the_nearest_class_list(tmp_path):
    create_file(tmp_path / "toy_classes.txt", "dog\ncat\n")
    create_file(tmp_path / "garden/toy_classes.txt", "ant\nbee\n")
    create_toy_example(tmp_path / "garden", "a")
    create_toy_example(tmp_path / "house", "b")
    names = [example.objects.names for example in open_path(tmp_path).examples]
    assert names == [["bee"], ["cat"]]


def test_open_imdb_reads_two_formats_with_one_suffix(tmp_path):
    create_file(tmp_path / "toy_classes.txt", "dog\ncat\n")
    create_toy_example(tmp_path, "a")
    create_image(tmp_path / "images/b.jpg")
    create_coco_json(tmp_path / "labels/all.json", ["b.jpg"])
    assert get_boxes_by_id(open_path(tmp_path)) == {"a": [[20, 30, 39, 59]], "b": [CAT_BOX]}


@pytest.mark.parametrize(
    ("corrupt_name", "message"),
    [("labels/b.json", "not valid JSON"), ("images/b.jpg", "cannot be decoded")],
)
def test_open_imdb_attributes_failure_of_new_reader_to_its_image(tmp_path, corrupt_name, message):
    create_file(tmp_path / "toy_classes.txt", "dog\ncat\n")
    create_toy_example(tmp_path, "a")
    create_toy_example(tmp_path, "b")
    create_file(tmp_path / corrupt_name, "?")
    (issue,) = open_path(tmp_path).issues
    assert issue.image_path == tmp_path / "images/b.jpg"
    assert message in issue.detail


def test_read_annotation_file_parses_once_for_all_readers(tmp_path, monkeypatch):
    parse_json = Mock(return_value={})
    monkeypatch.setattr(base, "parse_json", parse_json)
    assert read_annotation_file(tmp_path / "notes.json") == []
    assert parse_json.call_count == 1
