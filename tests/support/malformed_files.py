"""Files that exceed a limit of docs/limits.md, or that try to read other files or run code.

`CASES` maps a name to a function that writes the case's files into a directory. The function
returns the command line to run and a regular expression for the expected error.
"""

import io
import json
import pickle
import struct
import zipfile
import zlib

import h5py
import numpy as np

from caffe_lite.fileio import limits

from support.labeled import (
    CAT_XML,
    create_coco_json,
    create_file,
    create_image,
    create_labeled_images,
)
from support.nets import format_inputs, format_layer, format_python_layer

CASES = {}
SLOW_CASES = set()
"""The names of the cases that only the benchmark runs."""
PICKLE_SIDE_EFFECT = "created_by_pickle"
"""The directory that would exist if a pickle could run code."""

_VALID_NET = format_inputs(x=(1, 1)) + format_layer("ReLU", "x", "y")
_ALIAS_CHAIN = ", ".join(f"&a{level + 1} [*a{level}, *a{level}]" for level in range(40))
_EXPONENTIAL_YAML = f"[&a0 [1, 1], {_ALIAS_CHAIN}]"


def _register_case(write_case):
    CASES[write_case.__name__.removeprefix("write_")] = write_case
    return write_case


def _register_slow_case(write_case):
    SLOW_CASES.add(write_case.__name__.removeprefix("write_"))
    return _register_case(write_case)


def _create_sparse_file(path, byte_count):
    with create_file(path, b"").open("wb") as file:
        file.truncate(byte_count)
    return path


def _make_net_command(directory, prototxt):
    return ["inspect", create_file(directory / "net.prototxt", prototxt)]


def _make_config_command(directory, yaml):
    config_path = create_file(directory / "cfg.yml", yaml)
    return [*_make_net_command(directory, _VALID_NET), "--cfg", config_path]


def _make_weights_command(path):
    return [*_make_net_command(path.parent, _VALID_NET), "--weights", path]


def _make_dataset_command(directory):
    return ["check-data", directory, "--output", directory / ".output"]


def _make_xml_command(directory, xml):
    create_image(directory / "a.jpg")
    create_file(directory / "a.xml", xml)
    return _make_dataset_command(directory)


def _make_proposals_command(path, content):
    create_file(path, content)
    create_labeled_images(path.parent, "a")
    create_file(path.parent / "ImageSets/Main/test.txt", "a")
    return ["eval-recall", "--imdb", f"{path.parent}:test", "--proposals", path]


def _encode_png_chunk(content):
    """Add the length and the checksum to a chunk's type and data."""
    return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))


@_register_case
def write_large_prototxt(directory):
    return ["inspect", _create_sparse_file(directory / "net.prototxt", 3 << 30)], "limit of 8 MiB"


@_register_case
def write_endless_prototxt(directory):
    return ["inspect", "/dev/zero"], "limit of 8 MiB"


@_register_case
def write_nested_prototxt(directory):
    return _make_net_command(directory, "\n" + "layer {" * 100_000), "2: more than 50 braces"


@_register_slow_case
def write_many_layers(directory):
    layers = (format_layer("ReLU", "x", "x", name=f"relu{index}") for index in range(20_000))
    prototxt = format_inputs(x=(1,)) + "".join(layers)
    return _make_net_command(directory, prototxt), "10002: .*limit of 10,000 layers"


@_register_slow_case
def write_many_fields(directory):
    return _make_net_command(directory, "a:1 " * 2_000_000), "limit of 500,000 "


@_register_case
def write_large_blob(directory):
    prototxt = format_inputs(x=(1, 1 << 20))
    prototxt += format_layer(
        "InnerProduct", "x", "y", "inner_product_param { num_output: 1048576 }"
    )
    return _make_net_command(directory, prototxt), "layer 'y': .*more than 2,147,483,647 elements"


