"""Loading of a test net with its weights and settings."""

import logging
from unittest import mock

import numpy as np

import caffe_lite as caffe
from caffe_lite.detection.inference import model as model_module
from caffe_lite.detection.inference.model import load_model, load_rpn_model
from caffe_lite.pycaffe.py_faster_rcnn import test as fast_rcnn_test

from support.paths import TINY_MODEL_DIRECTORY

TINY_TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"


def test_detect_command_configures_once(run_command, trained_weights, shapes_directory):
    image_path = shapes_directory / "JPEGImages/000000.jpg"
    with mock.patch.object(model_module, "configure", wraps=model_module.configure) as configure:
        result = run_command("detect", image_path, "--def", TINY_TEST_NET, "--net", trained_weights)
    assert result[0] == 0
    assert configure.call_count == 1


def test_from_model_uses_only_settings_of_model(trained_weights):
    caffe.cfg.TEST.NMS = 0.1
    model = load_model(TINY_TEST_NET, trained_weights, overrides=["TEST.MAX_DETECTIONS", "7"])
    cfg = caffe.Detector.from_model(model).net.cfg
    assert cfg.to_flat_dict() == model.cfg.to_flat_dict()
    assert cfg.get_explicit_keys() == {"TEST.MAX_DETECTIONS"}


def test_from_model_warns_of_scale_that_differs_from_training(trained_weights, caplog):
    model = load_model(TINY_TEST_NET, trained_weights, overrides=["TEST.SCALES", "[64]"])
    with caplog.at_level(logging.WARNING, "caffe_lite"):
        caffe.Detector.from_model(model)
    assert "TEST.SCALES is [64], but the weights were made for" in caplog.text


def test_load_rpn_model_cuts_detector_after_proposal_layer(trained_weights):
    last_layer = load_rpn_model(TINY_TEST_NET, trained_weights).definition.message.layer[-1]
    assert list(last_layer.top) == ["rois", "(scores)"]


def test_load_rpn_model_keeps_trained_scale_when_ignoring_pyramid(trained_weights):
    expected = load_rpn_model(TINY_TEST_NET, trained_weights).cfg.TEST.SCALES
    overrides = ["TEST.SCALES", "[50, 70]"]
    model = load_rpn_model(TINY_TEST_NET, trained_weights, overrides=overrides, ignore_pyramid=True)
    assert expected == model.cfg.TEST.SCALES


def test_im_detect_configures_once_per_change_of_settings(trained_weights):
    cfg = caffe.Config()
    cfg.update({"TEST.SCALES": [64], "TEST.RPN_POST_NMS_TOP_N": 12, "TEST.RPN_MIN_SIZE": 4})
    net = caffe.Net(TINY_TEST_NET, trained_weights, caffe.TEST, cfg=cfg)
    image = np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8)
    with mock.patch.object(
        fast_rcnn_test, "configure", wraps=fast_rcnn_test.configure
    ) as configure:
        for roi_count in (12, 12, 5, 5):
            net.cfg.TEST.RPN_POST_NMS_TOP_N = roi_count
            assert len(fast_rcnn_test.im_detect(net, image)[0]) == roi_count
    assert configure.call_count == 2
