"""Decoding of an image file's content, with the library that reads its format correctly."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, ExifTags, ImageFile, WebPImagePlugin

from caffe_lite.errors import CaffeError
from caffe_lite.imaging import jpeg
from caffe_lite.imaging.formats import (
    UNSUPPORTED_FORMATS,
    describe_unsupported_format,
    identify_format,
)
from caffe_lite.imaging.raster import (
    CORRUPT_FILE_MESSAGE,
    PIXEL_LIMIT_MESSAGE,
    Raster,
    check_pixel_count,
    normalize_orientation,
    orient_size,
)
from caffe_lite.imaging.tiff import decode_tiff
from caffe_lite.opencv_errors import translate_memory_errors

_STORED_GRAY = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION
_STORED_COLOR = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
_NETPBM_MAXVAL = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d{1,9}+)){3}")


class ImageGeometry(NamedTuple):
    """The size and orientation of an image file."""

    size: tuple[int, int]
    """The (height, width) of the upright image."""
    orientation: int
    """The EXIF orientation, from 1 to 8, that makes the stored pixels upright."""


def decode_raster(content: bytes) -> Raster:
    """Return the samples of an image file as they are stored, or raise CaffeError."""
    raster, _ = _decode_by_format(content, _STORED_COLOR)
    return raster


def measure_content(content: bytes) -> ImageGeometry:
    """Return the geometry of an image file, or raise CaffeError if `decode_raster` would."""
    if probe := jpeg.make_probe(content):
        with suppress(CaffeError):
            orientation = _decode_with_opencv(probe.content, _STORED_GRAY).orientation
            return ImageGeometry(orient_size(probe.stored_size, orientation), orientation)
    # Only a complete decode detects truncation. A JPEG decodes to gray in half the time.
    raster, orientation = _decode_by_format(content, _STORED_GRAY)
    return ImageGeometry(raster.upright_size, orientation)


def _decode_by_format(content: bytes, jpeg_flags: int) -> tuple[Raster, int]:
    """Return the raster, and the file's orientation, which the decoder may have applied already."""
    match identify_format(content):
        case "JPEG":
            raster = _decode_jpeg(content, jpeg_flags)
        case "PNG":
            raster = _decode_png(content)
        case "TIFF":
            return _decode_tiff(content)
        case "Netpbm":
            raster = _decode_netpbm(content)
        case "AVIF":  # OpenCV ignores an AVIF's rotation, and some of its wheels lack the codec.
            raster = _decode_with_pillow(content, AvifImagePlugin.AvifImageFile)
        case "WebP" if content[12:16] == b"VP8X":  # This may hold EXIF, which OpenCV 4.12 ignores.
            raster = _decode_with_pillow(content, WebPImagePlugin.WebPImageFile)
        case str(format_name) if format_name in UNSUPPORTED_FORMATS:
            raise CaffeError(describe_unsupported_format(format_name))
        case _:
            raster = _decode_with_opencv(content)
    return raster, raster.orientation


def _decode_jpeg(content: bytes, flags: int) -> Raster:
    try:
        return _decode_with_opencv(content, flags)
    except CaffeError:
        repaired = jpeg.restore_end_marker(content)
        if repaired is None:
            raise
    return _decode_with_opencv(repaired, flags)


def _decode_png(content: bytes) -> Raster:
    raster = _decode_with_opencv(content)
    # OpenCV drops the transparent level of a gray image.
    if raster.samples.ndim == 2 and b"tRNS" in content[: content.find(b"IDAT")]:
        with _report_decoder_errors():
            return raster._replace(samples=imagecodecs.png_decode(content))
    return raster


def _decode_tiff(content: bytes) -> tuple[Raster, int]:
    with _report_decoder_errors():
        tiff = decode_tiff(content)
    # OpenCV always applies a TIFF's orientation.
    raster = tiff.raster or Raster(_decode_with_opencv(content).samples)
    return raster._replace(has_more_pages=tiff.has_more_pages), tiff.orientation


def _decode_netpbm(content: bytes) -> Raster:
    raster = _decode_with_opencv(content)
    header = _NETPBM_MAXVAL.match(content)
    # OpenCV applies maxval only to 8-bit ASCII files.
    is_scaled = raster.samples.dtype == np.uint8 and content[:2] in (b"P2", b"P3")
    if header is None or is_scaled or int(header[1]) in (255, 65535):
        return raster
    return raster._replace(white_level=int(header[1]))


def _decode_with_pillow(content: bytes, plugin: type[ImageFile.ImageFile]) -> Raster:
    with _report_decoder_errors():
        # Unlike Image.open, a plugin does not apply Pillow's own, lower limit on pixels.
        image = plugin(io.BytesIO(content))
        check_pixel_count(image.width * image.height)
        orientation = _parse_orientation(image.info.get("exif", b""))
        samples = np.asarray(image)
    if samples.ndim == 3 and samples.shape[2] >= 3:
        conversion = cv2.COLOR_RGB2BGR if samples.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
        samples = cv2.cvtColor(samples, conversion)
    return Raster(samples, orientation)


def _decode_with_opencv(content: bytes, flags: int = cv2.IMREAD_UNCHANGED) -> Raster:
    try:
        with translate_memory_errors():
            encoded = np.frombuffer(content, np.uint8)
            samples, block_types, blocks = cv2.imdecodeWithMetadata(encoded, flags=flags)
    except cv2.error as error:
        is_too_large = "CV_IO_MAX_IMAGE_PIXELS" in str(error)
        raise CaffeError(PIXEL_LIMIT_MESSAGE if is_too_large else CORRUPT_FILE_MESSAGE) from None
    if samples is None:
        raise CaffeError(CORRUPT_FILE_MESSAGE)
    exif = dict(zip(np.ravel(block_types).tolist(), blocks)).get(cv2.IMAGE_METADATA_EXIF)
    return Raster(samples, 1 if exif is None else _parse_orientation(exif.tobytes()))


def _parse_orientation(exif: bytes) -> int:
    """Return the orientation tag of an EXIF block, or 1.

    Pillow's parser would double the time that `measure_content` takes for a small JPEG.
    """
    exif = exif.removeprefix(b"Exif\0\0")
    byte_order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        (directory_offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
        (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, directory_offset)
        for index in range(entry_count):
            entry_offset = directory_offset + 2 + 12 * index
            tag, value = struct.unpack_from(f"{byte_order}H6xH", exif, entry_offset)
            if tag == ExifTags.Base.Orientation:
                return normalize_orientation(value)
    return 1


@contextmanager
def _report_decoder_errors() -> Iterator[None]:
    """Raise CaffeError for whatever a decoder raises, since malformed files cause any type."""
    try:
        yield
    except (CaffeError, MemoryError):
        raise
    except Exception as error:
        raise CaffeError(f"{CORRUPT_FILE_MESSAGE} ({error})") from None
