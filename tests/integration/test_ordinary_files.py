"""Files as editors, spreadsheets and Windows save them give the same result as clean files."""

import json
import re

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.imaging.codecs import measure_image
from caffe_lite.proto.solvers import SolverDefinition

from support.detectors import format_voc_object
from support.labeled import (
    CAT_BOX,
    CAT_XML,
    create_coco_json,
    create_file,
    create_image,
    create_labeled_images,
    create_voc_xml,
    get_boxes_by_id,
    list_issue_types,
)
from support.nets import format_inputs, format_layer


def add_editor_artifacts(text):
    """Add a byte order mark, CRLF line endings, blank lines, tabs and trailing whitespace."""
    lines = [re.sub("^  ", "\t", line) + " \t" for line in text.split("\n")]
    return "\ufeff\r\n" + "\r\n\r\n".join(lines)


@pytest.mark.parametrize("directory", ["Users/new", "xception/2024", "a/b"])
@pytest.mark.parametrize("separator", ["\\", "\\\\"])
def test_solver_accepts_backslashes_and_editor_artifacts(tmp_path, directory, separator):
    net = format_inputs(x=(1,))
    net += format_layer("Power", "x", "y", "power_param { scale: 1e-3 shift: 0 }")
    create_file(tmp_path / directory / "train.prototxt", add_editor_artifacts(net))
    weights_path = create_file(tmp_path / directory / "first.caffemodel", "")
    text = f'# 注释\nnet: "{directory}/train.prototxt"\nweights: "{directory}/first.caffemodel"\n'
    text += f"snapshot_prefix: '{directory}/run'\nbase_lr: 1e-3\nmomentum: 0"
    text = add_editor_artifacts(text.replace("/", separator))
    solver = SolverDefinition.read(create_file(tmp_path / "solver.prototxt", text))
    assert solver.weights == str(weights_path)
    assert solver.snapshot_prefix == f"{directory}/run"
    assert solver.message.base_lr == pytest.approx(1e-3)
    assert solver.net.message.layer[0].power_param.scale == solver.message.base_lr


def test_prototxt_accepts_comment_in_gbk(tmp_path):
    content = ("# 注释\n" + format_inputs(x=(1,))).encode("gbk")
    assert caffe.Net(create_file(tmp_path / "net.prototxt", content), caffe.TEST).inputs == ["x"]


def test_config_accepts_comment_in_gbk(tmp_path):
    content = "# 注释\nRNG_SEED: 7  # 种子".encode("gbk")
    caffe.cfg_from_file(create_file(tmp_path / "cfg.yml", content))
    assert caffe.cfg.RNG_SEED == 7


def test_solver_keeps_intentional_escapes_in_paths(tmp_path):
    create_file(tmp_path / "é.prototxt", format_inputs(x=(1,)))
    text = r'net: "\303\251.prototxt" snapshot_prefix: "\u00e9"'
    assert SolverDefinition.read(create_file(tmp_path / "s.prototxt", text)).snapshot_prefix == "é"


def test_config_keeps_intentional_escapes_in_paths(tmp_path):
    caffe.cfg_from_file(create_file(tmp_path / "cfg.yml", r'DATA_DIR: "caf\xE9"'))
    assert caffe.cfg.DATA_DIR == "café"


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_config_accepts_backslashes_and_editor_artifacts(tmp_path, quote):
    text = f"# 注释\nDATA_DIR: {quote}C:\\data\\new{quote}\nTEST:\n  NMS: 0\n  SCALES: [0600]\n"
    text = add_editor_artifacts(text) + "\r\n  RPN_MIN_SIZE: 1e-3"  # spaces, after lines with tabs
    caffe.cfg_from_file(create_file(tmp_path / "cfg.yml", text))
    expected = {"DATA_DIR": "C:/data/new", "TEST.NMS": 0, "TEST.RPN_MIN_SIZE": 0.001}
    assert caffe.cfg.get_changed_values() == expected


