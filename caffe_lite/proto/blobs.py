"""Conversion between NumPy arrays and serialized BlobProto messages."""

import math
from typing import Any

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.limits import describe_invalid_shape
from caffe_lite.proto import wire
from caffe_lite.proto.schema import BlobProto, StoredBlob

_LEGACY_SHAPE_FIELDS = ("num", "channels", "height", "width")


def parse_blob(content: memoryview, source: str) -> np.ndarray:
    """Return a serialized blob's data as a float32 array, which may be a view of `content`.

    Raises:
        CaffeError: The shape is invalid or disagrees with the data. `source` starts the message.
    """
    blob, (data_chunks, _) = wire.parse_message(StoredBlob, content, "data", "diff")
    if any(blob.HasField(field) for field in _LEGACY_SHAPE_FIELDS):
        shape = [getattr(blob, field) for field in _LEGACY_SHAPE_FIELDS]
    else:
        shape = list(blob.shape.dim)
    packed_data = data_chunks[0] if len(data_chunks) == 1 else memoryview(b"".join(data_chunks))
    if packed_data:
        values = np.frombuffer(packed_data, "<f4", len(packed_data) // 4)
    else:  # The blob holds doubles, or floats that are not packed.
        blob_proto = BlobProto.FromString(blob.SerializeToString())
        with np.errstate(over="ignore"):  # The net reports non-finite weights when it loads them.
            values = np.array(blob_proto.double_data or blob_proto.data, np.float32)
    if shape_error := describe_invalid_shape(tuple(shape)):
        raise CaffeError(f"{source}: damaged: a blob's {shape_error}")
    if values.size != math.prod(shape):
        raise CaffeError(f"{source}: damaged: a blob of shape {shape} holds {values.size} values")
    return values.reshape(shape)


def convert_blob_proto(blob_proto: Any, source: str) -> np.ndarray:
    """Return the data of a BlobProto message as a float32 array. See `parse_blob`."""
    return parse_blob(memoryview(blob_proto.SerializeToString()), source)


def serialize_blob(data: np.ndarray, diff: np.ndarray | None = None) -> list[wire.Chunk]:
    """Serialize a BlobProto. Contiguous float32 arrays are not copied."""
    chunks = []
    for field, array in (("data", data), ("diff", diff)):
        if array is not None:
            raw_bytes = np.ascontiguousarray(array, "<f4").reshape(-1).view(np.uint8)
            chunks += wire.serialize_field(StoredBlob, field, [raw_bytes.data])
    return [*chunks, StoredBlob(shape={"dim": data.shape}).SerializeToString()]
