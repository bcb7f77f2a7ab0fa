"""Elementwise arithmetic. The golden and BVLC cases check its values."""

from support.layer_runs import assert_layer_rejected


def test_eltwise_rejects_fewer_coefficients_than_bottoms():
    settings = "eltwise_param { coeff: 2 }"
    assert_layer_rejected("Eltwise", settings, "each of the 2 bottoms", bottom_count=2)


def test_exp_rejects_negative_base():
    assert_layer_rejected("Exp", "exp_param { base: -2 }", "base must be above 0")


def test_log_rejects_base_one():
    assert_layer_rejected("Log", "log_param { base: 1 }", "base 1 is undefined")
