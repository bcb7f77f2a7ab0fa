"""The nets, golden detectors and images on which ONNX export is tested."""

import cv2
import numpy as np

import caffe_lite as caffe
from caffe_lite.export import to_onnx
from caffe_lite.imaging.codecs import read_image

from support.nets import get_param_blobs, make_net, randomize_blobs
from support.paths import GOLDEN_DIRECTORY

ZF_DIRECTORY = GOLDEN_DIRECTORY / "e2e" / "zf_detect"
VGG_DIRECTORY = GOLDEN_DIRECTORY / "e2e" / "vgg_detect"
FAST_RCNN_DIRECTORY = GOLDEN_DIRECTORY / "e2e" / "fast_rcnn_detect"


def make_noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def export_random_net(text, **options):
    """Return a test net with random weights, and its ONNX model."""
    net = make_net(text, caffe.TEST)
    randomize_blobs(get_param_blobs(net))
    for layer in net.layers:
        if layer.type == "BatchNorm":
            for blob in layer.blobs[1:]:  # The variance and the factor must be positive.
                blob.data[...] = abs(blob.data) + 0.1
    return net, to_onnx(net, **options)


def make_config(settings, cfg_file=None):
    """Return `settings`, by dotted key, over `cfg_file`, with a low RPN_NMS_THRESH.

    RoIs that pool the same cells have equal scores, and rounding would decide which one NMS keeps.
    """
    cfg = caffe.Config()
    if cfg_file:
        cfg.update_from_file(cfg_file)
    cfg.update({"TEST.RPN_NMS_THRESH": 0.3} | settings)
    return cfg


def load_golden_model(directory, load=caffe.Detector, *, weights=None, settings=None, **options):
    """Call `load` on the net, the weights and the settings of a golden case."""
    cfg = make_config(settings or {}, directory / "cfg.yml")
    return load(
        directory / "net.prototxt", weights or directory / "weights.caffemodel", cfg, **options
    )


def read_golden_image(size):
    """Return the golden cases' image, resized to (height, width)."""
    return cv2.resize(read_image(ZF_DIRECTORY / "image.png"), size[::-1])
