"""The RoI index and the per-RoI features that detections carry."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.imaging.codecs import read_image, write_image

from support.detectors import copy_tiny_model
from support.paths import GOLDEN_DIRECTORY, TINY_MODEL_DIRECTORY

TINY_TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"
FEATURE_NAMES = ["pool5", "fc6", "fc7"]


@pytest.fixture
def image_paths(shapes_directory):
    return sorted(shapes_directory.glob("JPEGImages/00021[0-5].jpg"))


def run_reference_net(detector, weights, device, **inputs):
    """Return a net whose blobs share no memory, after a pass on the detector's last inputs."""
    definition = detector.net.graph.definition
    net = caffe.Net(definition, weights, caffe.TEST, cfg=detector.net.cfg, device=device)
    net.forward(**{name: detector.net.blobs[name].data for name in net.inputs} | inputs)
    return net


def assert_detections_match_rows(detections, scores, boxes):
    assert detections
    for detection in detections:
        assert scores[detection.roi, detection.class_id] == detection.score
        assert tuple(boxes[detection.roi].reshape(-1, 4)[detection.class_id]) == detection.box


def test_detections_carry_roi_index_and_features(device, trained_weights, image_paths):
    detector = caffe.Detector(TINY_TEST_NET, trained_weights, features=FEATURE_NAMES)
    for path in image_paths[:4]:  # On a GPU, passes run eagerly, are captured, and are replayed.
        image = read_image(path)[:160, :160]
        detections = detector.detect(image, threshold=0)
        assert_detections_match_rows(detections, *detector.score_rois(image))
    net = run_reference_net(detector, trained_weights, device)
    roi_indices = [detection.roi for detection in detections]
    assert len(set(roi_indices)) > 1
    for name in FEATURE_NAMES:
        features = np.array([detection.features[name] for detection in detections])
        assert features.dtype == np.float32
        assert features.shape[1:] == detector.features[name]
        np.testing.assert_allclose(features, net.blobs[name].data[roi_indices], atol=1e-4)
    assert features.min() == 0 < features.max()  # As in Caffe, fc7 includes its in-place ReLU.
    assert detections == caffe.Detector(TINY_TEST_NET, trained_weights).detect(image, threshold=0)


def test_features_of_bf16_net_are_float32(open_emulated_gpu, trained_weights, image_paths):
    device = open_emulated_gpu("bf16")
    detector = caffe.Detector(TINY_TEST_NET, trained_weights, device=device, features=FEATURE_NAMES)
    detection = detector.detect(image_paths[0])[0]
    net = run_reference_net(detector, trained_weights, device)
    assert "pool5" in detector.net.plan.low_precision_blobs
    for name, features in detection.features.items():
        assert features.dtype == np.float32
        assert features.any()
        np.testing.assert_array_equal(features, net.blobs[name].data[detection.roi])
    assert list(detection.features) == FEATURE_NAMES


def test_roi_index_refers_to_proposals_before_deduplication(device):
    directory = GOLDEN_DIRECTORY / "e2e/fast_rcnn_detect"
    weights_path = directory / "weights.caffemodel"
    image_path = directory / "image.png"
    caffe.cfg_from_file(directory / "cfg.yml")
    detector = caffe.Detector(directory / "net.prototxt", weights_path, features=["fc7", "rois"])
    proposals = np.repeat([[30, 20, 70, 60], [0, 0, 40, 30], [5, 30, 35, 60]], 2, axis=0)
    detections = detector.detect(image_path, threshold=0, max_detections=0, proposals=proposals)
    assert_detections_match_rows(detections, *detector.score_rois(image_path, proposals))
    assert {detection.roi for detection in detections} == {0, 2, 4}

    scale = detections[0].features["rois"][3] / proposals[detections[0].roi, 2]
    rois = np.pad(proposals * scale, ((0, 0), (1, 0)))
    fc7 = run_reference_net(detector, weights_path, device, rois=rois).blobs["fc7"].data
    for detection in detections:
        features = detection.features
        np.testing.assert_allclose(features["rois"], rois[detection.roi], rtol=1e-6)
        np.testing.assert_allclose(features["fc7"], fc7[detection.roi], rtol=1e-4, atol=1e-4)


def test_concurrent_calls_get_features_of_their_images(trained_weights, image_paths):
    detector = caffe.Detector(
        TINY_TEST_NET, trained_weights, device=get_cpu_ops(), features=["fc7"]
    )

    def extract_best_features(path):
        return detector.detect(path)[0].features["fc7"].tolist()

    expected = list(map(extract_best_features, image_paths))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(extract_best_features, image_paths)) == expected


def test_detect_command_saves_feature_row_per_detection(
    run_command, trained_weights, image_paths, tmp_path
):
    write_image(tmp_path / "blank.png", np.full((160, 160, 3), 128, np.uint8))
    options = "--def", TINY_TEST_NET, "--net", trained_weights, "--cpu", "--output", "out"
    options += "--features", "fc7,pool5", "--features", "rois"
    assert run_command("detect", image_paths[0], "blank.png", *options)[0] == 0
    record, blank_record = json.loads((tmp_path / "out/detections.json").read_text())
    detector = caffe.Detector(TINY_TEST_NET, trained_weights, features=["pool5"])
    expected_pool5 = [d.features["pool5"] for d in detector.detect(image_paths[0], 0.5)]
    assert record["detections"]

    with np.load(record["features"]) as arrays:
        assert set(arrays) == {"boxes", "scores", "class_ids", "rois", "fc7", "pool5", "blob_rois"}
        json_keys = {"boxes": "box", "scores": "score", "class_ids": "class_id", "rois": "roi"}
        for name, key in json_keys.items():
            assert arrays[name].tolist() == [detection[key] for detection in record["detections"]]
        np.testing.assert_array_equal(arrays["pool5"], expected_pool5)
    with np.load(blank_record["features"]) as arrays:
        assert arrays["fc7"].shape == (0, 128)
        assert arrays["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("FC7", "does not exist. Did you mean 'fc7'?"),
        ("conv5", "does not have a row for each RoI."),
        ("flat", "does not have a row for each RoI."),
    ],
)
def test_detect_command_rejects_invalid_feature_before_writing(
    run_command, trained_weights, image_paths, tmp_path, name, reason
):
    flatten = 'name: "flat" type: "Reshape" bottom: "fc7" top: "flat"'
    inserted = f'{flatten} reshape_param {{ shape {{ dim: -1 }} }} }} layer {{ name: "cls_prob"'
    prototxt = copy_tiny_model(tmp_path, test=[('name: "cls_prob"', inserted)]) / "test.prototxt"
    options = "--def", prototxt, "--net", trained_weights, "--cpu", "--output", "out"
    status, _, stderr = run_command("detect", image_paths[0], *options, "--features", name)
    assert status == 1
    assert f"blob '{name}' {reason}" in stderr
    assert stderr.endswith("can be: rois, pool5, fc6, fc7, cls_score, bbox_pred, cls_prob\n")
    assert not (tmp_path / "out").exists()
