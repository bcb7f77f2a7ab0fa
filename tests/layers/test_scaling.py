"""Scale and Bias. The golden and BVLC cases check their values."""

from support.layer_runs import assert_layer_rejected


def test_scale_rejects_num_axes_beyond_bottom():
    settings = "scale_param { axis: 2 num_axes: 3 }"
    assert_layer_rejected("Scale", settings, "num_axes specifies 3 axes, which do not fit")


def test_bias_rejects_second_bottom_with_too_many_axes():
    assert_layer_rejected("Bias", "", "the second bottom specifies 4 axes", bottom_count=2)
