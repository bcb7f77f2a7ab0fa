"""One PIXEL_RANGE for training images of more than 8 bits, which keeps brightness comparable."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from caffe_lite.datasets.dataset import Example
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.codecs import read_sample_statistics
from caffe_lite.imaging.intensity import (
    PER_IMAGE_RANGE,
    PixelRange,
    SampleStatistics,
    infer_shared_range,
)
from caffe_lite.imaging.prefetch import map_in_threads

log = logging.getLogger("caffe_lite")

_HIGH_BIT_DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".jp2")
_PROBE_COUNT = 4
"""If this many images all have 8 bits, no more are decoded."""
_SAMPLE_COUNT = 64


def fit_pixel_range(examples: Sequence[Example]) -> PixelRange | None:
    """Return the range for a sample of the images with objects, or None if they have 8 bits."""
    paths = [
        example.image_path
        for example in examples
        if example.objects
        and example.objects.names
        and example.image_path.suffix.lower() in _HIGH_BIT_DEPTH_SUFFIXES
    ]
    order = np.random.default_rng(0).permutation(len(paths))
    sampled_paths = [paths[index] for index in order[:_SAMPLE_COUNT]]
    statistics = _read_statistics(sampled_paths[:_PROBE_COUNT])
    if not statistics:
        return None
    statistics += _read_statistics(sampled_paths[_PROBE_COUNT:])
    pixel_range = infer_shared_range(statistics)
    if pixel_range == PER_IMAGE_RANGE:
        log.info("No one PIXEL_RANGE keeps the contrast of all images, so each is scaled by itself")
    else:
        log.info("The images have more than 8 bits, so PIXEL_RANGE is [%.9g, %.9g]", *pixel_range)
    return pixel_range


def _read_statistics(paths: Sequence[Path]) -> list[SampleStatistics]:
    def read_if_decodable(path: Path) -> SampleStatistics | None:
        with suppress(CaffeError):  # Training reports the file when it reads it.
            return read_sample_statistics(path)
        return None

    return list(filter(None, map_in_threads(read_if_decodable, paths)))