def test_voc_annotations_and_image_lists_accept_editor_artifacts(tmp_path):
    create_labeled_images(tmp_path, ["a", "#b"])
    xml = '<?xml version="1.0" encoding="GB2312"?>\n<!-- 注释 -->\n'
    xml += f"<annotation>\n  {CAT_XML}</annotation>".replace(">11<", "> 1.1e1\t<")
    create_file(tmp_path / "a.xml", add_editor_artifacts(xml))
    image_list = add_editor_artifacts("# 注释\n  C:\\data\\a.jpg\n#b")
    create_file(tmp_path / "ImageSets/Main/val.txt", image_list)
    dataset = open_imdb(f"{tmp_path}:val", "")
    assert list(get_boxes_by_id(dataset).values()) == [[CAT_BOX]] * 2
    assert not dataset.issues
    assert [example.list_position[1:] for example in dataset.examples] == [(0, 2), (1, 2)]


def test_coco_accepts_value_types_of_spreadsheet_export(tmp_path):
    create_image(tmp_path / "images/a.jpg")
    fields = {"image_id": 0.0, "category_id": 7.0, "iscrowd": "True"}
    path = create_coco_json(tmp_path / "all.json", [" images\\a.jpg "], **fields)
    create_file(path, add_editor_artifacts(json.dumps(json.loads(path.read_text()), indent=2)))
    dataset = open_imdb(str(tmp_path), "")
    assert get_boxes_by_id(dataset) == {"a": [CAT_BOX]}
    assert not dataset.issues
    assert dataset.examples[0].objects.crowd.tolist() == [True]


def test_boxes_are_scaled_for_images_resized_after_labeling(tmp_path):
    create_labeled_images(tmp_path, "ab")
    create_voc_xml(tmp_path / "a.xml", format_voc_object("cat", (21, 41, 60, 100)), (120, 160))
    # This box would also fit the image without scaling.
    create_voc_xml(tmp_path / "b.xml", format_voc_object("cat", (1, 1, 20, 40)), (120, 160))
    dataset = open_imdb(str(tmp_path), "")
    assert get_boxes_by_id(dataset) == {"a": [CAT_BOX], "b": [[0, 0, 9, 19]]}
    assert list_issue_types(dataset) == [("a.xml", "RESIZED"), ("b.xml", "RESIZED")]


def test_boxes_are_not_scaled_if_label_options_declare_sizes_stale(tmp_path):
    create_labeled_images(tmp_path, "ab")
    create_voc_xml(tmp_path / "a.xml", CAT_XML, (120, 160))
    create_voc_xml(tmp_path / "b.xml", format_voc_object("cat", (1, 1, 20, 40)), (120, 160))
    create_file(tmp_path / "label_options.yml", "box_scale: image")
    dataset = open_imdb(str(tmp_path), "")
    assert get_boxes_by_id(dataset) == {"a": [CAT_BOX], "b": [[0, 0, 19, 39]]}
    assert list_issue_types(dataset) == [("a.xml", "WRONG_SIZE"), ("b.xml", "WRONG_SIZE")]


def test_image_rotated_after_labeling_is_omitted(tmp_path):
    create_labeled_images(tmp_path, "ab")
    create_voc_xml(tmp_path / "b.xml", format_voc_object("cat", (5, 50, 20, 78)), (80, 60))
    dataset = open_imdb(str(tmp_path), "")
    assert list(get_boxes_by_id(dataset)) == ["a"]
    assert list_issue_types(dataset) == [("b.xml", "SIDEWAYS")]


@pytest.mark.parametrize(("orientation", "size"), [(1, (60, 80)), (6, (80, 60))])
def test_measure_image_decodes_only_corner_of_baseline_jpeg(
    tmp_path, monkeypatch, orientation, size
):
    decode = cv2.imdecodeWithMetadata
    decoded_sizes = []

    def record_decoded_size(*args, **kwargs):
        result = decode(*args, **kwargs)
        decoded_sizes.append(np.size(result[0]))
        return result

    monkeypatch.setattr(cv2, "imdecodeWithMetadata", record_decoded_size)
    path = create_image(tmp_path / "a.jpg", orientation=orientation)
    assert measure_image(path) == (size, orientation)
    assert decoded_sizes == [2]
