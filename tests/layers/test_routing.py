"""Concat and Slice. The golden and BVLC cases check their values."""

from support.layer_runs import assert_layer_rejected


def test_concat_rejects_axis_with_concat_dim():
    settings = "concat_param { axis: 2 concat_dim: 1 }"
    assert_layer_rejected("Concat", settings, "not both", bottom_count=2)


def test_slice_rejects_as_many_slice_points_as_tops():
    assert_layer_rejected("Slice", "slice_param { slice_point: 1 }", "fewer than tops")
