"""The frame sources that wrap a caller's images, or other sources."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from caffe_lite.fileio.paths import PathLike
from caffe_lite.imaging.sources.base import Frame, FrameSource


class IterableSource(FrameSource):
    """Paths and arrays from any iterable, such as a list or a camera. Each is its own source id."""

    def __init__(self, images: Iterable[PathLike | np.ndarray]) -> None:
        self._images = images
        if isinstance(images, Sequence | np.ndarray):
            self.frame_count = len(images)

    def __iter__(self) -> Iterator[Frame]:
        # A generator may yield every frame in the same buffer, as cameras do.
        may_reuse_buffer = self.frame_count is None
        for image in self._images:
            if may_reuse_buffer and isinstance(image, np.ndarray):
                image = image.copy()
            yield Frame(image, image)


class ChainedSource(FrameSource):
    """The frames of several sources, one source after another."""

    def __init__(self, sources: Sequence[FrameSource]) -> None:
        self._sources = sources
        self.paths = [path for source in sources for path in source.paths]
        counts = [source.frame_count for source in sources if source.frame_count is not None]
        if len(counts) == len(sources):
            self.frame_count = sum(counts)

    def __iter__(self) -> Iterator[Frame]:
        return itertools.chain.from_iterable(self._sources)
