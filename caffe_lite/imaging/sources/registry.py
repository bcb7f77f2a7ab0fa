"""Selection of the frame source for a caller's input."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.imaging.sources.base import FrameSource, PathSource
from caffe_lite.imaging.sources.image_files import ImageFileSource
from caffe_lite.imaging.sources.iterables import ChainedSource, IterableSource

ImageInput = PathLike | Iterable[PathLike | np.ndarray] | FrameSource
"""A file or directory, any number of image paths and arrays, or an open source."""

PATH_SOURCES: list[type[PathSource]] = [ImageFileSource]
"""The first type that matches a path opens it. ImageFileSource matches all, so it comes last."""


def open_frame_source(images: ImageInput) -> FrameSource:
    """Return the source of the frames in `images`. An array must have the shape (N, H, W, C).

    Raises:
        CaffeError: If `images` has another type or shape, or is a path that cannot be opened.
    """
    if isinstance(images, FrameSource):
        return images
    if isinstance(images, str | os.PathLike):
        return _open_path(Path(images))
    if isinstance(images, np.ndarray) and images.ndim != 4:
        raise CaffeError(
            f"an array of images is (images, height, width, 3), not {images.shape}; give a list"
        )
    if not isinstance(images, Iterable):
        raise CaffeError(
            f"images must be a directory, or paths and arrays, not {type(images).__name__}"
        )
    return IterableSource(images)


def open_paths(paths: Iterable[Path]) -> FrameSource:
    """Return one source for the frames of all `paths`, or raise CaffeError for an invalid path."""
    return ChainedSource([_open_path(path) for path in paths])


def _open_path(path: Path) -> FrameSource:
    source_type = next(candidate for candidate in PATH_SOURCES if candidate.matches_path(path))
    return source_type(path)
