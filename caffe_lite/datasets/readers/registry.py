"""Selection of the reader for an annotation file."""

from pathlib import Path

from caffe_lite.datasets.annotation import Annotation, AnnotationFormat
from caffe_lite.datasets.readers.base import AnnotationFile, AnnotationReader, ReaderContext
from caffe_lite.datasets.readers.coco import CocoReader
from caffe_lite.datasets.readers.cvat import CvatReader
from caffe_lite.datasets.readers.label_studio import LabelStudioReader
from caffe_lite.datasets.readers.voc import VocReader

READERS: list[AnnotationReader] = [VocReader(), CvatReader(), CocoReader(), LabelStudioReader()]
"""The first reader that matches a file reads it."""


def find_readers(path: Path) -> list[AnnotationReader]:
    """Return the readers of the formats that use the suffix of `path`."""
    suffix = path.suffix.lower()
    return [reader for reader in READERS if suffix in reader.suffixes]


def read_annotation_file(path: Path, context: ReaderContext | None = None) -> list[Annotation]:
    """Return the annotations in a file, or an empty list if it is in no registered format.

    Raises:
        CaffeError: If the file is malformed.
    """
    readers = find_readers(path)
    if not readers or _has_ignored_name(path, readers):
        return []
    file = AnnotationFile(path)
    context = context or ReaderContext()
    for reader in readers:
        if reader.matches_file(file, context):
            return reader.read_annotations(file, context)
    return []


def find_per_image_format(path: Path) -> AnnotationFormat | None:
    """Return the first format that has a file for each image and uses the suffix of `path`."""
    formats = (reader.format for reader in find_readers(path))
    return next((candidate for candidate in formats if candidate.is_per_image), None)


def find_class_list_reader(path: Path) -> AnnotationReader | None:
    """Return the reader for which `path` is a class list, or None."""
    return next((reader for reader in READERS if path.name in reader.class_list_names), None)


def is_for_other_task(path: Path) -> bool:
    """Return whether the name of `path` shows that it holds labels for a task such as captions."""
    return _has_ignored_name(path, READERS)


def _has_ignored_name(path: Path, readers: list[AnnotationReader]) -> bool:
    name = path.name.lower()
    return any(name.startswith(reader.ignored_prefixes) for reader in readers)
