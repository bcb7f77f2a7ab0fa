"""The compiled schema, compared with its source and with the fields of the original Caffe."""

import csv

import pytest
from google.protobuf import descriptor_pb2

from caffe_lite.proto.schema import POOL

from support.paths import GOLDEN_DIRECTORY, REPOSITORY_ROOT

PROTO_DIRECTORY = REPOSITORY_ROOT / "caffe_lite" / "proto"


@pytest.fixture(scope="module")
def caffe_schema_rows():
    with (GOLDEN_DIRECTORY / "schema.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def find_field_descriptor(message_name, field_name):
    message = descriptor_pb2.DescriptorProto()
    POOL.FindMessageTypeByName(f"caffe.{message_name}").CopyToProto(message)
    return next(field for field in message.field if field.name == field_name)


def read_descriptor_set(path):
    return descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes())


def test_compiled_schema_matches_proto_files(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    output_path = tmp_path / "schema.binpb"
    options = [f"-I{PROTO_DIRECTORY}", f"-o{output_path}"]
    assert protoc.main(["protoc", *options, "caffe.proto", "stored.proto"]) == 0
    shipped = read_descriptor_set(PROTO_DIRECTORY / "schema.binpb")
    assert shipped == read_descriptor_set(output_path), "run `make schema`"


def test_schema_has_every_enum_value_of_caffe(caffe_schema_rows):
    for row in caffe_schema_rows:
        if row["label"] == "enum_value":
            enum = POOL.FindEnumTypeByName(f"caffe.{row['message']}")
            assert enum.values_by_name[row["field"]].number == int(row["number"]), row


def test_schema_has_every_field_of_caffe(caffe_schema_rows):
    for row in caffe_schema_rows:
        if row["label"] == "enum_value":
            continue
        field = find_field_descriptor(row["message"], row["field"])
        type_name = field.Type.Name(field.type).removeprefix("TYPE_").lower()
        assert field.number == int(row["number"]), row
        assert field.options.packed == bool(row["packed"]), row
        assert field.Label.Name(field.label) == f"LABEL_{row['label'].upper()}", row
        assert type_name + field.type_name.replace(".caffe.", ":") == row["type"], row
        if type_name == "float":
            assert float(field.default_value or 0) == pytest.approx(float(row["default"] or 0)), row
        else:
            assert field.default_value == row["default"], row
