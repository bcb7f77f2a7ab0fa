"""Size-limited reads of users' files, with errors that name the path."""

import os
import stat

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.paths import PathLike


def read_bytes(path: PathLike, max_bytes: int = limits.MAX_FILE_BYTES) -> bytes:
    """Read a complete file.

    A pipe or a device might never end, so it is accepted only if `max_bytes` is no larger than
    the limit of a prototxt.

    Raises:
        CaffeError: The file cannot be read, or is larger than `max_bytes`.
    """
    try:
        status = os.stat(path)
        is_stream = not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
        if is_stream and max_bytes > limits.MAX_PROTOTXT_BYTES:
            raise CaffeError(f"{path}: cannot read this file: it is a pipe or a device")
        if status.st_size <= max_bytes:
            with open(path, "rb") as file:
                content = file.read(max_bytes + 1 if is_stream else -1)
            if len(content) <= max_bytes:
                return content
    except OSError as error:
        raise CaffeError(f"{path}: cannot read this file: {error.strerror}") from None
    except ValueError as error:  # the path contains a NUL character
        raise CaffeError(f"{path}: cannot read this file: {error}") from None
    raise CaffeError(
        f"{path}: this file is larger than the limit of {limits.format_byte_limit(max_bytes)}"
    )


def read_text(path: PathLike, max_bytes: int = limits.MAX_FILE_BYTES) -> str:
    """Read a UTF-8 file, dropping any byte order mark and converting line endings to LF.

    Invalid bytes become U+FFFD, so a comment in another encoding is accepted, as it is by Caffe.

    Raises:
        CaffeError: The file cannot be read, is larger than `max_bytes`, or is binary or UTF-16.
    """
    text = read_bytes(path, max_bytes).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise CaffeError(
            f"{path}: this is a binary or UTF-16 file, where UTF-8 text is expected. "
            "Check the path, or save the file as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
