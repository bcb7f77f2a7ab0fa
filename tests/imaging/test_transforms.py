"""The scaling of an image to a net's input."""

from dataclasses import replace

import numpy as np
import pytest

from caffe_lite.errors import CaffeError
from caffe_lite.imaging.transforms import PreprocessOptions, compute_scaling, preprocess_image

OPTIONS = PreprocessOptions(short_side=600, max_size=1000, pixel_means=np.zeros(3))


@pytest.mark.parametrize(
    ("image_size", "overrides", "expected_size"),
    [
        ((375, 500), {}, (600, 800)),
        ((100, 500), {}, (200, 1000)),
        ((4, 5), {"short_side": 2}, (2, 2)),
        ((4, 5), {"short_side": 2, "matlab_rounding": True}, (2, 3)),
        ((375, 500), {"size_multiple": 32}, (576, 800)),
        ((1, 5000), {}, (1, 1000)),
    ],
    ids=["short_side", "max_size", "half_to_even", "half_up", "multiple", "one_pixel"],
)
def test_preprocess_image_rounds_input_size(image_size, overrides, expected_size):
    image = np.zeros((*image_size, 3), np.uint8)
    input_image, scaling = preprocess_image(image, replace(OPTIONS, **overrides))
    assert scaling.input_size == expected_size
    assert input_image.resized_size == expected_size


def test_compute_scaling_maps_last_pixel_to_last_pixel_with_matlab_rounding():
    scaling = compute_scaling((375, 500), replace(OPTIONS, matlab_rounding=True))
    np.testing.assert_allclose([499, 374] * scaling.box_factors[2:], [799, 599])


@pytest.mark.parametrize(
    ("length", "expected_scales"), [(3, [1.6]), (4, [1.536, 1.6]), (6, [1.6, 1.536, 1.6, 1.536])]
)
def test_make_im_info_orders_scales_by_length(length, expected_scales):
    scaling = compute_scaling((375, 500), replace(OPTIONS, size_multiple=32))
    np.testing.assert_allclose(scaling.make_im_info(length), [[576, 800, *expected_scales]])


def test_preprocess_image_includes_antialias_downsampling_in_scaling():
    options = replace(OPTIONS, short_side=20, antialias=True)
    input_image, scaling = preprocess_image(np.zeros((90, 120, 3), np.uint8), options)
    assert input_image.pixels.shape == (22, 30, 3)
    np.testing.assert_allclose(scaling.box_factors, 20 / 22 / 4)


def test_preprocess_image_rejects_input_beyond_blob_limit():
    options = replace(OPTIONS, short_side=10**6, max_size=10**6)
    with pytest.raises(CaffeError, match="SCALES and MAX_SIZE are too large"):
        preprocess_image(np.zeros((2, 2, 3), np.uint8), options)