@_register_case
def write_large_empty_blob(directory):
    prototxt = format_inputs(x=(0, 1 << 40, 1 << 40))
    return _make_net_command(directory, prototxt), "more than 2,147,483,647 elements"


@_register_case
def write_many_axes(directory):
    prototxt = format_inputs(x=(1,) * 70)
    return _make_net_command(directory, prototxt), "70 axes, more than the limit of 32"


@_register_case
def write_aliases_in_param_str(directory):
    prototxt = format_inputs(x=(1,)) + format_python_layer(
        "rpn.proposal_layer.ProposalLayer", "x x x", "y", f"scales: {_EXPONENTIAL_YAML}"
    )
    return _make_net_command(directory, prototxt), "layer 'y': .*aliases repeat over 4 MiB"


@_register_case
def write_large_config(directory):
    command = _make_config_command(directory, "")
    _create_sparse_file(directory / "cfg.yml", 3 << 30)
    return command, "limit of 4 MiB"


@_register_case
def write_nested_config(directory):
    yaml = "EPS: " + "[" * 1_000_000
    return _make_config_command(directory, yaml), "cfg.yml:1: .*nested more than 50 deep"


@_register_case
def write_cyclic_config(directory):
    return _make_config_command(directory, "PIXEL_MEANS: &a [*a]"), "nested more than 50 deep"


@_register_case
def write_aliases_in_config(directory):
    yaml = f"PIXEL_MEANS: {_EXPONENTIAL_YAML}"
    return _make_config_command(directory, yaml), "aliases repeat over 4 MiB"


@_register_case
def write_large_caffemodel(directory):
    path = _create_sparse_file(directory / "a.caffemodel", 9 << 30)
    return _make_weights_command(path), "limit of 8 GiB"


@_register_case
def write_many_stored_layers(directory):
    path = create_file(directory / "a.caffemodel", b"\x12\0" * 5_000_000)
    return _make_weights_command(path), "limit of 50,000 layers"


@_register_case
def write_large_hdf5_array(directory):
    with h5py.File(directory / "a.h5", "w") as file:
        file.create_dataset("data/y/0", (1 << 20, 1 << 20), "f4", chunks=(1, 64))
    return _make_weights_command(directory / "a.h5"), "limit of 8 GiB"


@_register_case
def write_cyclic_hdf5(directory):
    with h5py.File(directory / "a.h5", "w") as file:
        file["data/y"] = file.create_group("data")
    return _make_weights_command(directory / "a.h5"), "appears twice"


@_register_case
def write_hdf5_with_external_storage(directory):
    external_path = create_file(directory / "other", "text")
    with h5py.File(directory / "a.h5", "w") as file:
        file.create_dataset("data/y/0", (1,), "f4", external=str(external_path))
    return _make_weights_command(directory / "a.h5"), "in another file"


@_register_case
def write_hdf5_with_external_link(directory):
    with h5py.File(directory / "a.h5", "w") as file:
        file["data"] = h5py.ExternalLink("other.h5", "data")
    return _make_weights_command(directory / "a.h5"), "is a link"


@_register_case
def write_hdf5_with_endless_heap(directory):
    path = directory / "a.h5"
    with h5py.File(path, "w") as file:
        file["data/y/0"] = [1.0]
        file.attrs["caffe_lite"] = "{}"
    prefix, signature, heap = path.read_bytes().partition(b"GCOL")
    # The first object gets size 0, so a parser that advances by that size never ends.
    create_file(path, prefix + signature + heap[:12] + bytes(16) + heap[28:])
    return _make_weights_command(path), "global heap is damaged"


@_register_case
def write_large_annotation(directory):
    command = _make_xml_command(directory, "")
    _create_sparse_file(directory / "a.xml", 9 << 30)
    return command, "limit of 8 GiB"


@_register_case
def write_endless_annotation(directory):
    create_image(directory / "a.jpg")
    (directory / "a.xml").symlink_to("/dev/zero")
    return _make_dataset_command(directory), "a pipe or a device"


