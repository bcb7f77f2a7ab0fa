"""Encoders for the image formats and sample types that the tests read."""

import io

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image

HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def make_scene(channels=None):
    """Return 40x60 uint8 noise below 40, with a rectangle of 240 at rows 5-14, columns 5-24."""
    shape = (40, 60, channels) if channels else (40, 60)
    scene = np.random.default_rng(0).integers(0, 40, shape, np.uint8)
    scene[5:15, 5:25] = 240
    return scene


def encode_with_opencv(samples, suffix, *parameters):
    return cv2.imencode(suffix, samples, parameters)[1].tobytes()


def encode_with_pillow(image, format_name, orientation=None, **options):
    if orientation:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif.tobytes()
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def encode_each_format(pixels):
    """Return a file for each decoding path, from (H, W, 3) uint8 `pixels`."""
    gray = pixels[..., 0]
    with_alpha = np.dstack([pixels, gray])
    return [
        encode_with_pillow(pixels, "JPEG", progressive=True)[:-2],
        encode_with_pillow(gray, "PNG", 6, transparency=0),
        encode_with_pillow(with_alpha, "WEBP", 8),
        encode_with_pillow(pixels, "AVIF", 5, speed=10),
        encode_with_pillow(Image.fromarray(pixels).convert("P"), "TIFF", 6),
        encode_tiff(gray / np.float32(7), extratags=[(42113, "s", 0, "0")]),
        encode_tiff(
            with_alpha.astype(np.int16),
            photometric="rgb",
            extrasamples=["assocalpha"],
            tile=(16, 16),
        ),
        encode_tiff(gray.astype(np.uint16), photometric="miniswhite", compression="lzw"),
        b"P5 2 2 4095\n" + gray.tobytes()[:8],
    ]
