"""Upper limits on what an input file may contain. docs/limits.md lists them for users."""

import math
import os

MAX_PROTOTXT_BYTES = 8 << 20
MAX_CONFIG_BYTES = 4 << 20
"""The size of a config with its YAML aliases expanded."""
MAX_LIST_BYTES = 256 << 20
"""The size of a list of images or of class names."""
MAX_FILE_BYTES = 8 << 30
"""The size of any other file, and the decompressed size of a compressed one."""

MAX_NESTING_DEPTH = 50
MAX_PROTOTXT_TOKENS = 500_000
MAX_LAYERS = 10_000
MAX_STORED_ENTRIES = 5 * MAX_LAYERS
"""A caffemodel's layers, including the Splits that Caffe adds, or a solver state's blobs."""
TOO_MANY_ENTRIES_MESSAGE = (
    f"the file holds more than the limit of {MAX_STORED_ENTRIES:,} layers or blobs"
)
MAX_BLOB_AXES = 32
MAX_BLOB_ELEMENTS = 2**31 - 1
MAX_BOXES_PER_IMAGE = 100_000

# OpenCV reads this variable when it is first imported, and checks image headers against it.
MAX_IMAGE_PIXELS = int(os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(1 << 28)))


def describe_invalid_shape(shape: tuple[int, ...]) -> str | None:
    """Return the reason why no blob can have `shape`, or None if it is valid."""
    if len(shape) > MAX_BLOB_AXES:
        return f"shape has {len(shape)} axes, more than the limit of {MAX_BLOB_AXES}"
    if min(shape, default=0) < 0:
        return f"shape {shape} has a negative dimension"
    # Zero dimensions are skipped, since the strides of an empty blob must not overflow either.
    if math.prod(filter(None, shape)) > MAX_BLOB_ELEMENTS:
        return f"shape {shape} has more than {MAX_BLOB_ELEMENTS:,} elements"
    return None


def format_byte_limit(byte_count: int) -> str:
    """Format a limit that is a multiple of 1 MiB, as in "8 GiB"."""
    return f"{byte_count >> 30} GiB" if byte_count >> 30 else f"{byte_count >> 20} MiB"
