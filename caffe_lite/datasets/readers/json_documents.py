"""Parsing of JSON annotation files, and error reporting for their entries."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.reading import read_bytes

MASK_SEGMENTATION = "mask"
POLYGON_SEGMENTATION = "polygons"


def parse_json(path: Path) -> Any:
    """Return the content of a JSON file, or raise CaffeError.

    Each nonempty "segmentation" becomes MASK_SEGMENTATION or POLYGON_SEGMENTATION. Outlines would
    take most of the memory, and a file's format is not known until it has been parsed.
    """
    try:
        return json.loads(read_bytes(path), object_hook=_discard_segmentation)
    except json.JSONDecodeError as error:
        raise CaffeError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise CaffeError(f"{path}: the JSON arrays or objects are nested too deeply") from None
    except ValueError as error:
        raise CaffeError(f"{path}: {error}; save the file as UTF-8") from None


def _discard_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    if segmentation := entry.get("segmentation"):
        is_mask = isinstance(segmentation, dict)
        entry["segmentation"] = MASK_SEGMENTATION if is_mask else POLYGON_SEGMENTATION
    return entry


@contextmanager
def report_invalid_entries(path: Path) -> Iterator[None]:
    """Raise CaffeError if the block fails on a missing key or a value of the wrong type."""
    try:
        yield
    except LookupError as error:
        raise CaffeError(f"{path}: an entry has no {error}") from None
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise CaffeError(f"{path}: an entry is of the wrong type: {error}") from None


def parse_name(value: Any) -> str:
    """Return a JSON value as a class name, which is empty for null.

    JSON can encode NUL and unpaired surrogates. They are replaced, since no file name holds them.
    """
    text = "" if value is None else str(value).encode(errors="replace").decode()
    return " ".join(text.replace("\0", " ").split())
