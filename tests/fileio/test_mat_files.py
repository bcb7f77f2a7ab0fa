"""Tests of the reader of MATLAB's .mat files."""

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from caffe_lite.fileio.mat_files import read_mat


@pytest.mark.parametrize("is_compressed", [False, True])
def test_read_mat_matches_scipy_and_skips_structs(tmp_path, is_compressed):
    arrays = {"a": np.arange(24.0).reshape(2, 3, 4), "long_name": np.int8(-3), "b": ["ab", "cd"]}
    cells = np.array([np.ones((2, 4), np.uint16), np.empty((0, 4)), "é1"], object)
    path = tmp_path / "a.mat"
    savemat(path, arrays | {"cells": cells, "struct": {"x": 1}}, do_compression=is_compressed)
    actual = read_mat(path)
    expected = loadmat(path)
    assert list(actual) == [*arrays, "cells"]
    for name in arrays:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    for actual_cell, expected_cell in zip(actual["cells"][0], expected["cells"][0], strict=True):
        np.testing.assert_array_equal(actual_cell, expected_cell, strict=True)