@_register_case
def write_exponential_entities(directory):
    entities = "".join(f'<!ENTITY a{level + 1} "&a{level};&a{level};">' for level in range(40))
    xml = f'<!DOCTYPE a [<!ENTITY a0 "cat">{entities}]><annotation>&a40;</annotation>'
    return _make_xml_command(directory, xml.encode("utf-16")), "a.xml:1: XML's entities"


@_register_case
def write_external_entity(directory):
    create_file(directory / "a.dtd", '<!ENTITY a "cat">')
    xml = f'<!DOCTYPE a SYSTEM "a.dtd">\n<annotation>{CAT_XML.replace("cat", "&a;")}</annotation>'
    return _make_xml_command(directory, xml), "a.xml:2: XML's entities"


@_register_case
def write_nested_xml(directory):
    xml = "<a>" * 100_000 + "</a>" * 100_000
    return _make_xml_command(directory, xml), "nested more than 50 deep"


@_register_case
def write_nested_json(directory):
    create_image(directory / "a.jpg")
    create_file(directory / "all.json", "[" * 1_000_000)
    return _make_dataset_command(directory), "nested too deeply"


@_register_slow_case
def write_many_voc_objects(directory):
    xml = f"<annotation>{CAT_XML * (limits.MAX_BOXES_PER_IMAGE + 1)}</annotation>"
    return _make_xml_command(directory, xml), "limit of 100,000 objects"


@_register_slow_case
def write_many_coco_objects(directory):
    create_image(directory / "a.jpg")
    content = json.loads(create_coco_json(directory / "all.json", ["a.jpg"]).read_text())
    content["annotations"] *= limits.MAX_BOXES_PER_IMAGE + 1
    create_file(directory / "all.json", json.dumps(content))
    return _make_dataset_command(directory), "limit of 100,000 objects"


@_register_slow_case  # the limit also needs a process that imports caffe_lite before cv2
def write_large_image(directory):
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes(30_000 * 3751))
    chunks = map(_encode_png_chunk, (header, pixels, b"IEND"))
    create_file(directory / "a.png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    create_file(directory / "a.xml", f"<annotation>{CAT_XML}</annotation>")
    return _make_dataset_command(directory), "limit of 268,435,456 pixels"


@_register_case
def write_many_proposals(directory):
    content = pickle.dumps([np.zeros((limits.MAX_BOXES_PER_IMAGE + 1, 4), np.uint8)])
    return _make_proposals_command(directory / "a.pkl", content), "more than the limit of 100,000"


@_register_case
def write_pickle_with_code(directory):
    content = b"cos\nmkdir\n(V" + bytes(directory / PICKLE_SIDE_EFFECT) + b"\ntR."
    return _make_proposals_command(directory / "a.pkl", content), "os.mkdir, which is not run"


@_register_case
def write_pickle_with_large_memo_index(directory):
    content = b"\x80\2]r\xff\xff\xff\x7f."
    return _make_proposals_command(directory / "a.pkl", content), "is for 0 images"


@_register_case
def write_pickle_with_nested_dict_key(directory):
    content = b"\x80\2})" + b"\x85" * 1_000_000 + b"Ns."
    return _make_proposals_command(directory / "a.pkl", content), "found dict or set"


@_register_case
def write_npz_with_large_member(directory):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("boxes.npy", b"")
        archive.filelist[0].file_size = 9 << 30
    command = _make_proposals_command(directory / "a.npz", buffer.getvalue())
    return command, "unpacks to more than 8 GiB"


@_register_case
def write_mat_with_large_cell_array(directory):
    # The flags of a cell array, the shape 2**30 x 2**30, an empty name, and no cells.
    matrix = struct.pack("<10I", 6, 8, 1, 0, 5, 8, 1 << 30, 1 << 30, 1, 0)
    content = bytes(124) + b"\0\1IM" + struct.pack("<II", 14, len(matrix)) + matrix
    return _make_proposals_command(directory / "a.mat", content), "holds 0 values"
