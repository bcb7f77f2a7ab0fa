"""Feeding one image to detectors, training nets and classifiers."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.proto.weights import read_weights

from support.detectors import copy_tiny_model, create_tiny_trainer
from support.inspection import (
    SMALL_SETTINGS,
    assert_statistics_match,
    format_1x1_convolution,
    index_blobs,
    inspect_image,
    write_prototxt,
)
from support.nets import format_inputs, format_layer, get_param_blobs
from support.paths import TINY_MODEL_DIRECTORY
from support.recipes import find_solver_file, write_recipe


def get_boxes_note(image_path, imdb=None):
    prototxt = TINY_MODEL_DIRECTORY / "train.prototxt"
    settings = UserSettings(overrides=SMALL_SETTINGS)
    report = inspect_image(prototxt, image_path, settings=settings, imdb=imdb)
    assert report["gradient_norm"] is not None
    return report["notes"][1]


@pytest.fixture
def unlabeled_image_path(image_path, tmp_path):
    (tmp_path / "coco/train").mkdir(parents=True)
    return shutil.copy(image_path, tmp_path / "coco/train")


def test_detector_net_gets_same_blobs_as_in_detector(image_path, snapshot_path, device):
    prototxt = TINY_MODEL_DIRECTORY / "test.prototxt"
    report = inspect_image(prototxt, image_path, device=device, weights_path=snapshot_path)
    detector = caffe.Detector(prototxt, snapshot_path, device=get_cpu_ops())
    detector.score_rois(image_path)
    for name in ("data", "im_info", "rois", "cls_prob", "bbox_pred"):
        (statistics,) = (blob for blob in report["blobs"] if blob["name"] == name)
        assert_statistics_match(statistics, detector.net.blobs[name].data)
    blobs = index_blobs(report)
    assert blobs["data", None]["shape"] == [1, 3, 64, 85]
    assert blobs["conv1", "conv1"]["min"] < 0 == blobs["conv1", "relu1"]["min"]
    assert blobs["conv1", "conv1"]["zeros"] == 0 < blobs["conv1", "relu1"]["zeros"]
    assert report["params"] == []
    assert report["first_bad"] is None


@pytest.mark.parametrize("images_per_batch", ["1", "2"])
def test_training_net_gets_same_gradients_as_in_trainer(
    image_path, snapshot_path, device, tmp_path, images_per_batch
):
    overrides = (*SMALL_SETTINGS, "TRAIN.IMS_PER_BATCH", images_per_batch)
    # The trainer multiplies a fixed normalizer by the number of images.
    fixed_normalizer = "ignore_label: -1 normalization: PRE_FIXED pre_fixed_normalizer: 32"
    model_directory = copy_tiny_model(tmp_path, train=[("ignore_label: -1", fixed_normalizer)])
    report = inspect_image(
        model_directory / "solver.prototxt",
        image_path,
        device=device,
        settings=UserSettings(TINY_MODEL_DIRECTORY / "cfg.yml", overrides),
        weights_path=snapshot_path,
    )
    assert "Annotations/one.xml" in report["notes"][1]
    trainer = create_tiny_trainer(
        image_path.parents[1],
        tmp_path,
        *overrides,
        solver=model_directory / "solver.prototxt",
        weights=read_weights(snapshot_path),
        device=get_cpu_ops(),
    )
    net = trainer.solver.net
    net.run_forward()
    net.run_backward()
    assert report["loss"] == pytest.approx(net.losses.read_host().sum(), rel=1e-4)
    actual_norms = [param["gradient_norm"] for param in report["params"]]
    expected_norms = [np.linalg.norm(blob.diff) for blob in get_param_blobs(net)]
    np.testing.assert_allclose(actual_norms, expected_norms, rtol=1e-3)
    assert report["gradient_norm"] == pytest.approx(np.linalg.norm(expected_norms), rel=1e-3)


@pytest.mark.parametrize("recipe", ["matlab_rpn", "matlab_fast_rcnn"])
def test_matlab_training_net_gets_boxes_and_gradients(image_path, tmp_path, recipe):
    solver_path = find_solver_file(write_recipe(tmp_path / "model", recipe))
    report = inspect_image(solver_path, image_path, settings=UserSettings(overrides=SMALL_SETTINGS))
    assert report["notes"][1].startswith("Boxes: the 2 in")
    assert report["loss"] > 0
    assert report["gradient_norm"] > 0
    assert report["first_bad"] is None


def test_training_net_gets_synthetic_boxes_for_unlabeled_image(unlabeled_image_path):
    assert get_boxes_note(unlabeled_image_path).startswith("Boxes: synthetic")


def test_training_net_gets_boxes_from_named_dataset(image_path):
    assert get_boxes_note(image_path, str(image_path.parents[1])).startswith("Boxes: the 2 in")


def test_training_net_rejects_dataset_without_image(image_path, unlabeled_image_path):
    with pytest.raises(caffe.CaffeError, match="has no usable boxes"):
        get_boxes_note(unlabeled_image_path, str(image_path.parents[1]))


def test_training_net_gets_nearby_boxes_as_one_class_if_classes_differ(
    unlabeled_image_path, tmp_path
):
    annotations = {
        "images": [{"id": 1, "file_name": "one.jpg"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 3, "bbox": [4, 4, 30, 30]}],
        "categories": [{"id": number, "name": f"c{number}"} for number in range(9)],
    }
    (tmp_path / "coco/annotations").mkdir()
    (tmp_path / "coco/annotations/train.json").write_text(json.dumps(annotations))
    note = get_boxes_note(unlabeled_image_path)
    assert re.match("Boxes: the 1 in .*train.json, all as class 1", note)


def test_single_channel_input_gets_gray_image_in_each_row(image_path, tmp_path):
    text = format_inputs(x=(2, 1, 60, 80)) + format_1x1_convolution("x", "a")
    report = inspect_image(write_prototxt(tmp_path, text), image_path)
    gray = (cv2.imread(str(image_path)) - caffe.cfg.PIXEL_MEANS) @ [0.114, 0.587, 0.299]
    assert_statistics_match(report["blobs"][0], np.tile(gray, (2, 1, 1, 1)))


def test_net_without_image_input_notes_that_image_is_unused(image_path, tmp_path):
    text = format_inputs(x=(2, 5)) + format_layer("ReLU", "x", "a")
    report = inspect_image(write_prototxt(tmp_path, text), image_path)
    assert "image is not used" in report["notes"][0]
