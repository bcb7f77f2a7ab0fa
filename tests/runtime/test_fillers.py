"""The initial values that each filler gives a convolution's weights."""

import numpy as np
import pytest
from scipy import stats

from support.nets import format_inputs, format_layer, make_net

FAN_IN = 20 * 9
FAN_OUT = 40 * 9


def fill_weights(filler, seed=0, kernel_size=3):
    """Return the (40, 20, kernel_size, kernel_size) weights of a new net."""
    fields = f"num_output: 40 kernel_size: {kernel_size} weight_filler {{ {filler} }}"
    layer = format_layer("Convolution", "x", "y", f"convolution_param {{ {fields} }}")
    return make_net(format_inputs(x=(1, 20, 8, 8)) + layer, seed=seed).params["y"][0].data


def make_xavier_distribution(fan):
    limit = (3 / fan) ** 0.5
    return stats.uniform(-limit, 2 * limit)


@pytest.mark.parametrize(
    ("filler", "distribution"),
    [
        ('type: "gaussian" mean: 2 std: 0.1', stats.norm(2, 0.1)),
        ('type: "uniform" min: -1 max: 3', stats.uniform(-1, 4)),
        ('type: "xavier"', make_xavier_distribution(FAN_IN)),
        ('type: "xavier" variance_norm: AVERAGE', make_xavier_distribution((FAN_IN + FAN_OUT) / 2)),
        ('type: "msra"', stats.norm(0, (2 / FAN_IN) ** 0.5)),
        ('type: "msra" variance_norm: FAN_OUT', stats.norm(0, (2 / FAN_OUT) ** 0.5)),
    ],
)
def test_random_filler_follows_distribution_and_seed(filler, distribution):
    weights = fill_weights(filler)
    assert stats.kstest(weights.ravel(), distribution.cdf).pvalue > 0.01
    np.testing.assert_array_equal(fill_weights(filler), weights)
    assert not np.array_equal(fill_weights(filler, seed=1), weights)


@pytest.mark.parametrize(("filler", "expected"), [("", 0), ("value: 0.5", 0.5)])
def test_constant_filler_gives_value(filler, expected):
    assert (fill_weights(filler) == expected).all()


def test_positive_unitball_filler_normalizes_each_output():
    assert fill_weights('type: "positive_unitball"').sum((1, 2, 3)) == pytest.approx(1, abs=1e-5)


def test_sparse_gaussian_filler_keeps_fraction_of_outputs():
    weights = fill_weights('type: "gaussian" sparse: 10')
    assert (weights != 0).mean() == pytest.approx(10 / 40, abs=0.02)


def test_bilinear_filler_gives_interpolation_kernel():
    ramp = [0.25, 0.75, 0.75, 0.25]
    weights = fill_weights('type: "bilinear"', kernel_size=4)
    assert weights[3, 7] == pytest.approx(np.outer(ramp, ramp))
