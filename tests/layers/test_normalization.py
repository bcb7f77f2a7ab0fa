"""LRN and BatchNorm. The golden cases compare their values with Caffe's."""

import numpy as np

from support.layer_runs import assert_layer_rejected, run_forward
from support.nets import assert_close, format_layer


def test_batch_norm_stores_mean_and_unbiased_variance_in_training(device):
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5))
    net = run_forward(format_layer("BatchNorm", "x", "y"), x=x)
    mean_sum, variance_sum, total_weight = (blob.data for blob in net.params["y"])
    assert_close(mean_sum / total_weight, x.mean((0, 2, 3)))
    assert_close(variance_sum / total_weight, x.var((0, 2, 3), ddof=1))


def test_lrn_rejects_even_local_size():
    assert_layer_rejected("LRN", "lrn_param { local_size: 4 }", "local_size must be odd")
