"""The test statistic for classes that mirroring swaps."""

import numpy as np
import pytest

from caffe_lite.datasets.mirroring.separation import compare_classes


@pytest.mark.parametrize("seed", range(5))
def test_compare_classes_finds_no_swap_in_random_features(seed):
    features = np.random.default_rng(seed).normal(size=(120, 2, 16))
    assert not compare_classes(features, np.arange(120) % 20).find_swaps(0.8).any()


def test_compare_classes_finds_swap_when_mirroring_negates_features():
    labels = np.arange(40) % 2
    originals = np.random.default_rng(0).normal(2 * labels[:, None] - 1, 0.3, (40, 4))
    swaps = compare_classes(np.stack([originals, -originals], axis=1), labels).find_swaps(0.8)
    assert swaps.tolist() == [[False, True], [True, False]]
