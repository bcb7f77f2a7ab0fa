"""The layers that rearrange elements. The BVLC cases check the values of Caffe's own types."""

import numpy as np
import pytest

from support.layer_runs import assert_layer_rejected, make_random_layer_net


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2), (2,), ()])
def test_permute_moves_listed_axes_to_front(device, order):
    settings = " ".join(f"order: {axis}" for axis in order)
    net = make_random_layer_net("Permute", f"permute_param {{ {settings} }}")
    expected = np.moveaxis(net.blobs["x0"].data, order, range(len(order)))
    np.testing.assert_array_equal(net.forward()["y"], expected)


@pytest.mark.parametrize(
    ("settings", "message"), [("order: 1 order: 1", "only once"), ("order: 4", "below 4")]
)
def test_permute_rejects_invalid_order(settings, message):
    assert_layer_rejected("Permute", f"permute_param {{ {settings} }}", message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [("offset: 1", "too short"), ("axis: 1 offset: 0 offset: 0", "each of 3 axes")],
)
def test_crop_rejects_invalid_offsets(settings, message):
    assert_layer_rejected("Crop", f"crop_param {{ {settings} }}", message, bottom_count=2)


def test_flatten_rejects_end_axis_before_axis():
    assert_layer_rejected("Flatten", "flatten_param { axis: 2 end_axis: 1 }", "end_axis must not")


def test_tile_rejects_missing_tiles():
    assert_layer_rejected("Tile", "", "tiles above 0")
