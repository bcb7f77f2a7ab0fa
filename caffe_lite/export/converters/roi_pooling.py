"""Converters for the layers that pool a grid of features from each RoI."""

import numpy as np

from caffe_lite.export.arithmetic import Tap, compute_linear_taps, round_toward_zero
from caffe_lite.export.builder import FLOAT32, INT64, Symbol
from caffe_lite.export.registry import LayerCall, register_converter

_HEIGHT_AXIS = 2
_WIDTH_AXIS = 3


@register_converter("ROIPooling")
def _convert_roi_pooling(call: LayerCall) -> Symbol:
    return call.x.apply_op(
        "MaxRoiPool",
        _get_rois(call),
        pooled_shape=call.layer.pooled_size,
        spatial_scale=call.layer.spatial_scale,
    )


@register_converter("PSROIPooling")
def _convert_ps_roi_pooling(call: LayerCall) -> Symbol:
    """Average each bin by two matrix products, one along the width and one along the height.

    Differences of cumulative sums would take fewer operations, but lose precision in float32.
    """
    x = call.x
    rois = _get_rois(call)
    output_dim = call.layer.output_dim
    bin_count = call.layer.pooled_size[0]
    batch_size, height, width = (x.get_size(axis) for axis in (0, _HEIGHT_AXIS, _WIDTH_AXIS))
    roi_count = rois.get_size(0)

    # The batch's images are stacked vertically, so a RoI's image index becomes a row offset.
    row_count = batch_size * height
    row_offsets = _get_column(rois, 0) * height.astype(FLOAT32)
    y_starts, y_stops = _compute_bin_edges(call, rois, _HEIGHT_AXIS)
    y_weights = _compute_averaging_weights(y_starts + row_offsets, y_stops + row_offsets, row_count)
    x_starts, x_stops = _compute_bin_edges(call, rois, _WIDTH_AXIS)
    x_weights = _compute_averaging_weights(x_starts, x_stops, width)

    maps = x.reshape(batch_size, output_dim, bin_count, bin_count, height, width)
    maps = maps.transpose(3, 5, 2, 0, 4, 1).reshape(bin_count, width, -1)  # (x bin, W, rest)
    row_means = x_weights.transpose(1, 0, 2) @ maps
    row_means = row_means.reshape(bin_count, roi_count * bin_count, row_count, output_dim)
    means = y_weights.reshape(1, roi_count * bin_count, 1, row_count) @ row_means
    return means.reshape(bin_count, roi_count, bin_count, output_dim).transpose(1, 3, 2, 0)


@register_converter("ROIAlign")
def _convert_roi_align(call: LayerCall) -> Symbol:
    layer = call.layer
    rois = _get_rois(call)
    if layer.max_sampling:
        return _convert_max_roi_align(call, rois)
    return call.x.apply_op(
        "RoiAlign",
        rois.slice_axis(1, 1),
        rois.take(0, axis=1).astype(INT64),
        coordinate_transformation_mode="output_half_pixel",
        output_height=layer.pooled_size[0],
        output_width=layer.pooled_size[1],
        sampling_ratio=layer.sampling_ratio,
        spatial_scale=layer.spatial_scale,
    )


@register_converter("CropAndResize")
def _convert_crop_and_resize(call: LayerCall) -> Symbol:
    rois = _get_rois(call)
    y_taps = _compute_crop_taps(call, rois, _HEIGHT_AXIS)
    x_taps = _compute_crop_taps(call, rois, _WIDTH_AXIS)
    return _interpolate_samples(call.x, rois, y_taps, x_taps).transpose(0, 3, 1, 2)


def _get_rois(call: LayerCall) -> Symbol:
    rois = call.bottoms[1]
    return rois if len(call.bottom_shapes[1]) == 2 else rois.apply_op("Flatten")


def _get_column(rois: Symbol, index: int) -> Symbol:
    return rois.slice_axis(1, index, index + 1)


def _get_roi_limits(rois: Symbol, axis: int) -> tuple[Symbol, Symbol]:
    """Return the first and the last coordinate along an axis of the feature map, each (R, 1)."""
    first_column = 2 if axis == _HEIGHT_AXIS else 1
    return _get_column(rois, first_column), _get_column(rois, first_column + 2)


def _round_half_away_from_zero(x: Symbol) -> Symbol:
    integer_part = round_toward_zero(x)
    return integer_part + round_toward_zero((x - integer_part) * 2)


def _compute_bin_edges(call: LayerCall, rois: Symbol, axis: int) -> tuple[Symbol, Symbol]:
    """Return each bin's first cell and the cell after its last, each (R, bins)."""
    scale = call.layer.spatial_scale
    bin_count = call.layer.pooled_size[0]
    first, last = map(_round_half_away_from_zero, _get_roi_limits(rois, axis))
    roi_start = first * scale
    bin_size = ((last + 1) * scale - roi_start).maximum(0.1) / bin_count
    starts = (bin_size * np.arange(bin_count) + roi_start).apply_op("Floor")
    stops = (bin_size * np.arange(1, bin_count + 1) + roi_start).apply_op("Ceil")
    map_size = call.x.get_size(axis).astype(FLOAT32)
    return starts.clip(0, map_size), stops.clip(0, map_size)


