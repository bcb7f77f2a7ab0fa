"""The frame source for an image file or a directory of images."""

from collections.abc import Iterator
from pathlib import Path

from caffe_lite.imaging.directories import find_images
from caffe_lite.imaging.sources.base import Frame, PathSource


class ImageFileSource(PathSource):
    """One image file, or the images directly inside a directory. The source ids are the paths."""

    def __init__(self, path: Path) -> None:
        self.paths = find_images([path])
        self.frame_count = len(self.paths)

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        return True  # Images are recognized by content, and decoding reports any other file.

    def __iter__(self) -> Iterator[Frame]:
        return (Frame(path, path) for path in self.paths)
