"""Tests of `caffe-lite test`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.datasets.proposals import write_proposals
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import read_weights, write_weights
from caffe_lite.structures.class_names import COCO_CLASSES

from support.coco import write_coco_dataset
from support.detectors import write_voc
from support.labeled import CAT_BOX, CAT_XML, create_file
from support.paths import TINY_MODEL_DIRECTORY

TINY_TEST_COMMAND = "test", "--def", TINY_MODEL_DIRECTORY / "test.prototxt", "--output", "out"
GROUND_TRUTH_PROPOSALS = "--set", "TEST.PROPOSAL_METHOD", "gt"
FAST_RCNN_PROTOTXT = """
input: "data" input_shape { dim: 1 dim: 3 dim: 60 dim: 80 }
input: "rois" input_shape { dim: 1 dim: 5 }
layer { name: "pool" type: "ROIPooling" bottom: "data" bottom: "rois" top: "pool"
        roi_pooling_param { pooled_h: 1 pooled_w: 1 spatial_scale: 1 } }
layer { name: "cls_score" type: "InnerProduct" bottom: "pool" top: "cls_score"
        inner_product_param { num_output: CLASS_COUNT } }
layer { name: "cls_prob" type: "Softmax" bottom: "cls_score" top: "cls_prob" }
"""


def make_fast_rcnn_command(directory, class_count, predicted_class_id=1):
    """Write a Fast R-CNN without class names, which predicts one class for every RoI."""
    text = FAST_RCNN_PROTOTXT.replace("CLASS_COUNT", str(class_count))
    prototxt = create_file(directory / "test.prototxt", text)
    net = caffe.Net(prototxt, caffe.TEST)
    net.params["cls_score"][1].data[predicted_class_id] = 9
    net.save(directory / "w.caffemodel")
    model = "--def", prototxt, "--net", directory / "w.caffemodel"
    settings = "TEST.BBOX_REG", "False", "TEST.SCALES", "[60]", "DATA_DIR", directory
    return "test", *model, "--cpu", "--output", "out", "--set", *settings


def parse_mean_ap(result):
    status, stdout, stderr = result
    assert (status, stderr) == (0, "")
    return float(re.fullmatch(r"Mean AP = (.*)", stdout.splitlines()[-1])[1])


@pytest.fixture
def cat_data(tmp_path):
    return write_voc(tmp_path / "cats", dict.fromkeys("cab", CAT_XML), "test")


@pytest.fixture
def shapes_command(shapes_directory, trained_weights):
    return *TINY_TEST_COMMAND, "--net", trained_weights, "--imdb", f"{shapes_directory}:test"


def test_test_logs_ap_and_writes_results_images_and_report(run_command, shapes_command):
    result = run_command(*shapes_command, "--vis")
    mean_ap = parse_mean_ap(result)
    class_aps = dict(re.findall(r"^AP for (\w+) = (\S+)$", result[1], re.MULTILINE))
    assert list(class_aps) == ["circle", "square", "triangle"]
    assert mean_ap == pytest.approx(sum(map(float, class_aps.values())) / 3, abs=1e-4)
    assert mean_ap >= 0.8
    first_line = Path("out/comp4_det_test_circle.txt").read_text().splitlines()[0]
    assert re.fullmatch(r"\d{6} [01]\.\d{3}( \d+\.\d){4}", first_line)
    assert len(list(Path("out/vis").glob("*.jpg"))) == 30
    reported_ap = re.search(r'class="mean">(.*?)<', Path("out/report_test.html").read_text("utf-8"))
    assert float(reported_ap[1]) == pytest.approx(mean_ap, abs=6e-4)


def test_test_num_dets_limits_detections_per_image(run_command, shapes_command):
    run_command(*shapes_command, "--num_dets", 1)
    lines = [line for path in Path("out").glob("*.txt") for line in path.read_text().splitlines()]
    image_ids = [line.split()[0] for line in lines]
    assert len(image_ids) == 30
    assert len(set(image_ids)) == 30


def test_test_matches_dataset_classes_to_weights_by_name(
    run_command, shapes_directory, trained_weights, tmp_path
):
    data = shutil.copytree(shapes_directory, tmp_path / "VOCdevkit2007/VOC2007")
    for path in data.glob("Annotations/*.xml"):
        path.write_text(path.read_text().replace("circle", "a/b").replace("square", "SQUARE"))
    devkit = "--imdb", "voc_2007_test", "--comp", "--set", "DATA_DIR", tmp_path
    _, stdout, _ = run_command(*TINY_TEST_COMMAND, "--net", trained_weights, *devkit)
    assert "AP for circle = n/a" in stdout
    assert "AP for a/b = 0.0000" in stdout
    assert "11 points" in stdout
    assert float(re.search(r"AP for square = (\S+)", stdout)[1]) > 0.7
    assert Path("VOCdevkit2007/results/VOC2007/Main/comp4_det_test_square.txt").exists()


def test_test_uses_dataset_classes_for_weights_without_metadata(
    run_command, shapes_command, trained_weights
):
    weights = read_weights(trained_weights)
    weights.info = ModelInfo()
    write_weights("bare.caffemodel", weights)
    command = *shapes_command, "--cfg", TINY_MODEL_DIRECTORY / "cfg.yml"
    _, expected_stdout, _ = run_command(*command)
    _, stdout, _ = run_command(*command, "--net", "bare.caffemodel")
    assert "name no classes" in stdout
    assert stdout.split("AP at")[1] == expected_stdout.split("AP at")[1]


def test_test_rejects_dataset_without_any_class_of_detector(run_command, shapes_command, cat_data):
    status, _, stderr = run_command(*shapes_command, "--imdb", cat_data)
    assert status == 1
    assert "has none of those: its classes are cat" in stderr


def test_test_rejects_proposals_for_net_with_rpn(run_command, shapes_command):
    _, _, stderr = run_command(*shapes_command, "--proposals", "p.npz")
    assert "has an RPN, so it takes no --proposals" in stderr


def test_test_asks_for_proposals_for_fast_rcnn(run_command, tmp_path, cat_data):
    _, _, stderr = run_command(*make_fast_rcnn_command(tmp_path, 2), "--imdb", cat_data)
    assert "Give --proposals FILE" in stderr


def test_test_takes_proposals_from_proposal_method(run_command, tmp_path, cat_data):
    command = *make_fast_rcnn_command(tmp_path, 2), "--imdb", cat_data
    assert parse_mean_ap(run_command(*command, *GROUND_TRUTH_PROPOSALS)) == 1


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("voc07", 7 / 11), ("area", 2 / 3), ("VOC12", 2 / 3), ("coco", (67 + 34) / 202)],
)
def test_test_and_reval_agree_in_each_metric(run_command, tmp_path, cat_data, metric, expected):
    boxes = [np.array([CAT_BOX]), np.array([[10, 20, 29, 41]]), np.empty((0, 4))]
    write_proposals("p.npz", open_imdb(f"{cat_data}:test", "").examples, boxes, [[1], [1], []])
    test = *make_fast_rcnn_command(tmp_path, 2), "--imdb", cat_data, "--proposals", "p.npz"
    assert parse_mean_ap(run_command(*test, "--metric", metric)) == round(expected, 4)

    assert parse_mean_ap(run_command(*test)) == 0.6667  # saved in the default metric
    results_path = Path("out/comp4_det_test_cat.txt")
    expected_results = results_path.read_text()
    results_path.unlink()
    reval = "reval", "out", "--imdb", cat_data, "--metric", metric
    assert parse_mean_ap(run_command(*reval)) == round(expected, 4)
    assert results_path.read_text() == expected_results


def test_test_uses_coco_classes_and_result_file_for_81_outputs(run_command, tmp_path):
    write_coco_dataset(tmp_path, "instances_minival2014", "val2014", [42])
    command = make_fast_rcnn_command(tmp_path, 81, COCO_CLASSES.index("dog") + 1)
    status, stdout, _ = run_command(
        *command, *GROUND_TRUTH_PROPOSALS, "--imdb", "coco_2014_minival"
    )
    assert status == 0
    assert "warning" not in stdout
    assert "Average Recall" in stdout
    (result,) = json.loads(Path("out/detections_minival2014_results.json").read_text())
    assert (result["image_id"], result["category_id"]) == (42, 18)
    assert not list(Path("out").glob("comp4*"))
