"""Helpers for blobs whose trailing rows may be padding.

On a GPU, a blob whose number of rows depends on the data keeps a fixed capacity, and its
`row_count` stays on the device.
"""

import math

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.loss import DeviceCount
from caffe_lite.runtime.tensor import Tensor


def read_as_matrix(tensor: Tensor, axis: int = 1) -> Array:
    """Read `tensor` in Caffe's order as a matrix whose rows each span the axes from `axis` on."""
    shape = tensor.shape
    return tensor.read_nchw().reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))


def count_valid_items(tensor: Tensor, item_count: int) -> DeviceCount:
    """Count how many of `item_count` items, spread evenly over the rows, are not in padding."""
    if tensor.row_count is None:
        return DeviceCount(item_count)
    return DeviceCount(item_count // max(tensor.shape[0], 1), tensor.read_row_count())


def get_valid_row_mask(tensor: Tensor, shape: Shape) -> Array:
    """Return a bool mask that broadcasts to `shape` and is False in the padding of `tensor`.

    The first axis of `shape` is spread evenly over the tensor's rows.
    """
    length = math.prod(shape[:1])
    multiplier, row_count = count_valid_items(tensor, length)
    valid_length = multiplier if row_count is None else multiplier * row_count
    mask = tensor.ops.xp.arange(length) < valid_length
    return mask.reshape(length, *[1] * len(shape[1:])) if shape else mask
