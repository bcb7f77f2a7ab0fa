"""Caffe's protobuf schema, and readers and writers for its text and binary formats."""

from caffe_lite.proto import caffe_pb2 as caffe_pb2  # pycaffe scripts use it as an attribute.
