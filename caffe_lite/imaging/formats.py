"""Recognition of image formats by suffix and by content."""

import re
from contextlib import suppress
from pathlib import Path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".jfif", ".jpe", ".avif", ".jp2", ".gif", ".pnm", ".pbm"),
)
"""The suffixes of the supported formats. Among images with one stem, the earliest is preferred."""

CAMERA_RAW = "camera raw"
CAMERA_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2")
"""Most raw files have a TIFF signature and would decode to a thumbnail, so the suffix decides."""

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM....\0\0\0\0",
    "GIF": rb"GIF8[79]a",
    "Netpbm": rb"P[1-6]\s+[\d#]",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "AVIF": rb"....ftyp(?:....){0,8}avi[fs]",
    "HEIC": rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "OpenEXR": rb"v/1\x01",
    "Photoshop": rb"8BPS",
    "DICOM": rb".{128}DICM",
}
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _SIGNATURES.items()}
_SIGNATURE_BYTES = 132
_UNSUPPORTED_SUFFIXES = {
    "HEIC": (".heic", ".heif", ".hif"),
    "JPEG XL": (".jxl",),
    "OpenEXR": (".exr",),
    "Photoshop": (".psd",),
    "DICOM": (".dcm",),
    CAMERA_RAW: CAMERA_RAW_SUFFIXES,
}
UNSUPPORTED_FORMATS = tuple(_UNSUPPORTED_SUFFIXES)


def has_image_suffix(path: Path) -> bool:
    """Return whether the suffix of `path`, in any case, is that of a supported format."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def identify_format(content: bytes) -> str | None:
    """Return the name of the image format whose signature `content` starts with, or None."""
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(content)), None)


def identify_file(path: Path) -> str | None:
    """Return the image format of a file whose suffix is not among IMAGE_SUFFIXES, or None."""
    suffix = path.suffix.lower()
    with suppress(OSError):
        if suffix not in CAMERA_RAW_SUFFIXES and path.is_file():  # A pipe would block.
            with path.open("rb") as file:
                if format_name := identify_format(file.read(_SIGNATURE_BYTES)):
                    return format_name
    for format_name, suffixes in _UNSUPPORTED_SUFFIXES.items():
        if suffix in suffixes:
            return format_name
    return None


def describe_unsupported_format(format_name: str) -> str:
    """Return the error message for an image in one of UNSUPPORTED_FORMATS."""
    return f"{format_name} images are not supported; convert this file to JPEG, PNG or TIFF"
