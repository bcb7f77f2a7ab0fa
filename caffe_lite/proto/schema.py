"""Protobuf message classes, built from the compiled schema so that users need no protoc."""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

TRAIN = 0
TEST = 1
PHASE_NAMES = ("TRAIN", "TEST")


def _load_descriptor_pool() -> descriptor_pool.DescriptorPool:
    # The pool is private because a real Caffe in the same process registers the same names.
    pool = descriptor_pool.DescriptorPool()
    compiled_schema = Path(__file__).with_name("schema.binpb").read_bytes()
    for file_descriptor in descriptor_pb2.FileDescriptorSet.FromString(compiled_schema).file:
        pool.Add(file_descriptor)
    return pool


POOL = _load_descriptor_pool()


def get_message_class(full_name: str) -> Any:
    """Return the class of a message type such as "caffe.BlobProto"."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def get_enum_name(message: Any, field: str) -> str:
    """Return the name of the value in the enum field `field` of `message`."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


BlobProto = get_message_class("caffe.BlobProto")
FillerParameter = get_message_class("caffe.FillerParameter")
LayerParameter = get_message_class("caffe.LayerParameter")
NetParameter = get_message_class("caffe.NetParameter")
NetState = get_message_class("caffe.NetState")
SolverParameter = get_message_class("caffe.SolverParameter")
StoredBlob = get_message_class("caffe_lite.StoredBlob")
StoredLayer = get_message_class("caffe_lite.StoredLayer")
StoredNet = get_message_class("caffe_lite.StoredNet")
StoredSolverState = get_message_class("caffe_lite.StoredSolverState")
StoredV1Layer = get_message_class("caffe_lite.StoredV1Layer")
