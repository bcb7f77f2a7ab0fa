import numpy as np
import pytest

from caffe_lite.structures.boxes import (
    clip_boxes,
    compute_ious,
    decode_boxes,
    encode_boxes,
    flip_boxes,
    scale_boxes,
)

SQUARE = np.array([[0.0, 0, 9, 9]])
TARGET = np.array([[5.0, 0, 24, 4]])


def test_encode_boxes_uses_inclusive_sizes():
    np.testing.assert_allclose(encode_boxes(SQUARE, TARGET), [[1, -0.25, np.log(2), np.log(0.5)]])


@pytest.mark.parametrize(("inclusive", "expected"), [(True, [5, 0, 24, 4]), (False, [5, 0, 25, 5])])
def test_decode_boxes_inverts_encoding_only_if_inclusive(inclusive, expected):
    decoded = decode_boxes(SQUARE, encode_boxes(SQUARE, TARGET), inclusive)
    np.testing.assert_allclose(decoded, [expected], atol=1e-12)


def test_scale_boxes_rounds_halves_up():
    assert scale_boxes(np.array([[1, 2, 5, 7]]), 0.5, rounded=True).tolist() == [[1, 1, 3, 4]]


def test_clip_boxes_clamps_to_last_pixel():
    assert clip_boxes(np.array([[-3, 2, 50, 50]]), height=10, width=20).tolist() == [[0, 2, 19, 9]]


def test_flip_boxes_mirrors_and_reorders_x_coordinates():
    assert flip_boxes(TARGET, width=30).tolist() == [[5, 0, 24, 4]]
    assert flip_boxes(SQUARE, width=30).tolist() == [[20, 0, 29, 9]]


def test_compute_ious_counts_both_end_pixels():
    query_boxes = np.array([[0, 0, 9, 4], [9, 9, 9, 9], [10, 0, 19, 9]])
    np.testing.assert_allclose(compute_ious(SQUARE, query_boxes), [[0.5, 0.01, 0]])
