"""The `check-data` command."""

import re

import pytest

from caffe_lite.imaging.codecs import read_image

from support.detectors import copy_tiny_model, format_voc_object
from support.labeled import (
    CAT_XML,
    create_file,
    create_image,
    create_labeled_images,
    create_voc_xml,
)
from support.nets import format_python_layer
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY

BCCD_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data/bccd"
LARGE_ANCHOR_LAYER = format_python_layer(
    "rpn.anchor_target_layer.AnchorTargetLayer",
    "rpn_cls_score gt_boxes im_info",
    "large_labels large_targets large_inside_weights large_outside_weights",
    "{'feat_stride': 8, 'scales': [8, 16, 32], 'ratios': [1]}",
)


def has_row(output, *cells):
    pattern = " +".join(re.escape(str(cell)) for cell in cells)
    return re.search(rf"^ *{pattern}$", output, re.MULTILINE) is not None


def test_check_data_prints_counts_sizes_and_every_issue(run_command, tmp_path):
    objects = CAT_XML + format_voc_object("Dog", (0, 1, 40, 10))
    create_labeled_images(tmp_path / "data/train", "abcdefg", objects)
    create_labeled_images(tmp_path / "data/test", "h")
    create_labeled_images(tmp_path / "data/test", "i", objects="")
    create_labeled_images(tmp_path / "data/test", "j", objects="<object>")
    solver_path = TINY_MODEL_DIRECTORY / "solver.prototxt"
    for _ in range(2):  # The second run must not take the first one's contact sheet for data.
        status, output, _ = run_command(
            "check-data", "data", "--solver", solver_path, "--output", "data"
        )
        assert status == 0
        assert "VOC XML; splits test, train" in output
        assert has_row(output, 1, "cat", 7, 7, 1, 1)
        assert has_row(output, "(no objects)", 0, 0, 1, 0)
        assert has_row(output, "Dog", 20, 20, 20, 20, 20, "4.00")
        assert "test has no box of: Dog" in output
        assert output.count("object 2 ('Dog')") == 7
        assert "j.xml:3: not valid XML" in output
        assert "has no annotation" not in output
    assert read_image(tmp_path / "data/contact_sheet.jpg").shape == (712, 2000, 3)


def test_check_data_succeeds_for_one_usable_image(run_command, tmp_path):
    status, _, _ = run_command("check-data", create_labeled_images(tmp_path / "data", "a"))
    assert status == 0


def test_check_data_fails_when_no_image_is_readable(run_command, tmp_path):
    create_file(create_labeled_images(tmp_path / "data", "a") / "a.jpg", "<html>")
    status, output, errors = run_command("check-data", "data")
    assert status == 1
    assert "a.jpg: cannot be decoded" in output
    assert "no image has a box" in errors


def test_check_data_reports_absence_of_labels(run_command, tmp_path):
    create_image(tmp_path / "data/a.jpg")
    _, output, _ = run_command("check-data", "data")
    assert "Problems:\n  no usable box was read" in output


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("_annotations.csv", "filename,xmin\na.jpg,1"),
        ("labels/a.txt", "0 0.5 0.5 0.2 0.2"),
        ("gt.txt", "a.jpg 1,2,30,40,0"),
        ("via.json", '{"a.jpg": {"regions": []}}'),
        ("boxes.xml", "<dataset><images/></dataset>"),
    ],
)
def test_check_data_names_label_file_in_unsupported_format(run_command, tmp_path, file_name, text):
    create_image(tmp_path / "data/a.jpg")
    create_file(tmp_path / "data" / file_name, text)
    status, output, errors = run_command("check-data", "data")
    assert status == 1
    assert file_name in output + errors
    assert "No problems found" not in output


def test_check_data_names_image_too_narrow_for_any_anchor(run_command, tmp_path):
    create_labeled_images(tmp_path / "data", "ab")
    create_image(tmp_path / "data/wide.jpg", (102, 1000))
    create_voc_xml(tmp_path / "data/wide.xml")
    _, output, _ = run_command("check-data", "data")
    assert re.search(r"No anchor fits.*\n +data.wide.jpg", output)


@pytest.mark.parametrize(("box", "is_covered"), [((9, 9, 11, 11), False), ((21, 11, 46, 36), True)])
def test_check_data_warns_only_if_anchors_miss_a_class(run_command, tmp_path, box, is_covered):
    create_labeled_images(tmp_path / "data", "abc", format_voc_object("nut", box))
    status, output, _ = run_command("check-data", "data")
    assert status == 0
    assert ("No problems found." in output) == is_covered
    assert ("    nut: 0.0%" in output) != is_covered


def test_check_data_measures_anchors_of_every_anchor_layer(run_command, tmp_path):
    objects = format_voc_object("nut", (9, 9, 13, 13)) + format_voc_object("bolt", (21, 11, 46, 36))
    create_labeled_images(tmp_path / "data", "abc", objects)
    model_directory = copy_tiny_model(tmp_path)
    argv = ("check-data", "data", "--solver", model_directory / "solver.prototxt")
    argv += ("--set", "TRAIN.SCALES", "[600]", "TRAIN.MAX_SIZE", "1000")
    assert "    bolt: 0.0%" in run_command(*argv)[1]

    with (model_directory / "train.prototxt").open("a") as file:
        file.write(LARGE_ANCHOR_LAYER)
    assert "No problems found." in run_command(*argv)[1]


@pytest.mark.skipif(not BCCD_DIRECTORY.is_dir(), reason="the BCCD data is not beside the checkout")
def test_check_data_shows_that_default_anchors_miss_bccd_platelets(run_command):
    _, output, _ = run_command("check-data", BCCD_DIRECTORY)
    assert has_row(output, "(all)", 292, 3941, 72, 945)
    assert has_row(output, "Platelets", "1.1%", "0.0%", "0.16")
    assert "BloodImage_00338.xml" in output
