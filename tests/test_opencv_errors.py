"""A failed allocation in OpenCV is reported as being out of memory."""

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.cli.commands import draw
from caffe_lite.cli.main import main
from caffe_lite.imaging.codecs import read_image, write_image
from caffe_lite.imaging.transforms import downsample_image
from caffe_lite.opencv_errors import translate_memory_errors

from support.detectors import TINY_MODEL_DIRECTORY

PIXELS = np.zeros((60, 80, 3), np.uint8)
UNPATCHED_RESIZE = cv2.resize


def exhaust_memory(*arguments, **options):
    """Ask OpenCV for more than any address space holds."""
    UNPATCHED_RESIZE(PIXELS, (2**29, 2**29))


def test_translate_memory_errors_leaves_other_opencv_errors():
    with pytest.raises(cv2.error, match="Assertion failed"), translate_memory_errors():
        cv2.resize(PIXELS, (0, 0))


def test_downsample_image_raises_memory_error(monkeypatch):
    monkeypatch.setattr(cv2, "resize", exhaust_memory)
    with pytest.raises(MemoryError, match=r"Failed to allocate \d+ bytes"):
        downsample_image(PIXELS, 10, 20)


def test_read_image_names_the_file_in_memory_error(monkeypatch, tmp_path):
    write_image(tmp_path / "a.png", PIXELS)
    monkeypatch.setattr(cv2, "imdecodeWithMetadata", exhaust_memory)
    with pytest.raises(MemoryError, match=r"Decoding .*a\.png"):
        read_image(tmp_path / "a.png")


def test_detect_raises_caffe_error_when_resize_fails(monkeypatch, trained_weights):
    detector = caffe.Detector(TINY_MODEL_DIRECTORY / "test.prototxt", trained_weights)
    monkeypatch.setattr(cv2, "resize", exhaust_memory)
    with pytest.raises(caffe.CaffeError, match="memory"):
        detector.detect(PIXELS)


def test_main_reports_opencv_allocation_failure_from_any_command(monkeypatch, capsys):
    monkeypatch.setattr(draw, "run_command", exhaust_memory)
    assert main(["draw", "net.prototxt", "net.png"]) == 1
    assert capsys.readouterr().err.startswith("error: out of memory. OpenCV: Failed to allocate")
