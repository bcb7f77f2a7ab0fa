"""Crop and resize, in which each output pixel is one bilinear sample.

x and dx are (N, H, W, C), y and dy are (R, OH, OW, C), and `rois` and `drois` are (R, 5).
"""

from caffe_lite.backends.cpu.jit import inlined, inlined_reduction, kernel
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

AxisSample = tuple[int, int, Float, Float]
"""A sample along one axis: the cells before and after it (-1 outside the map), its distance from
the first of them, and its relative position in the RoI, from 0 to 1."""
Corners = tuple[Array, Array, Array, Array]


@inlined
def _locate_sample(
    roi_start: Float, roi_end: Float, spatial_scale: Float, index: int, sample_count: int, size: int
) -> AxisSample:
    relative = f32(index) / f32(sample_count - 1) if sample_count > 1 else HALF
    # Measure from the closer end, so that rounding keeps a sample on the map's edge inside the map.
    origin = roi_start if relative < 0.5 else roi_end
    offset = relative if relative < 0.5 else relative - ONE
    position = (origin + offset * (roi_end - roi_start)) * spatial_scale
    if not 0 <= position <= size - 1:
        return -1, -1, ZERO, relative
    cell = max(min(int(position), size - 2), 0)
    return cell, min(cell + 1, size - 1), position - f32(cell), relative


@inlined
def _locate_row(x: Array, roi: Array, spatial_scale: Float, oh: int, y: Array) -> AxisSample:
    if not 0 <= roi[0] < len(x):  # A RoI with an invalid image index is outside the map.
        return -1, -1, ZERO, ZERO
    return _locate_sample(roi[2], roi[4], spatial_scale, oh, y.shape[1], x.shape[1])


@inlined
def _locate_column(x: Array, roi: Array, spatial_scale: Float, ow: int, y: Array) -> AxisSample:
    return _locate_sample(roi[1], roi[3], spatial_scale, ow, y.shape[2], x.shape[2])


@inlined
def _get_corners(image: Array, top: int, bottom: int, left: int, right: int) -> Corners:
    return image[top, left], image[top, right], image[bottom, left], image[bottom, right]


@inlined
def _interpolate_bilinear(corners: Corners, y_lerp: Float, x_lerp: Float, out: Array) -> None:
    top_left, top_right, bottom_left, bottom_right = corners
    for c in range(len(out)):
        upper = top_left[c] + (top_right[c] - top_left[c]) * x_lerp
        lower = bottom_left[c] + (bottom_right[c] - bottom_left[c]) * x_lerp
        out[c] = upper + (lower - upper) * y_lerp


@inlined_reduction
def _compute_position_gradient(
    corners: Corners, y_lerp: Float, x_lerp: Float, dy: Array
) -> tuple[Float, Float]:
    """Return the gradient with respect to a sample's x and y, in cells."""
    top_left, top_right, bottom_left, bottom_right = corners
    x_gradient = y_gradient = ZERO
    for c in range(len(dy)):
        upper = top_right[c] - top_left[c]
        lower = bottom_right[c] - bottom_left[c]
        x_gradient += dy[c] * (upper + (lower - upper) * y_lerp)
        y_gradient += dy[c] * (bottom_left[c] - top_left[c] + (lower - upper) * x_lerp)
    return x_gradient, y_gradient


@kernel
def forward(start: int, stop: int, x: Array, rois: Array, spatial_scale: Float, y: Array) -> None:
    """Write the samples, or zeros outside the map. An item is one of the R * OH rows of y."""
    for item in range(start, stop):
        r, oh = divmod(item, y.shape[1])
        top, bottom, y_lerp, _ = _locate_row(x, rois[r], spatial_scale, oh, y)
        for ow in range(y.shape[2]):
            left, right, x_lerp, _ = _locate_column(x, rois[r], spatial_scale, ow, y)
            if top < 0 or left < 0:
                fill_channels(y[r, oh, ow], 0.0)
            else:
                corners = _get_corners(x[int(rois[r, 0])], top, bottom, left, right)
                _interpolate_bilinear(corners, y_lerp, x_lerp, y[r, oh, ow])


@kernel
def backward(
    start: int, stop: int, dx: Array, rois: Array, spatial_scale: Float, dy: Array
) -> None:
    """Add the gradient to the zeroed dx. An item is one of the H rows, in every image."""
    for row in range(dy.shape[0] * dy.shape[1]):
        r, oh = divmod(row, dy.shape[1])
        top, bottom, y_lerp, _ = _locate_row(dx, rois[r], spatial_scale, oh, dy)
        for h, y_weight in ((top, ONE - y_lerp), (bottom, y_lerp)):
            if not start <= h < stop:
                continue
            for ow in range(dy.shape[2]):
                left, right, x_lerp, _ = _locate_column(dx, rois[r], spatial_scale, ow, dy)
                if left >= 0:
                    dx_row = dx[int(rois[r, 0]), h]
                    add_scaled(dx_row[left], dy[r, oh, ow], y_weight * (ONE - x_lerp))
                    add_scaled(dx_row[right], dy[r, oh, ow], y_weight * x_lerp)


@kernel
def backward_rois(
    start: int, stop: int, x: Array, rois: Array, spatial_scale: Float, dy: Array, drois: Array
) -> None:
    """Write the gradient with respect to the RoIs' coordinates. An item is a RoI."""
    for r in range(start, stop):
        fill_channels(drois[r], 0.0)
        for oh in range(dy.shape[1]):
            top, bottom, y_lerp, relative_y = _locate_row(x, rois[r], spatial_scale, oh, dy)
            if top < 0:
                continue
            for ow in range(dy.shape[2]):
                left, right, x_lerp, relative_x = _locate_column(x, rois[r], spatial_scale, ow, dy)
                if left < 0:
                    continue
                corners = _get_corners(x[int(rois[r, 0])], top, bottom, left, right)
                x_gradient, y_gradient = _compute_position_gradient(
                    corners, y_lerp, x_lerp, dy[r, oh, ow]
                )
                drois[r, 1] += spatial_scale * x_gradient * (ONE - relative_x)
                drois[r, 2] += spatial_scale * y_gradient * (ONE - relative_y)
                drois[r, 3] += spatial_scale * x_gradient * relative_x
                drois[r, 4] += spatial_scale * y_gradient * relative_y
