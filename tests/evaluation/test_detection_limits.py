"""Limits on proposals and detections for images with many objects."""

from pathlib import Path

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.datasets.dataset import Example, Objects
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.evaluation.detection_limits import describe_capped_detections, raise_test_limits
from caffe_lite.evaluation.saved_detections import read_detections
from caffe_lite.export import to_onnx
from caffe_lite.proto.weights import read_weights, write_weights

from support.detectors import create_tiny_trainer
from support.paths import TINY_MODEL_DIRECTORY
from support.scenes import draw_grid, write_scenes

LIMITS_FOR_165 = {
    "TEST.RPN_PRE_NMS_TOP_N": 6600,
    "TEST.RPN_POST_NMS_TOP_N": 1000,
    "TEST.MAX_DETECTIONS": 400,
}


def make_examples(object_counts):
    examples = []
    for count in object_counts:
        objects = Objects(["a"] * count, np.ones((count, 4)), np.zeros(count, bool))
        examples.append(Example("", Path(), objects, (9, 9)))
    return examples


@pytest.fixture(scope="module")
def dense_dataset(tmp_path_factory):
    """Five images of 165 squares."""
    return write_scenes(tmp_path_factory.mktemp("dense") / "data", draw_grid, 5, (352, 480))


@pytest.fixture(scope="module")
def sparse_weights(tmp_path_factory):
    """Untrained weights for the class 'cell' that remember the demo's limits."""
    directory = tmp_path_factory.mktemp("sparse")
    write_shapes_dataset(directory / "data", train_count=6, test_count=1)
    path = create_tiny_trainer(directory / "data", directory).train(0)[0]
    weights = read_weights(path)
    weights.info.classes = ["cell", "b", "c"]
    weights.info.settings |= {"TEST.NMS": 1.0, "TEST.RPN_MIN_SIZE": 1.0}
    write_weights(path, weights)
    return path


@pytest.mark.parametrize(
    ("object_counts", "expected"),
    [
        ([165, 3], LIMITS_FOR_165),
        ([80] * 5, {"TEST.RPN_POST_NMS_TOP_N": 500, "TEST.MAX_DETECTIONS": 200}),
        ([93] + [7] * 200, {}),
        ([], {}),
    ],
)
def test_raise_test_limits_changes_only_limits_of_dense_data(object_counts, expected):
    assert raise_test_limits(caffe.Config(), make_examples(object_counts), ()) == expected


def test_raise_test_limits_keeps_unlimited_and_explicit_values(caplog):
    cfg = caffe.Config()
    cfg.update({"TEST.RPN_PRE_NMS_TOP_N": -1, "TEST.RPN_POST_NMS_TOP_N": 0})
    assert raise_test_limits(cfg, make_examples([165]), {"TEST.MAX_DETECTIONS"}) == {}
    assert "TEST.MAX_DETECTIONS is set to 100, but an image has 165 objects" in caplog.text


def test_describe_capped_detections_counts_only_images_at_the_limit():
    examples = make_examples([165, 165, 20])
    assert "1 of 3 images" in describe_capped_detections(examples, map(range, (100, 130, 100)))
    assert describe_capped_detections(examples, map(range, (90, 130, 100))) is None


def test_new_writes_limits_for_dense_images(run_command, dense_dataset):
    run_command(
        "new",
        dense_dataset.examples[0].image_path.parent,
        "--output",
        "model",
        "--backbone",
        "tiny",
    )
    cfg = caffe.Config()
    cfg.update_from_file("model/cfg.yml")
    assert {key: cfg.to_flat_dict()[key] for key in LIMITS_FOR_165} == LIMITS_FOR_165
    assert (cfg.TRAIN.RPN_PRE_NMS_TOP_N, cfg.TRAIN.RPN_POST_NMS_TOP_N) == (6600, 1000)


@pytest.mark.parametrize(("options", "expected"), [([], 400), (["--num_dets", 120], 120)])
def test_test_command_raises_limits_that_are_not_explicit(
    run_command, dense_dataset, sparse_weights, options, expected
):
    model = "--def", TINY_MODEL_DIRECTORY / "test.prototxt", "--net", sparse_weights, "--cpu"
    run_command(
        "test",
        *model,
        "--imdb",
        dense_dataset.examples[0].image_path.parent,
        "--output",
        "out",
        *options,
    )
    rows, _ = read_detections(Path("out/detections.npz"), dense_dataset.examples)
    assert len(rows[0]) == expected


def test_detector_and_export_default_to_the_models_limit(dense_dataset, sparse_weights):
    weights = read_weights(sparse_weights)
    weights.info.settings["TEST.MAX_DETECTIONS"] = 130
    detector = caffe.Detector(TINY_MODEL_DIRECTORY / "test.prototxt", weights)
    image = dense_dataset.examples[0].image_path
    assert len(detector.detect(image)) == 130
    assert len(detector.detect_many([image])[0]) == 130
    assert len(next(detector.detect_examples(dense_dataset.examples[:1]))) == 130
    assert len(detector.detect(image, max_detections=0)) > 130
    assert to_onnx(detector) == to_onnx(detector, max_detections=130)


def test_detector_warns_once_when_its_limit_drops_confident_objects(
    dense_dataset, sparse_weights, caplog
):
    weights = read_weights(sparse_weights)
    weights.info.settings["TEST.MAX_DETECTIONS"] = 10
    (classifier,) = (layer for layer in weights.layers if layer.name == "cls_score")
    classifier.blobs[1] = np.float32([0, 9, 0, 0])
    detector = caffe.Detector(TINY_MODEL_DIRECTORY / "test.prototxt", weights)
    detector.detect_many(
        [example.image_path for example in dense_dataset.examples[:2]], batch_size=1
    )
    assert caplog.text.count("reached the limit of 10 detections") == 1
