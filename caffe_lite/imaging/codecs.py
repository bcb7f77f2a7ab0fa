"""Reading and writing of image files. Training, testing and drawing share this one reader."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.fileio.writing import write_file
from caffe_lite.imaging.decoding import ImageGeometry, decode_raster, measure_content
from caffe_lite.imaging.formats import CAMERA_RAW, CAMERA_RAW_SUFFIXES, describe_unsupported_format
from caffe_lite.imaging.intensity import PER_IMAGE_RANGE, PixelRange, SampleStatistics
from caffe_lite.imaging.raster import convert_to_bgr, measure_raster
from caffe_lite.opencv_errors import translate_memory_errors

log = logging.getLogger("caffe_lite")

Decoded = TypeVar("Decoded")


def read_image(path: PathLike, pixel_range: PixelRange = PER_IMAGE_RANGE) -> np.ndarray:
    """Return the upright, opaque (H, W, 3) uint8 BGR pixels, as docs/images.md describes.

    Args:
        path: An image file in any supported format, whatever its suffix.
        pixel_range: The sample values of black and white, for an image of more than 8 bits.

    Raises:
        CaffeError: If the file is unreadable, corrupt, too large or in an unsupported format.
    """

    def decode_pixels(content: bytes) -> np.ndarray:
        raster = decode_raster(content)
        if raster.has_more_pages:
            _warn_once_about_pages(str(path))
        return convert_to_bgr(raster, pixel_range)

    return _decode_file(path, decode_pixels)


@cache
def _warn_once_about_pages(path: str) -> None:
    log.warning("%s: only the first page is read; save each other page as a separate file", path)


def read_sample_statistics(path: PathLike) -> SampleStatistics | None:
    """Return the statistics that determine an image's pixel range, or None for an 8-bit image."""
    return _decode_file(path, lambda content: measure_raster(decode_raster(content)))


def measure_image(path: PathLike) -> ImageGeometry:
    """Return the size and orientation of an image. This fails exactly if `read_image` would."""
    return _decode_file(path, measure_content)


def _decode_file(path: PathLike, decode: Callable[[bytes], Decoded]) -> Decoded:
    """Apply `decode` to the file's content, and add `path` to its errors."""
    content = read_bytes(path)
    if Path(path).suffix.lower() in CAMERA_RAW_SUFFIXES:
        raise CaffeError(f"{path}: {describe_unsupported_format(CAMERA_RAW)}")
    try:
        with translate_memory_errors():
            return decode(content)
    except CaffeError as error:
        raise CaffeError(f"{path}: {error}") from None
    except MemoryError:
        raise MemoryError(f"Decoding {path}") from None


@translate_memory_errors()
def encode_image(path: PathLike, image: np.ndarray) -> bytes:
    """Encode an (H, W, 3) uint8 BGR `image` in the format that the suffix of `path` names."""
    is_encoded, content = cv2.imencode(Path(path).suffix, image)
    if not is_encoded:
        raise CaffeError(f"{path}: this format cannot hold an image of shape {image.shape}")
    return content.tobytes()


def write_image(path: PathLike, image: np.ndarray) -> None:
    """Write an (H, W, 3) uint8 BGR `image` in the format that the suffix of `path` names."""
    write_file(path, encode_image(path, image))
