"""Fast validation and repair of JPEG files, at the level of their segments."""

import hashlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL import JpegImagePlugin

from caffe_lite.fileio import limits

_START_MARKER = b"\xff\xd8"
_END_MARKER = b"\xff\xd9"
_BASELINE_FRAME = 0xFFC0
_PROGRESSIVE_FRAME = 0xFFC2
_START_OF_SCAN = 0xFFDA
_ANY_MARKER = re.compile(rb"\xff[^\0]")
_SEGMENT_MARKER = re.compile(rb"\xff[^\0\xd0-\xd8\xff]")
_SIZE_FIELDS = struct.Struct(">HH")
_SIZE_FIELDS_OFFSET = 5
"""The offset of the height and width from the start of a frame segment."""
_MAX_SIDE = 65500
"""libjpeg's limit on the height and width."""
_PROBE_SCAN_BYTES = 4096
"""A length of entropy-coded data that certainly holds the first pixels."""


class JpegProbe(NamedTuple):
    """A JPEG file that is reduced to its first two pixels, with all of its headers."""

    content: bytes
    stored_size: tuple[int, int]
    """The (height, width) of the original."""


def make_probe(content: bytes) -> JpegProbe | None:
    """Return a probe that decodes exactly if `content` does, in a fraction of the time.

    After the headers, libjpeg rejects a baseline JPEG only if its end is missing. Reading the
    headers with Pillow is no faster, and accepts corrupt tables that libjpeg rejects.

    Returns:
        None unless `content` is a baseline JPEG that has its end marker and is within the limits.
    """
    if not (content.startswith(_START_MARKER) and content.endswith(_END_MARKER)):
        return None
    try:
        size_offset, scan_offset = _locate_size_and_scan(content)
        height, width = _SIZE_FIELDS.unpack_from(content, size_offset)
    except struct.error:
        return None
    if not 0 < height * width <= limits.MAX_IMAGE_PIXELS or max(height, width) >= _MAX_SIDE:
        return None
    headers = bytearray(content[:scan_offset])
    headers[size_offset : size_offset + _SIZE_FIELDS.size] = _SIZE_FIELDS.pack(1, 2)
    # The scan stops before any marker, where libjpeg would print a warning about unused bytes.
    scan = _ANY_MARKER.split(content[scan_offset : scan_offset + _PROBE_SCAN_BYTES], 1)[0]
    return JpegProbe(bytes(headers) + scan, (height, width))


def _locate_size_and_scan(content: bytes) -> tuple[int, int]:
    """Return the offsets of a baseline frame's size and scan data, or raise struct.error."""
    offset = len(_START_MARKER)
    size_offset = None
    while True:
        marker, length = struct.unpack_from(">HH", content, offset)
        if marker == _BASELINE_FRAME:
            size_offset = offset + _SIZE_FIELDS_OFFSET
        offset += 2 + length
        if marker == _START_OF_SCAN and size_offset:
            return size_offset, offset


def restore_end_marker(content: bytes) -> bytes | None:
    """Return the JPEG with its end marker appended, or None if more than that is missing.

    libjpeg substitutes zeros for any data that is missing before an end marker. The file is
    therefore also decoded with noise appended: the pixels are equal only if the scan is complete.
    """
    body = content.removesuffix(_END_MARKER[:1])
    with suppress(OSError, SyntaxError, ValueError, IndexError, struct.error):
        if _has_all_scans(body):
            digests = {_hash_pixels(body + tail + _END_MARKER) for tail in (b"", _make_noise())}
            return body + _END_MARKER if len(digests) == 1 else None
    return None


def _iterate_segments(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each segment's marker and payload, without the entropy-coded data."""
    offset = len(_START_MARKER)
    while match := _SEGMENT_MARKER.search(content, offset):
        marker, length = struct.unpack_from(">HH", content, match.start())
        offset = match.end() + length
        yield marker, content[match.end() + 2 : offset]


def _has_all_scans(content: bytes) -> bool:
    """Return whether the scans give every coefficient of every component its last bit."""
    missing: set[tuple[int, int]] | None = None
    is_progressive = False
    for marker, payload in _iterate_segments(content):
        if _BASELINE_FRAME <= marker <= _PROGRESSIVE_FRAME:
            is_progressive = marker == _PROGRESSIVE_FRAME
            missing = {(component, index) for component in payload[6::3] for index in range(64)}
        elif marker == _START_OF_SCAN and missing:
            first, last, bit_positions = payload[-3:] if is_progressive else (0, 63, 0)
            indices = range(first, last + 1) if bit_positions & 0xF == 0 else ()
            missing -= {(component, index) for component in payload[1:-3:2] for index in indices}
    return missing == set()


def _make_noise() -> bytes:
    """Return entropy-coded data that is also reached after any of the eight restart markers."""
    noise = bytes(range(0x95, 0xD5))
    return noise + b"".join(bytes([0xFF, code]) + noise for code in range(0xD0, 0xD8))


def _hash_pixels(content: bytes) -> bytes:
    # Pillow, unlike OpenCV, does not print libjpeg's warnings about the noise.
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    if image.width * image.height > limits.MAX_IMAGE_PIXELS:
        raise ValueError("the image exceeds the limit on pixels")
    return hashlib.sha256(image.tobytes()).digest()
