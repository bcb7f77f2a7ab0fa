"""The MATLAB release's form of SmoothL1Loss. The golden cases check py-faster-rcnn's."""

import numpy as np
import pytest
from scipy.special import huber

from support.layer_runs import run_layer
from support.nets import assert_close


@pytest.mark.parametrize(
    ("shape", "target_shape", "sigma"),
    [((2, 8, 3, 5), (2, 8, 3, 5), 1), ((6, 8), (6, 8, 1, 1), 1), ((6, 8, 1, 1), (6, 8), 3)],
)
def test_smooth_l1_with_three_bottoms_divides_by_positions(device, shape, target_shape, sigma):
    predictions, targets, weights = np.random.default_rng(0).standard_normal((3, *shape))
    blobs = run_layer(
        "SmoothL1Loss",
        f"smooth_l1_loss_param {{ sigma: {sigma} }}",
        predictions=predictions,
        targets=targets.reshape(target_shape),
        weights=weights.reshape(target_shape),
    )
    errors = weights * (predictions - targets)
    position_count = predictions.size / shape[1]
    assert_close(blobs["y"].data, sigma**2 * huber(sigma**-2, errors).sum() / position_count)
    expected_gradient = weights * np.clip(sigma**2 * errors, -1, 1) / position_count
    assert_close(blobs["predictions"].diff, expected_gradient)
