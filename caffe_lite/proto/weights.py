"""The reader and writer of .caffemodel files, in protobuf or HDF5 format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.proto import wire
from caffe_lite.proto.blobs import convert_blob_proto, parse_blob, serialize_blob
from caffe_lite.proto.hdf5 import (
    HDF5_SIGNATURE,
    create_hdf5,
    is_dataset,
    key_by_index,
    open_hdf5,
    read_indexed_arrays,
)
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.schema import LayerParameter, StoredLayer, StoredNet, StoredV1Layer

_HDF5_INFO_ATTRIBUTE = "caffe_lite"


@dataclass
class LayerWeights:
    """The parameter blobs of one layer, as float32 arrays in Caffe's layout."""

    name: str
    type: str
    """Empty if the file does not record it, as with V1 and HDF5 files."""
    blobs: list[np.ndarray]
    diffs: list[np.ndarray] = field(default_factory=list)
    """Gradients to write beside the blobs. They are never read."""
    spec: Any = None
    """A LayerParameter to write, for programs that read the graph from a caffemodel."""
    stride: int | None = None
    """The stride that a convolution was trained with, or None if the file does not record it."""


@dataclass
class Weights:
    """The contents of a caffemodel."""

    layers: list[LayerWeights]
    info: ModelInfo = field(default_factory=ModelInfo)
    name: str = ""
    """The net's name."""
    origin: str = ""
    """The file or other source of the weights, for messages."""


def read_weights(path: PathLike) -> Weights:
    """Read a caffemodel in the current, the V1 or the HDF5 format, as its content indicates.

    Raises:
        CaffeError: The file is unreadable, damaged or not a caffemodel.
    """
    if str(path).endswith((".solverstate", ".solverstate.h5")):
        raise CaffeError(f"{path}: this is a solver state; its weights are in a .caffemodel")
    content = read_bytes(path)
    if content.startswith(HDF5_SIGNATURE):
        with open_hdf5(path, content) as file:
            layers = list(_read_hdf5_layers(file["data"]))
            info = ModelInfo.from_json(file.attrs.get(_HDF5_INFO_ATTRIBUTE, ""), path)
        weights = Weights(layers, info, origin=str(path))
    else:
        with wire.report_decode_errors(content, path, "caffemodel"):
            weights = parse_weights([memoryview(content)], path)
    if not weights.layers:
        raise CaffeError(f"{path}: not a caffemodel: the file holds no layers")
    return weights


def write_weights(path: PathLike, weights: Weights, hdf5: bool = False) -> None:
    """Write a caffemodel atomically, in protobuf format unless `hdf5` is True."""
    if not hdf5:
        wire.write_chunks(path, serialize_weights(weights))
        return
    with create_hdf5(path) as file:
        file.attrs[_HDF5_INFO_ATTRIBUTE] = weights.info.to_json()
        data_group = file.create_group("data")
        for layer in weights.layers:
            data_group.require_group(layer.name).update(key_by_index(layer.blobs))
            if layer.diffs:
                file.require_group(f"diff/{layer.name}").update(key_by_index(layer.diffs))


def parse_weights(contents: Sequence[memoryview], path: PathLike) -> Weights:
    """Parse serialized NetParameter messages, merging them as protobuf does."""
    layers = []
    info_json = ""
    for content in contents:
        net, (raw_layers, raw_v1_layers) = wire.parse_message(StoredNet, content, "layer", "layers")
        info_json = net.info or info_json
        layers += [_parse_layer(StoredLayer, raw_layer, path) for raw_layer in raw_layers]
        layers += [_parse_layer(StoredV1Layer, raw_layer, path) for raw_layer in raw_v1_layers]
    return Weights(layers, ModelInfo.from_json(info_json, path), origin=str(path))


def serialize_weights(weights: Weights) -> Iterator[wire.Chunk]:
    """Serialize a NetParameter one layer at a time."""
    yield StoredNet(name=weights.name.encode(), info=weights.info.to_json()).SerializeToString()
    for layer in weights.layers:
        stored_layer = StoredLayer(name=layer.name.encode(), type=layer.type.encode())
        if layer.spec:
            stored_layer.MergeFromString(layer.spec.SerializeToString())
            stored_layer.ClearField("blobs")
        chunks = [stored_layer.SerializeToString()]
        for data, diff in zip_longest(layer.blobs, layer.diffs):
            chunks += wire.serialize_field(StoredLayer, "blobs", serialize_blob(data, diff))
        yield from wire.serialize_field(StoredNet, "layer", chunks)


def extract_inline_weights(net: Any, path: str) -> Weights:
    """Return the weights that a prototxt's NetParameter holds in its layers' `blobs` fields."""
    layers = []
    for layer in net.layer:
        if blobs := [convert_blob_proto(blob, path) for blob in layer.blobs]:
            layers.append(LayerWeights(layer.name, layer.type, blobs))
    return Weights(layers, origin=path)


def is_shape_compatible(stored_shape: Sequence[int], expected_shape: Sequence[int]) -> bool:
    """Compare two shapes, allowing for old files, which pad a shape to four axes with ones."""
    padded_shape = (1,) * (4 - len(expected_shape)) + tuple(expected_shape)
    return tuple(stored_shape) in (tuple(expected_shape), padded_shape)


def is_pretrained(source: PathLike) -> bool:
    """Return whether `source` names another framework's weights, which need conversion."""
    return str(source).startswith("hf:") or str(source).lower().endswith(".safetensors")


def get_convolution_stride(spec: Any) -> int:
    """Return the largest of `stride` and `stride_h` in a convolution's LayerParameter."""
    settings = spec.convolution_param
    return int(max(*settings.stride, settings.stride_h, 1))


def _parse_layer(message_class: Any, content: memoryview, path: PathLike) -> LayerWeights:
    stored_layer, (raw_blobs,) = wire.parse_message(message_class, content, "blobs")
    name = stored_layer.name.decode(errors="replace")
    layer_type = stored_layer.type.decode(errors="replace") if message_class is StoredLayer else ""
    blobs = [parse_blob(raw_blob, f"{path}: layer '{name}'") for raw_blob in raw_blobs]
    stride = _read_stored_stride(stored_layer) if layer_type == "Convolution" else None
    return LayerWeights(name, layer_type, blobs, stride=stride)


def _read_stored_stride(stored_layer: Any) -> int | None:
    try:
        spec = LayerParameter.FromString(stored_layer.SerializeToString())
    except DecodeError:  # A fork may use a field number for another message.
        return None
    return get_convolution_stride(spec) if spec.HasField("convolution_param") else None


def _read_hdf5_layers(parent: Any, prefix: str = "") -> Iterator[LayerWeights]:
    """Read the groups recursively: a slash in a name such as rpn_conv/3x3 nests its group."""
    for name, item in parent.items():
        if not is_dataset(item):
            yield LayerWeights(prefix + name, "", read_indexed_arrays(item))
            yield from _read_hdf5_layers(item, f"{prefix}{name}/")
