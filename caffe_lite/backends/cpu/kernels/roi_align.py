"""RoIAlign with average pooling.

x and dx are (N, H, W, C), y and dy are (R, OH, OW, C), and `rois` is (R, 5). A bin's weights are
separable into one for each row of the map and one for each column, so each cell under the bin is
read once, however many samples touch it.
"""

import math

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import (
    HALF,
    ONE,
    ZERO,
    Array,
    Float,
    add_scaled,
    f32,
    fill_channels,
)

SampleGrid = tuple[Float, Float, int]
"""The samples along one axis of a bin: the bin's start, their spacing and their count."""


@inlined
def _get_sample_grid(
    roi_start: Float,
    roi_end: Float,
    spatial_scale: Float,
    index: int,
    bin_count: int,
    sampling_ratio: int,
    size: int,
) -> SampleGrid:
    start = roi_start * spatial_scale
    length = roi_end * spatial_scale - start
    bin_size = (length if length > 1 else ONE) / f32(bin_count)
    sample_count = sampling_ratio
    if not sampling_ratio:
        sample_count = math.ceil(bin_size) if bin_size < size else size
    return start + f32(index) * bin_size, bin_size / f32(sample_count), sample_count


@inlined
def _get_cell_range(grid: SampleGrid, size: int) -> tuple[int, int]:
    """Return the start and stop of the cells that the samples may touch."""
    bin_start, spacing, sample_count = grid
    bin_end = bin_start + spacing * sample_count
    start = int(min(bin_start, size - 1)) if bin_start > 0 else 0
    stop = int(max(bin_end, 0)) + 2 if bin_end < size - 2 else size
    return start, stop


@inlined
def _compute_cell_weight(grid: SampleGrid, cell: int, size: int) -> np.float32:
    """Return the mean of the samples' linear interpolation weights for `cell`."""
    bin_start, spacing, sample_count = grid
    weight_sum = ZERO
    for sample in range(sample_count):
        position = bin_start + (f32(sample) + HALF) * spacing
        if -1 <= position <= size:
            distance = abs(min(max(position, ZERO), f32(size - 1)) - f32(cell))
            weight_sum += max(ONE - distance, ZERO)
    return weight_sum / f32(sample_count)


@inlined
def _accumulate_bin_row(
    x: Array,
    roi: Array,
    spatial_scale: Float,
    sampling_ratio: int,
    bins: Array,
    oh: int,
    row_range: tuple[int, int],
    is_backward: bool,
) -> None:
    """Add the rows `row_range` of x to row `oh` of a RoI's (OH, OW, C) bins, or the reverse."""
    batch_size, height, width, _ = x.shape
    output_height, output_width, _ = bins.shape
    if not 0 <= roi[0] < batch_size:
        return
    y_grid = _get_sample_grid(
        roi[2], roi[4], spatial_scale, oh, output_height, sampling_ratio, height
    )
    top, bottom = _get_cell_range(y_grid, height)
    for h in range(max(top, row_range[0]), min(bottom, row_range[1])):
        row_weight = _compute_cell_weight(y_grid, h, height)
        if not row_weight:
            continue
        for ow in range(output_width):
            x_grid = _get_sample_grid(
                roi[1], roi[3], spatial_scale, ow, output_width, sampling_ratio, width
            )
            left, right = _get_cell_range(x_grid, width)
            for w in range(left, right):
                weight = row_weight * _compute_cell_weight(x_grid, w, width)
                if weight != 0:
                    cell = x[int(roi[0]), h, w]
                    if is_backward:
                        add_scaled(cell, bins[oh, ow], weight)
                    else:
                        add_scaled(bins[oh, ow], cell, weight)


@kernel
def forward(
    start: int,
    stop: int,
    x: Array,
    rois: Array,
    spatial_scale: Float,
    sampling_ratio: int,
    y: Array,
) -> None:
    """Write each bin's mean sample. An item is one of the R * OH rows of y."""
    all_rows = (0, x.shape[1])
    for item in range(start, stop):
        r, oh = divmod(item, y.shape[1])
        for ow in range(y.shape[2]):
            fill_channels(y[r, oh, ow], 0.0)
        _accumulate_bin_row(x, rois[r], spatial_scale, sampling_ratio, y[r], oh, all_rows, False)


@kernel
def backward(
    start: int,
    stop: int,
    dx: Array,
    rois: Array,
    spatial_scale: Float,
    sampling_ratio: int,
    dy: Array,
) -> None:
    """Add the gradient to the zeroed dx. An item is one of the H rows, in every image."""
    rows = (start, stop)
    for r in range(len(dy)):
        for oh in range(dy.shape[1]):
            _accumulate_bin_row(dx, rois[r], spatial_scale, sampling_ratio, dy[r], oh, rows, True)
