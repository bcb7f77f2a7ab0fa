"""Input and DummyData."""

from support.layer_runs import assert_layer_rejected


def test_input_rejects_more_shapes_than_tops():
    settings = "input_param { shape { dim: 2 } shape { dim: 3 } }"
    assert_layer_rejected("Input", settings, "once for each top, not 2 times", bottom_count=0)


def test_dummy_data_rejects_shape_with_legacy_dimensions():
    settings = "dummy_data_param { shape { dim: 2 } width: 3 }"
    assert_layer_rejected("DummyData", settings, "not both", bottom_count=0)
