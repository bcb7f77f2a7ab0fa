"""Nets, images and helpers for the tests of `inspect` and `draw`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.inspection.graph_loading import NetSource, load_graph
from caffe_lite.inspection.report import format_json, inspect_net

from support.detectors import format_voc_object, write_voc
from support.nets import format_inputs, format_layer, format_python_layer

SMALL_SETTINGS = (
    *("TRAIN.SCALES", "[64]", "TRAIN.MAX_SIZE", "96", "TRAIN.BATCH_SIZE", "16"),
    *("TRAIN.USE_FLIPPED", "False", "TEST.RPN_POST_NMS_TOP_N", "12"),
)
SQRT_LAYER_SOURCE = """
    import caffe
    import numpy as np

    class Sqrt(caffe.Layer):
        def setup(self, bottom, top):
            print("setup has run")
            self.blobs.add_blob(1)

        def reshape(self, bottom, top):
            assert bottom[0].shape[0] == 1, "a custom layer must not be probed with other shapes"
            top[0].reshape(*bottom[0].shape)

        def forward(self, bottom, top):
            if self.param_str == "fail":
                raise ValueError("forward has failed")
            top[0].data[...] = np.sqrt(bottom[0].data)

        def backward(self, top, propagate_down, bottom):
            bottom[0].diff[...] = top[0].diff / (2 * top[0].data)
"""


def format_1x1_convolution(bottom, top, num_output=2, layer_fields=""):
    fields = f"convolution_param {{ num_output: {num_output} kernel_size: 1 }} {layer_fields}"
    return format_layer("Convolution", bottom, top, fields)


NET_WITH_UNKNOWN_TYPES = (
    format_inputs(data=(1, 3, 8, 8))
    + format_1x1_convolution("data", "a")
    + format_layer("Warp", "a", "b")
    + format_1x1_convolution("b", "c")
    + format_layer("Swirl", "a", "a", name="swirl")
    + format_1x1_convolution("a", "d", 5)
)


def format_sqrt_net(param_str=""):
    """Return a training net with the layer of SQRT_LAYER_SOURCE, from the module `custom`."""
    text = format_inputs(data=(1, 3, 4, 4), label=(1, 1, 4, 4)) + format_1x1_convolution(
        "data", "a"
    )
    text += format_python_layer("custom.Sqrt", "a", "sqrt", param_str)
    return text + format_layer("SoftmaxWithLoss", "sqrt label", "loss")


def write_prototxt(directory, text):
    path = Path(directory, "net.prototxt")
    path.write_text(text)
    return path


def load_lenient_graph(directory, text, import_layers=False):
    source = NetSource(write_prototxt(directory, text))
    return load_graph(source, lenient=True, import_layers=import_layers)


def write_labeled_image(directory):
    """Write a VOC dataset of one 60x80 image with two boxes, and return the image's path."""
    objects = format_voc_object("a", (5, 5, 40, 40)) + format_voc_object("b", (30, 20, 70, 55))
    return write_voc(directory, {"one": objects}) / "JPEGImages/one.jpg"


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def inspect_image(prototxt, image_path, *, device=None, settings=None, **options):
    """Return the `image` object of the JSON report."""
    sections = inspect_net(
        NetSource(prototxt, settings=settings or UserSettings()),
        choose_device=lambda _: device or get_cpu_ops(),
        image_path=Path(image_path),
        **options,
    )
    return parse_strict_json(format_json(list(sections)[-1].json_fields))["image"]


def index_blobs(image_report):
    """Return each blob's statistics by blob name and layer name."""
    return {(blob["name"], blob["layer"]): blob for blob in image_report["blobs"]}


def assert_statistics_match(statistics, array):
    assert statistics["shape"] == list(array.shape)
    actual = [statistics[key] for key in ("min", "max", "mean")]
    expected = [array.min(), array.max(), array.mean(dtype=float)]
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(array).max())
    assert statistics["zeros"] == pytest.approx((array == 0).mean(), abs=1e-3)


def extract_svg_texts(svg):
    elements = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [(element.text or "").replace("\xa0", " ").strip() for element in elements]
