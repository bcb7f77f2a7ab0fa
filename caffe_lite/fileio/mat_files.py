"""A reader of MATLAB's .mat files, versions 5 to 7. SciPy's can crash on a damaged file."""

import math
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes

_HEADER_BYTES = 128
_TAG_BYTES = 8
_MAX_AXES = 64
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
"""The struct prefix for the last four bytes of the header, which are the version and "MI"."""

# The data types of elements (miMATRIX and so on).
_MATRIX_TYPE = 14
_COMPRESSED_TYPE = 15
_UTF8_TYPE = 16
_NUMERIC_DTYPES = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
    17: "u2",  # UTF-16
    18: "u4",  # UTF-32
}

# The classes of matrices (mxCELL_CLASS and so on).
_CELL_CLASS = 1
_CHAR_CLASS = 4
_NUMERIC_CLASSES = range(6, 16)
_COMPLEX_FLAG = 0x800


class _Element(NamedTuple):
    data_type: int
    data: memoryview


class _Variable(NamedTuple):
    name: str
    value: np.ndarray | None  # None for a class that is not supported


def read_mat(path: PathLike) -> dict[str, np.ndarray]:
    """Read the variables that are real arrays, strings or cell arrays, and skip the others.

    Numbers keep the dtype in which they are stored. A cell array has dtype object, and a character
    matrix becomes an array with one string per row.

    Raises:
        CaffeError: The file is damaged, or has another version.
    """
    content = memoryview(read_bytes(path))
    try:
        byte_order = _BYTE_ORDERS.get(bytes(content[_HEADER_BYTES - 4 : _HEADER_BYTES]))
        if not byte_order:
            raise ValueError("the file has another header")
        variables = _MatParser(byte_order).parse_variables(content[_HEADER_BYTES:])
        return {name: value for name, value in variables if name and value is not None}
    except (ValueError, struct.error, zlib.error) as error:
        raise CaffeError(
            f"{path}: not a valid .mat file of version 5 to 7, as MATLAB's save -v7 writes: {error}"
        ) from None


class _MatParser:
    def __init__(self, byte_order: str) -> None:
        self._byte_order = byte_order
        self._decompressed_bytes = 0

    def parse_variables(self, content: memoryview) -> Iterator[_Variable]:
        for element in self._split_elements(content):
            if element.data_type == _COMPRESSED_TYPE:
                inner_elements = self._split_elements(self._decompress_element(element.data))
                yield from map(self._parse_matrix, inner_elements)
            else:
                yield self._parse_matrix(element)

    def _decompress_element(self, compressed: memoryview) -> memoryview:
        """Decompress no more than the size that the inner element's tag declares."""
        tag = zlib.decompressobj().decompress(compressed, _TAG_BYTES)
        _, size = struct.unpack(f"{self._byte_order}II", tag)
        self._decompressed_bytes += size
        if self._decompressed_bytes > limits.MAX_FILE_BYTES:
            limit = limits.format_byte_limit(limits.MAX_FILE_BYTES)
            raise ValueError(f"the file unpacks to more than {limit}")
        stream = zlib.decompressobj()
        content = stream.decompress(compressed, size + 2 * _TAG_BYTES)  # with the tag and padding
        if not stream.eof:
            raise ValueError("a compressed variable is truncated, or longer than its declared size")
        return memoryview(content)

    def _split_elements(self, content: memoryview) -> Iterator[_Element]:
        offset = 0
        while offset < len(content):
            data_type, size = struct.unpack_from(f"{self._byte_order}II", content, offset)
            if data_type >> 16:  # the small format, with up to 4 bytes of data inside the tag
                size, data_type = divmod(data_type, 1 << 16)
                start = offset + 4
                offset += _TAG_BYTES
            else:
                padding = 0 if data_type == _COMPRESSED_TYPE else -size % 8
                start = offset + _TAG_BYTES
                offset = start + size + padding
            if start + size > len(content):
                raise ValueError("the file is truncated")
            yield _Element(data_type, content[start : start + size])

    def _parse_matrix(self, element: _Element, depth: int = 0) -> _Variable:
        if element.data_type != _MATRIX_TYPE or depth > limits.MAX_NESTING_DEPTH:
            raise ValueError("a variable is not a matrix, or its cells are nested too deeply")
        if not element.data:
            return _Variable("", np.empty((0, 0)))
        flags_element, *other_elements = self._split_elements(element.data)
        (flags,) = struct.unpack_from(f"{self._byte_order}I", flags_element.data)
        matrix_class = flags & 0xFF
        is_supported = matrix_class in (_CELL_CLASS, _CHAR_CLASS, *_NUMERIC_CLASSES)
        if flags & _COMPLEX_FLAG or not is_supported:
            return _Variable("", None)

        shape_element, name_element, *value_elements = other_elements
        axis_count = min(len(shape_element.data) // 4, _MAX_AXES)
        shape = np.frombuffer(shape_element.data, f"{self._byte_order}u4", axis_count).tolist()
        if matrix_class == _CELL_CLASS:
            cells = (self._parse_matrix(cell, depth + 1).value for cell in value_elements)
            values = np.fromiter(cells, object, len(value_elements))
        elif matrix_class == _CHAR_CLASS:
            values = np.array(list("".join(map(self._parse_text, value_elements))), "U1")
        else:
            (numbers_element,) = value_elements
            values = self._parse_numbers(numbers_element)
        if values.size != math.prod(shape):
            raise ValueError(f"a variable of shape {shape} holds {values.size} values")
        values = values.reshape(shape, order="F")
        if matrix_class == _CHAR_CLASS and values.size and values.ndim:
            values = np.ascontiguousarray(values).view(f"U{shape[-1]}")[..., 0]
        return _Variable(str(name_element.data, "latin-1"), values)

    def _parse_numbers(self, element: _Element) -> np.ndarray:
        if element.data_type not in _NUMERIC_DTYPES:
            raise ValueError(f"the file holds numbers of unknown type {element.data_type}")
        return np.frombuffer(element.data, self._byte_order + _NUMERIC_DTYPES[element.data_type])

    def _parse_text(self, element: _Element) -> str:
        if element.data_type == _UTF8_TYPE:
            return str(element.data, "utf-8", "replace")
        return self._parse_numbers(element).astype("<u4").tobytes().decode("utf-32-le", "replace")
