"""The interface between annotation readers and the discovery of a dataset."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from caffe_lite.datasets.annotation import Annotation, AnnotationFormat
from caffe_lite.datasets.readers.json_documents import parse_json
from caffe_lite.datasets.readers.xml_documents import Element, parse_xml
from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.reading import read_text


class AnnotationFile:
    """A file that may hold annotations. The readers of its suffix share one parse of it.

    Each property raises CaffeError if the file is unreadable or malformed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def xml(self) -> Element:
        """The root element."""
        return parse_xml(self.path)

    @cached_property
    def json(self) -> Any:
        """The top-level JSON value."""
        return parse_json(self.path)


class ReaderContext:
    """A reader's view of the dataset around a file. This base class is that of an isolated file."""

    def has_image(self, stem: str) -> bool:
        """Return whether the dataset has an image whose file name, less the suffix, is `stem`."""
        return False

    def get_image_size(self, annotation_path: Path, image_name: str) -> tuple[int, int]:
        """Return the upright (height, width) of the image `image_name` nearest to an annotation.

        Raises:
            CaffeError: If the image is missing, ambiguous or unreadable.
        """
        raise CaffeError(f"{annotation_path}: no image is named '{image_name}'")

    def get_class_list(self, annotation_path: Path) -> list[str]:
        """Return the names in the class list file nearest to an annotation, or an empty list."""
        return []


class AnnotationReader(ABC):
    """The reader of one annotation format. `registry.READERS` lists the implementations."""

    format: AnnotationFormat
    suffixes: tuple[str, ...]
    """The suffixes of the format's files, in lower case. Several formats may share one."""
    ignored_prefixes: tuple[str, ...] = ()
    """The lower-case beginnings of file names that hold labels for tasks other than detection."""
    class_list_names: tuple[str, ...] = ()
    """The names of the files in which the format lists its classes."""

    @abstractmethod
    def matches_file(self, file: AnnotationFile, context: ReaderContext) -> bool:
        """Return whether `file`, which has one of `suffixes`, is in this format."""

    @abstractmethod
    def read_annotations(self, file: AnnotationFile, context: ReaderContext) -> list[Annotation]:
        """Return an annotation for each image that a matching `file` describes.

        An error that affects only one image belongs in that annotation's `issues`.

        Raises:
            CaffeError: If the entire file is unusable. The message starts with its path.
        """

    def read_class_list(self, path: Path) -> list[str]:
        """Return the classes in a file with one of `class_list_names`, by default one per line."""
        lines = map(str.strip, read_text(path, limits.MAX_LIST_BYTES).splitlines())
        return [line for line in lines if line]
