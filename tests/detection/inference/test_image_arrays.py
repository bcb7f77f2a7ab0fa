"""Arrays of any dtype and range as a detector's input."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.inference.preprocess import load_bgr_image
from caffe_lite.imaging.codecs import read_image, write_image
from caffe_lite.pycaffe.py_faster_rcnn.test import im_detect

from support.image_files import encode_tiff, make_scene
from support.paths import TINY_MODEL_DIRECTORY

SCENE = make_scene()
COLOR_SCENE = make_scene(3)


@pytest.mark.parametrize(
    "image",
    [
        COLOR_SCENE,
        COLOR_SCENE // 200,
        COLOR_SCENE.astype(np.int64),
        COLOR_SCENE * np.float32(1.2) - 20,
        COLOR_SCENE / 7,
        np.float32(COLOR_SCENE % 4),
        np.zeros((4, 5, 3)),
        np.full((4, 5, 3), 128.0),
        SCENE * 1.1 - 5,
    ],
)
def test_load_bgr_image_keeps_values_on_8_bit_scale(image):
    np.testing.assert_array_equal(
        load_bgr_image(image), np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
    )


@pytest.mark.parametrize(
    "image",
    [
        SCENE * np.uint16(16),
        SCENE + np.uint16(60),
        SCENE + np.int16(60),
        COLOR_SCENE * np.uint16(257),
        COLOR_SCENE * np.float32(16),
        (SCENE + np.uint16(29_000)).astype(">u2"),
        SCENE * np.int16(10) - np.int16(1024),
        SCENE / np.float32(255),
        SCENE / 3 - 20,
        SCENE / 3 + 235,
        np.where(SCENE < 5, np.nan, SCENE),
        np.dstack([SCENE * 0] * 3 + [SCENE]),
        np.dstack([COLOR_SCENE, SCENE]).astype(np.float32),
    ],
    ids=lambda image: f"{image.dtype}-{image.shape}-{np.nanmax(image):g}",
)
def test_load_bgr_image_matches_file_with_same_samples(tmp_path, image):
    stored = image[..., [2, 1, 0, 3][: image.shape[2]]] if image.ndim == 3 else image
    photometric = "rgb" if image.ndim == 3 else "minisblack"
    (tmp_path / "a.tif").write_bytes(encode_tiff(stored, photometric=photometric))
    expected = read_image(tmp_path / "a.tif")
    assert np.ptp(expected) > 40
    np.testing.assert_array_equal(load_bgr_image(image), expected)


def test_load_bgr_image_maps_true_to_white():
    np.testing.assert_array_equal(load_bgr_image(SCENE == 240)[..., 0], (SCENE == 240) * 255)


@pytest.mark.parametrize("color", [True, False])
def test_load_bgr_image_rescales_gray_image_from_pycaffe(tmp_path, color):
    write_image(tmp_path / "a.png", SCENE // 8)
    image = caffe.io.load_image(tmp_path / "a.png", color)
    np.testing.assert_array_equal(load_bgr_image(image), read_image(tmp_path / "a.png"))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (COLOR_SCENE / 255, "channel order"),
        (COLOR_SCENE / 200 - 0.05, "channel order"),
        (np.dstack([COLOR_SCENE, SCENE]) / 255, "channel order"),
        (COLOR_SCENE / 127.5 - 1, "mean had been subtracted"),
        ((COLOR_SCENE / 255 - 0.45) / 0.225, "mean had been subtracted"),
        (COLOR_SCENE - np.array([102.98, 115.95, 122.77]), "mean had been subtracted"),
    ],
)
def test_load_bgr_image_rejects_normalized_color_image(image, message):
    with pytest.raises(caffe.CaffeError, match=message):
        load_bgr_image(image)


def test_every_interface_rejects_unconverted_color_image_from_pycaffe(trained_weights, tmp_path):
    model = TINY_MODEL_DIRECTORY / "test.prototxt", trained_weights
    detector = caffe.Detector(*model)
    proposer = caffe.Proposer(*model)
    write_image(tmp_path / "a.png", COLOR_SCENE)
    image = caffe.io.load_image(tmp_path / "a.png")
    for predict in (
        detector.detect,
        detector.score_rois,
        proposer.propose,
        lambda image: detector.detect_many([image]),
        lambda image: im_detect(detector.net, image),
    ):
        with pytest.raises(caffe.CaffeError, match=r"pass image\[\.\.\., ::-1\] \* 255"):
            predict(image)
    np.testing.assert_allclose(load_bgr_image(image[..., ::-1] * 255), COLOR_SCENE, atol=1e-4)
