"""The CPU's copies."""

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops


@pytest.mark.parametrize("shape", [(1, 16, 4), (3, 49, 300), (2, 515, 9), (1, 1, 40), (2, 80, 3)])
def test_transpose_accumulates_for_sizes_around_vectors_and_blocks(shape):
    ops = get_cpu_ops()
    source = np.random.default_rng(0).random(shape, np.float32)
    out = np.ones((shape[0], shape[2], shape[1]), np.float32)
    with ops.activate():
        ops.transpose(source, out, accumulate=True)
    np.testing.assert_array_equal(out, source.transpose(0, 2, 1) + 1)
