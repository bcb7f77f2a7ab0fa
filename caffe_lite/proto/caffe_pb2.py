"""The `caffe.proto.caffe_pb2` module of pycaffe: every message class and enum of caffe.proto."""

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from caffe_lite.proto.schema import POOL, get_message_class

DESCRIPTOR = POOL.FindFileByName("caffe.proto")
globals().update(
    {name: get_message_class(f"caffe.{name}") for name in DESCRIPTOR.message_types_by_name}
)
Phase = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["Phase"])
TRAIN = Phase.Value("TRAIN")
TEST = Phase.Value("TEST")
