"""Reading of all annotation files in a dataset, through the registered readers."""

import os
from functools import cached_property
from pathlib import Path

from caffe_lite.datasets.annotation import Annotation
from caffe_lite.datasets.discovery.image_index import ImageIndex
from caffe_lite.datasets.discovery.scan import PathKey, make_path_key
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.datasets.label_options import LabelOptionsError
from caffe_lite.datasets.readers.base import ReaderContext
from caffe_lite.datasets.readers.registry import (
    find_class_list_reader,
    find_per_image_format,
    read_annotation_file,
)
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.codecs import measure_image


class DatasetContext(ReaderContext):
    """The reader context of a scanned dataset. It opens a file only when a reader needs it."""

    def __init__(self, file_keys: dict[Path, PathKey], images: ImageIndex) -> None:
        self.file_keys = file_keys
        self._images = images

    @cached_property
    def class_lists(self) -> dict[Path, list[str]]:
        """The classes in each class list file of the dataset."""
        class_lists = {}
        for path in self.file_keys:
            if reader := find_class_list_reader(path):
                class_lists[path] = reader.read_class_list(path)
        return class_lists

    def has_image(self, stem: str) -> bool:
        return self._images.has_stem(stem)

    def get_image_size(self, annotation_path: Path, image_name: str) -> tuple[int, int]:
        key = self.file_keys[annotation_path][:-1] + make_path_key(image_name)
        _, image_paths = self._images.find_nearest(key, os.path.basename(image_name))
        if len(image_paths) != 1:
            quantity = "more than one" if image_paths else "no"
            raise CaffeError(f"{annotation_path}: {quantity} image is named '{image_name}'")
        try:
            return measure_image(image_paths[0]).size
        except CaffeError as error:
            raise CaffeError(f"{annotation_path}: {error}") from None

    def get_class_list(self, annotation_path: Path) -> list[str]:
        ancestors = set(annotation_path.parents)

        def measure_proximity(path: Path) -> tuple[int, int]:
            return len(ancestors.intersection(path.parents)), -len(path.parts)

        nearest_path = max(self.class_lists, key=measure_proximity, default=None)
        return self.class_lists[nearest_path] if nearest_path else []


def read_annotation_files(context: DatasetContext) -> tuple[list[Annotation], list[Issue]]:
    """Read every file of a dataset that is in a registered format.

    Returns:
        annotations: In the order of the files. A malformed file that is named after an image gives
            an annotation without objects, so that its error is attributed to that image.
        failures: An issue for each other malformed file.

    Raises:
        LabelOptionsError: If a label_options.yml is invalid.
    """
    annotations = []
    failures = []
    for path in context.file_keys:
        try:
            annotations += read_annotation_file(path, context)
        except LabelOptionsError:
            raise
        except CaffeError as error:
            issue = Issue.from_error(path, IssueType.BAD_ANNOTATION, error)
            per_image_format = find_per_image_format(path)
            if per_image_format and context.has_image(path.stem):
                annotations.append(Annotation(path, per_image_format, issues=[issue]))
            else:
                failures.append(issue)
    return annotations, failures
