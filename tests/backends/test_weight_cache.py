"""The cache of arrays that are derived from weights."""

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.device import FLOAT32
from caffe_lite.backends.weight_cache import WeightCache


@pytest.fixture
def cache():
    cache = WeightCache(get_cpu_ops())
    cache.set_weights(np.random.default_rng(0).random((4, 5, 2, 3), np.float32), version=0)
    return cache


def to_channels_last(filters):
    return filters.transpose(0, 2, 3, 1).reshape(4, 6, 5)


def test_get_channels_last_recomputes_only_for_new_version(cache):
    original = cache.get_channels_last(FLOAT32).copy()
    cache.set_weights(cache.weights + 1, version=0)
    np.testing.assert_array_equal(cache.get_channels_last(FLOAT32), original)
    cache.set_weights(cache.weights, version=1)
    np.testing.assert_array_equal(cache.get_channels_last(FLOAT32), to_channels_last(cache.weights))


def test_get_temporary_channels_last_caches_nothing(cache):
    filters = cache.get_temporary_channels_last()
    np.testing.assert_array_equal(filters, to_channels_last(cache.weights))
    cache.set_weights(cache.weights, version=1)
    assert cache.is_up_to_date(version=1)  # A cached array would be stale now.


def test_get_temporary_channels_last_refreshes_and_reuses_cached_array(cache):
    cached = cache.get_channels_last(FLOAT32)
    cache.set_weights(cache.weights + 1, version=1)
    assert cache.get_temporary_channels_last() is cached
    np.testing.assert_array_equal(cached, to_channels_last(cache.weights))
