"""Reduction and ArgMax. The BVLC cases check their values."""

from support.layer_runs import assert_layer_rejected


def test_reduction_rejects_axis_out_of_range():
    assert_layer_rejected("Reduction", "reduction_param { axis: 4 }", "axis 4 is out of range")


def test_argmax_rejects_top_k_above_axis_length():
    settings = "argmax_param { axis: 1 top_k: 5 }"
    assert_layer_rejected("ArgMax", settings, "top_k must be from 1 to 4, not 5")
