"""Activation functions and Dropout. The golden and BVLC cases check their ordinary values."""

import numpy as np
import pytest
from scipy.special import expit

from support.layer_runs import assert_layer_rejected, run_forward
from support.nets import assert_close, format_layer


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("top", ["x", "y"], ids=["in place", "separate top"])
def test_sigmoid_is_accurate_for_extreme_inputs(device, top):
    x = np.array([-np.inf, -1e4, -80, -20, -1, 0, 2, 30, 1e4, np.inf])
    net = run_forward(format_layer("Sigmoid", "x", top), x=x)
    np.testing.assert_allclose(net.blobs[top].data, expit(x), rtol=1e-6)
    assert_close(net.backward(**{top: np.full(10, 3)})["x"], 3 * expit(x) * expit(-x))


def test_dropout_rejects_ratio_of_one():
    assert_layer_rejected("Dropout", "dropout_param { dropout_ratio: 1 }", "below 1, not 1")
