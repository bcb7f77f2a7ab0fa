"""Position-sensitive RoI pooling, as in R-FCN."""

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import (
    ONE,
    Array,
    Float,
    add_scaled,
    f32,
    fill_channels,
    round_to_cell,
)

_MIN_ROI_SIZE = f32(0.1)


@inlined
def _clip_to_map(position: Float, size: int) -> int:
    return int(min(position, f32(size))) if position > 0 else 0


@inlined
def _get_bin_range(
    roi_start: Float, roi_end: Float, spatial_scale: Float, index: int, bin_count: int, size: int
) -> tuple[int, int]:
    start = f32(round_to_cell(roi_start, ONE)) * spatial_scale
    length = f32(round_to_cell(roi_end, ONE) + 1) * spatial_scale - start
    bin_size = (length if length > _MIN_ROI_SIZE else _MIN_ROI_SIZE) / f32(bin_count)
    bin_start = f32(index) * bin_size + start
    bin_end = f32(index + 1) * bin_size + start
    return _clip_to_map(np.floor(bin_start), size), _clip_to_map(np.ceil(bin_end), size)


@kernel
def pool_bins(
    start: int, stop: int, x: Array, rois: Array, spatial_scale: Float, y: Array, is_backward: bool
) -> None:
    """Average x into the bins y or, if `is_backward`, distribute y over the zeroed x.

    x is (N, H, W, P * P * D), y is (R, P, P, D), and `rois` is (R, 5). An item is one of the P * P
    bins, in every RoI. Bins share no channels, so threads never write to the same element.
    """
    batch_size, height, width, _ = x.shape
    _, bin_count, _, depth = y.shape
    for item in range(start, stop):
        oh, ow = divmod(item, bin_count)
        for r in range(len(rois)):
            roi = rois[r]
            bin_values = y[r, oh, ow]
            if not is_backward:
                fill_channels(bin_values, 0.0)
            if not 0 <= roi[0] < batch_size:
                continue
            top, bottom = _get_bin_range(roi[2], roi[4], spatial_scale, oh, bin_count, height)
            left, right = _get_bin_range(roi[1], roi[3], spatial_scale, ow, bin_count, width)
            weight = ONE / f32((bottom - top) * (right - left))
            for h in range(top, bottom):
                for w in range(left, right):
                    cell = x[int(roi[0]), h, w, item * depth : (item + 1) * depth]
                    if is_backward:
                        add_scaled(cell, bin_values, weight)
                    else:
                        add_scaled(bin_values, cell, weight)
