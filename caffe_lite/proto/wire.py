"""Zero-copy reading and writing of the large fields of protobuf messages.

The protobuf library would copy such a field several times, and limits a message to 2 GiB. Here the
field remains a view of the file's content or of an array.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import DecodeError

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.limits import MAX_STORED_ENTRIES, TOO_MANY_ENTRIES_MESSAGE
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import write_atomically

Chunk = bytes | memoryview
"""A part of a serialized message."""

_WIRE_TYPE_VARINT = 0
_WIRE_TYPE_LENGTH_DELIMITED = 2
_MIN_SCANNED_BYTES = 1 << 16
"""A shorter remainder of a message is cheap to copy, and is left to the library."""
_MAX_SCANNED_FIELDS = 50_000
"""The library is faster for a message with more fields."""


class TooManyValuesError(DecodeError):
    """A repeated field has more than MAX_STORED_ENTRIES values."""


def parse_message(
    message_class: Any, content: memoryview, *raw_fields: str
) -> tuple[Any, list[list[memoryview]]]:
    """Parse a message, leaving the repeated bytes fields `raw_fields` as views of `content`.

    Returns:
        The message without `raw_fields`, and a list of the unparsed values of each of those.

    Raises:
        DecodeError: The content is truncated or is not such a message.
    """
    fields = message_class.DESCRIPTOR.fields_by_name
    raw_values: dict[int, list[memoryview]] = {fields[name].number: [] for name in raw_fields}
    message = message_class()
    offset = 0
    for _ in range(_MAX_SCANNED_FIELDS):
        if len(content) - offset < _MIN_SCANNED_BYTES:
            break
        tag, start = _read_varint(content, offset)
        field_number, wire_type = divmod(tag, 8)
        if wire_type not in (_WIRE_TYPE_VARINT, _WIRE_TYPE_LENGTH_DELIMITED):
            break
        is_delimited = wire_type == _WIRE_TYPE_LENGTH_DELIMITED
        varint, start = _read_varint(content, start)
        end = start + varint if is_delimited else start
        if end > len(content):
            raise DecodeError
        if is_delimited and field_number in raw_values:
            raw_values[field_number].append(content[start:end])
        else:
            message.MergeFromString(content[offset:end])
        offset = end

    message.MergeFromString(content[offset:])
    for name in raw_fields:
        values = raw_values[fields[name].number]
        copied_values = getattr(message, name)
        if len(values) + len(copied_values) > MAX_STORED_ENTRIES:
            raise TooManyValuesError
        values += map(memoryview, copied_values)
        message.ClearField(name)
    return message, list(raw_values.values())


@contextmanager
def report_decode_errors(content: bytes, path: PathLike, file_type: str) -> Iterator[None]:
    """Turn a DecodeError into a CaffeError that says what the file seems to be instead."""
    try:
        yield
    except TooManyValuesError:
        raise CaffeError(f"{path}: {TOO_MANY_ENTRIES_MESSAGE}") from None
    except DecodeError:
        raise CaffeError(
            f"{path}: cannot be read as a {file_type}: the file is {_describe_content(content)}"
        ) from None


def serialize_field(message_class: Any, name: str, value: Sequence[Chunk]) -> list[Chunk]:
    """Prefix the serialized `value` with the tag of the field `name` and with its length."""
    tag = message_class.DESCRIPTOR.fields_by_name[name].number << 3 | _WIRE_TYPE_LENGTH_DELIMITED
    return [_encode_varint(tag) + _encode_varint(sum(map(len, value))), *value]


def write_chunks(path: PathLike, chunks: Iterable[Chunk]) -> None:
    """Write a serialized message to `path` atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(chunks)


def _describe_content(content: bytes) -> str:
    header = content[:200]
    if header.lstrip().startswith(b"<"):
        return "an HTML page, probably from a failed download"
    if header.lstrip().startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; run `git lfs pull`"
    if all(byte >= 32 or byte in b"\t\n\r" for byte in header):
        return "a text file"
    return f"truncated, damaged or in another format ({len(content):,} bytes)"


def _read_varint(content: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(content[offset : offset + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([(value & 0x7F) | 0x80]) + _encode_varint(value >> 7)
