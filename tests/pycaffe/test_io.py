"""`caffe.io`. The tour in test_script_runner.py compares its other functions with Caffe's."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.imaging.codecs import write_image

from support.nets import assert_close


@pytest.mark.parametrize(("color", "pixel"), [(True, [1, 0.2, 0]), (False, [0.35558])])
def test_load_image_gives_rgb_or_luminance_from_0_to_1(tmp_path, color, pixel):
    path = tmp_path / "image.png"
    write_image(path, np.full((2, 3, 3), (0, 51, 255), np.uint8))
    assert_close(caffe.io.load_image(path, color), np.tile(pixel, (2, 3, 1)))
