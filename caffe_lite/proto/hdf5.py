"""HDF5 files, read without following links to other files and within the size limits."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import write_file

HDF5_SIGNATURE = b"\x89HDF"

_HEAP_HEADER = re.compile(rb"GCOL\x01...(?P<size>.{8})", re.DOTALL)
_HEAP_OBJECT_HEADER = struct.Struct("<H6xQ")


@contextmanager
def open_hdf5(path: PathLike, content: bytes) -> Iterator[Any]:
    """Validate the file `path`, whose bytes are `content`, and yield it as an h5py.File.

    Raises:
        CaffeError: The file is damaged or too large, or the body of the `with` statement failed.
    """
    import h5py

    try:
        _validate_global_heaps(content)
        with h5py.File(path, "r") as file, np.errstate(all="ignore"):
            _validate_tree(file, path)
            yield file
    except CaffeError:
        raise
    except Exception as error:  # h5py has no single exception type for a damaged file.
        raise CaffeError(f"{path}: truncated, or not one of Caffe's HDF5 files: {error}") from None


@contextmanager
def create_hdf5(path: PathLike) -> Iterator[Any]:
    """Yield an empty h5py.File, and then write it to `path` atomically."""
    import h5py

    buffer = io.BytesIO()  # The HDF5 library crashes the process after a failed write to disk.
    with h5py.File(buffer, "w") as file:
        yield file
    write_file(path, buffer.getvalue())


def key_by_index(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Name arrays "0", "1" and so on, as Caffe names the datasets of a group."""
    return {str(index): array for index, array in enumerate(arrays)}


def read_indexed_arrays(group: Any) -> list[np.ndarray]:
    """Read the datasets "0", "1" and so on of `group` as float32 arrays."""
    dataset_count = sum(is_dataset(item) for item in group.values())
    return [np.asarray(group[str(index)], np.float32) for index in range(dataset_count)]


def is_dataset(item: Any) -> bool:
    """Return whether a member of an HDF5 group is an array rather than another group."""
    return hasattr(item, "dtype")


def _validate_global_heaps(content: bytes) -> None:
    """Check the heaps that hold strings. The HDF5 library loops forever if a size is damaged."""
    header_size = _HEAP_OBJECT_HEADER.size
    for heap in _HEAP_HEADER.finditer(content):
        offset = heap.end()
        end = heap.start() + int.from_bytes(heap["size"], "little")
        while offset + header_size <= end <= len(content):
            index, size = _HEAP_OBJECT_HEADER.unpack_from(content, offset)
            # Object 0 is the free space. The others are padded to a multiple of 8 bytes.
            step = header_size + size + -size % 8 if index else size
            if not 0 < step <= end - offset:
                raise ValueError("a global heap is damaged")
            offset += step


def _validate_tree(file: Any, path: PathLike) -> None:
    """Check that the file is a tree without links, as Caffe's files are, and within the limits."""
    import h5py

    queue = [(file, 0)]
    visited_ids = {file.id}
    byte_count = 0
    for group, depth in queue:
        # A layer has one group for its data and another for its diffs.
        if len(queue) + len(group) > 2 * limits.MAX_STORED_ENTRIES:
            raise CaffeError(f"{path}: {limits.TOO_MANY_ENTRIES_MESSAGE}")
        for name in group:
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                raise ValueError(f"'{name}' is a link")
            item = group[name]
            if isinstance(item, h5py.Group):
                if item.id in visited_ids or depth == limits.MAX_NESTING_DEPTH:
                    raise ValueError(f"group '{name}' appears twice, or is nested too deeply")
                visited_ids.add(item.id)
                queue.append((item, depth + 1))
                continue
            if item.external or item.is_virtual:
                raise ValueError(f"the values of '{item.name}' are in another file")
            byte_count += item.size * max(item.dtype.itemsize, 4)
            if byte_count > limits.MAX_FILE_BYTES:
                limit = limits.format_byte_limit(limits.MAX_FILE_BYTES)
                raise CaffeError(f"{path}: the arrays are larger than the limit of {limit}")