def _compute_averaging_weights(starts: Symbol, stops: Symbol, cell_count: Symbol) -> Symbol:
    """Return (R, bins, cell_count) weights that average the cells from `starts` to `stops`."""
    cells = cell_count.arange().astype(FLOAT32)
    starts = starts.expand_dims(2)
    stops = stops.expand_dims(2)
    return ((cells >= starts) & (cells < stops)).astype(FLOAT32) / (stops - starts).maximum(1)


def _convert_max_roi_align(call: LayerCall, rois: Symbol) -> Symbol:
    """Convert makefile/frcnn's ROIAlign, which takes the maximum of each bin's samples."""
    sample_count = call.layer.max_sampling.samples_per_axis
    offsets = [(index + 0.5) / sample_count for index in range(sample_count)]
    all_y_taps = [_compute_max_align_taps(call, rois, _HEIGHT_AXIS, offset) for offset in offsets]
    all_x_taps = [_compute_max_align_taps(call, rois, _WIDTH_AXIS, offset) for offset in offsets]
    samples = [
        _interpolate_samples(call.x, rois, y_taps, x_taps)
        for y_taps in all_y_taps
        for x_taps in all_x_taps
    ]
    return call.builder.add_op("Max", *samples).transpose(0, 3, 1, 2)


def _compute_max_align_taps(call: LayerCall, rois: Symbol, axis: int, offset: float) -> list[Tap]:
    """Return the taps of the sample at the fraction `offset` of each bin; see `MaxAlignParams`."""
    params = call.layer.max_sampling
    scale = call.layer.spatial_scale
    bin_count = call.layer.pooled_size[axis - _HEIGHT_AXIS]
    map_size = call.x.get_size(axis)
    last_cell = (map_size - 1).astype(FLOAT32)

    first, last = _get_roi_limits(rois, axis)
    padding = (last - first + 1) * params.pad_ratio
    roi_start = ((first - padding) * scale).maximum(0)
    max_end = _round_half_away_from_zero(map_size.astype(FLOAT32) / scale) - 1
    roi_end = ((last + padding) * scale).minimum(max_end)
    bin_size = (roi_end - roi_start + 1).maximum(1) / bin_count
    positions = (bin_size * (np.arange(bin_count) + offset) + roi_start).minimum(last_cell)

    lower, upper = compute_linear_taps(positions, last_cell)
    if params.tap_count == 2:
        # On the last cell both taps read that cell, so both weights are 0, as in the fork.
        return [Tap(lower.cells, upper.cells.astype(FLOAT32) - positions), upper]
    # Keys' cubic kernel with a = -1, in terms of the distances to the two nearest cells.
    to_lower = upper.weights
    to_upper = lower.weights
    return [
        Tap((lower.cells - 1).maximum(0), to_lower * to_upper * to_upper * -1),
        Tap(lower.cells, 1 - to_lower * to_lower * (to_upper + 1)),
        Tap(upper.cells, 1 - to_upper * to_upper * (to_lower + 1)),
        Tap((lower.cells + 2).minimum(map_size - 1), to_upper * to_lower * to_lower * -1),
    ]


def _compute_crop_taps(call: LayerCall, rois: Symbol, axis: int) -> list[Tap]:
    """Return the taps of evenly spaced samples, with zero weights outside the feature map."""
    sample_count = call.layer.pooled_size[axis - _HEIGHT_AXIS]
    if sample_count > 1:
        fractions = np.arange(sample_count, dtype=FLOAT32) / (sample_count - 1)
    else:
        fractions = np.array([0.5])
    first, last = _get_roi_limits(rois, axis)
    # Like the layer, measure from the nearer end, so that a sample on the map's edge stays on it.
    origins = first.where(call.builder.add_constant(fractions < 0.5, bool), last)
    offsets = (last - first) * np.where(fractions < 0.5, fractions, fractions - 1)
    positions = (origins + offsets) * call.layer.spatial_scale
    last_cell = (call.x.get_size(axis) - 1).astype(FLOAT32)
    inside_mask = ((positions >= 0) & (positions <= last_cell)).astype(FLOAT32)
    return [
        Tap(tap.cells, tap.weights * inside_mask)
        for tap in compute_linear_taps(positions, last_cell)
    ]


def _interpolate_samples(x: Symbol, rois: Symbol, y_taps: list[Tap], x_taps: list[Tap]) -> Symbol:
    """Return (R, y samples, x samples, C) values of `x`, given taps of shape (R, samples)."""
    features = x.transpose(0, 2, 3, 1).apply_op("Flatten", axis=3)  # (N * H * W, C)
    row_offsets = _get_column(rois, 0).astype(INT64) * x.get_size(_HEIGHT_AXIS)
    terms = []
    for y_tap in y_taps:
        row_starts = ((row_offsets + y_tap.cells) * x.get_size(_WIDTH_AXIS)).expand_dims(2)
        y_weights = y_tap.weights.expand_dims(2, 3)
        for x_tap in x_taps:
            values = features.take(row_starts + x_tap.cells.expand_dims(1))
            terms.append(values * (y_weights * x_tap.weights.expand_dims(1, 3)))
    return x.builder.add_op("Sum", *terms)
