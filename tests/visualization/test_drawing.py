"""Tests of the drawing of detections."""

import numpy as np
import pytest

from caffe_lite.visualization.drawing import draw_detections

from support.evaluations import LOWER_BOX, make_detection


def render_label(label):
    image = np.zeros((60, 200, 3), np.uint8)
    return draw_detections(image, [make_detection(label, 0.9, LOWER_BOX)]).tobytes()


@pytest.mark.parametrize("label", ["\U00010400", "caf\udce9"], ids=["Deseret", "surrogate"])
def test_draw_detections_replaces_label_without_glyphs_by_class_id(label):
    assert render_label(label) == render_label("#1")


def test_draw_detections_keeps_ascii_label():
    assert render_label("cat") != render_label("#1")
