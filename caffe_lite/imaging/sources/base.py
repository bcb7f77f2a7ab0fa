"""The interfaces of frame sources."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.fileio.paths import PathLike


class Frame(NamedTuple):
    """One image of a source."""

    source_id: Any
    """The identifier that the frame's result reports, such as the caller's path or array. For a
    PathSource, it is a path or a string, after whose stem `detect` names its output files."""
    image: PathLike | np.ndarray
    """(H, W, 3) BGR pixels, or the path of an image file. The consumer decodes a path on its
    prefetch threads, so an unreadable file fails only its own frame."""


class FrameSource(ABC):
    """A sequence of frames. The consumer holds several at once, so they must share no buffer."""

    frame_count: int | None = None
    """The number of frames, or None if it is unknown before iteration."""
    paths: Sequence[Path] = ()
    """The input files, if the source was opened from paths. Results must not overwrite them."""

    @abstractmethod
    def __iter__(self) -> Iterator[Frame]: ...


class PathSource(FrameSource):
    """A source that is opened from a path. `registry.PATH_SOURCES` lists the implementations."""

    @abstractmethod
    def __init__(self, path: Path) -> None:
        """Open `path`, or raise CaffeError."""

    @classmethod
    @abstractmethod
    def matches_path(cls, path: Path) -> bool:
        """Return whether this type of source reads `path`."""
