"""Translation of OpenCV's allocation failures into MemoryError."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# The message is matched because `cv2.error.code` is a class attribute, which all threads share.
_ALLOCATION_FAILURE = re.compile(r"Failed to allocate \d+ bytes|bad.alloc")


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise MemoryError for a `cv2.error` from a failed allocation. This is also a decorator."""
    try:
        yield
    except Exception as error:
        is_from_opencv = type(error).__module__ == "cv2"  # Importing cv2 would slow every command.
        failure = _ALLOCATION_FAILURE.search(str(error)) if is_from_opencv else None
        if failure:
            raise MemoryError(f"OpenCV: {failure[0]}") from None
        raise
