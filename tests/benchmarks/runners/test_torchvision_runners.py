"""The torchvision model that the benchmarks compare with."""

import numpy as np
import pytest

pytest.importorskip("torchvision")

from benchmarks.runners.base import Model
from benchmarks.runners.native import NativeDetection
from benchmarks.runners.torchvision_runners import TorchvisionDetection
from caffe_lite.backends import get_cpu_ops
from caffe_lite.imaging.codecs import read_image

from support.paths import TINY_MODEL_DIRECTORY


def test_torchvision_model_reproduces_confident_detections(shapes_directory, trained_weights):
    model = Model(TINY_MODEL_DIRECTORY, trained_weights)
    image = read_image(shapes_directory / "JPEGImages/000200.jpg")
    expected = NativeDetection(model, get_cpu_ops()).detector.detect(image, threshold=0.9)
    actual = TorchvisionDetection(model).detect_objects(image)
    assert expected
    for detection in expected:
        box_errors = np.abs(actual["boxes"] - detection.box).max(axis=1)
        assert box_errors.min() < 3  # The two frameworks define a box's width differently.
        assert actual["labels"][box_errors.argmin()] == detection.class_id
