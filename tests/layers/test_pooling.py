"""Pooling. The golden cases check its values with the default rounding."""

import numpy as np
import pytest

from support.layer_runs import assert_layer_rejected, make_random_layer_net


@pytest.mark.parametrize("rounding", ["ceil_mode: false", "round_mode: FLOOR"])
@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_pooling_drops_partial_windows_when_rounding_down(device, rounding, method):
    window = f"pool: {method} kernel_size: 3 stride: 2 pad: 1"
    ceil_net = make_random_layer_net("Pooling", f"pooling_param {{ {window} }}")
    floor_net = make_random_layer_net("Pooling", f"pooling_param {{ {window} {rounding} }}")
    ceil_output = ceil_net.forward()["y"]
    assert ceil_output.shape == (2, 4, 3, 4)
    np.testing.assert_array_equal(floor_net.forward()["y"], ceil_output[..., :3])


def test_pooling_rejects_contradictory_rounding_modes():
    settings = "pooling_param { ceil_mode: true round_mode: FLOOR }"
    assert_layer_rejected("Pooling", settings, "ceil_mode contradicts round_mode")
