"""ROIAlign and PSROIPooling, compared with their definitions and with torchvision's values.

The golden cases check ROIPooling, and test_crop_and_resize.py checks CropAndResize.
"""

import math

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import caffe_lite as caffe

from support.layer_runs import run_forward
from support.nets import assert_close, format_layer

STRIDE = 4
ROIS = [
    [0, 0, 0, 35, 27],  # The entire map
    [1, 5.5, 3.25, 20, 9],
    [1, -9, -6, 12, 40],  # Partly outside
    [0, 30, 20, 30, 20],  # One pixel
    [0, 50, 50, 70, 70],  # Entirely outside
    [1, 20, 9, 8, 3],  # Negative size
]
PS_ROIS = [ROIS[0], [1, 5.5, 2.5, 20.4, 9], [1, -9.5, -6, 12, 40], *ROIS[3:]]
"""These have coordinates at halves, which PSROIPooling rounds away from zero."""
POOLED_SIZE = (2, 3)
GRID_SETTINGS = "pooled_h: 2 pooled_w: 3 spatial_scale: 0.25"


def run_pooling(layer_type, settings, x, rois):
    return run_forward(format_layer(layer_type, "x rois", "y", settings), x=x, rois=rois)


def run_mean_align(x, rois, sampling_ratio):
    settings = f"roi_align_param {{ {GRID_SETTINGS} sampling_ratio: {sampling_ratio} }}"
    return run_pooling("ROIAlign", settings, x, rois).blobs["y"].data


def compute_sample_positions(start, end, bin_count, sampling_ratio):
    bin_size = max((end - start) / STRIDE, 1) / bin_count
    samples_per_bin = sampling_ratio if sampling_ratio > 0 else math.ceil(bin_size)
    steps = np.arange(bin_count * samples_per_bin) + 0.5
    return start / STRIDE + steps * bin_size / samples_per_bin


def compute_reference_mean_align(x, roi, sampling_ratio):
    image_index, x1, y1, x2, y2 = roi
    _, channel_count, height, width = x.shape
    pooled_height, pooled_width = POOLED_SIZE
    rows, columns = np.meshgrid(
        compute_sample_positions(y1, y2, pooled_height, sampling_ratio),
        compute_sample_positions(x1, x2, pooled_width, sampling_ratio),
        indexing="ij",
    )
    is_inside = (rows >= -1) & (rows <= height) & (columns >= -1) & (columns <= width)
    samples = is_inside * np.array(
        [
            map_coordinates(plane, [rows, columns], order=1, mode="nearest")
            for plane in x[image_index]
        ]
    )
    shape = channel_count, pooled_height, len(rows) // pooled_height, pooled_width, -1
    return samples.reshape(shape).mean((2, 4))


@pytest.mark.parametrize("sampling_ratio", [-1, 1, 2])
def test_roi_align_averages_bilinear_samples(device, sampling_ratio):
    x = np.random.default_rng(0).standard_normal((2, 8, 7, 9))
    expected = [compute_reference_mean_align(x, roi, sampling_ratio) for roi in ROIS]
    assert_close(run_mean_align(x, ROIS, sampling_ratio), expected)


def test_roi_align_matches_torchvision(device):
    x = np.sin(np.arange(126.0)).reshape(2, 1, 7, 9)
    expected = [0.193906, 0.4465654, 0.0959343, -0.0461341, -0.1400684, -0.0903642]
    assert_close(run_mean_align(x, ROIS[2:3], sampling_ratio=2).ravel(), expected)


def compute_max_align_weights(start, end, bin_count, map_size, *, pad_ratio, is_cubic, offsets):
    """Return makefile/frcnn's interpolation weights along one axis, as (bins, samples, cells)."""
    pad = (end - start + 1) * pad_ratio
    start = max((start - pad) / STRIDE, 0)
    end = min((end + pad) / STRIDE, STRIDE * map_size - 1)
    bin_size = max(end - start + 1, 1) / bin_count
    weights = np.zeros((bin_count, len(offsets), map_size))
    for bin_index, sample_index in np.ndindex(weights.shape[:2]):
        position = min(start + (bin_index + offsets[sample_index]) * bin_size, map_size - 1)
        for cell in range(int(position) - 1, int(position) + 3):
            d = abs(cell - position)
            if is_cubic:
                weight = 1 - 2 * d**2 + d**3 if d < 1 else 4 - 8 * d + 5 * d**2 - d**3
            else:
                weight = max(1 - d, 0) if position < map_size - 1 else 0
            weights[bin_index, sample_index, np.clip(cell, 0, map_size - 1)] += weight
    return weights


@pytest.mark.parametrize(
    ("settings", "pad_ratio", "is_cubic", "offsets"),
    [
        ("", 0, True, (0.25, 0.75)),
        ("bi_type: 0 pad_ratio: 0.25", 0.25, False, (0.25, 0.75)),
        ("is_multi_interpolate: false pad_ratio: 0.5", 0.5, True, (0.5,)),
        ("is_multi_interpolate: false bi_type: 0", 0, False, (0.5,)),
    ],
)
def test_roi_align_with_roi_pooling_param_selects_maximum_sample(
    device, settings, pad_ratio, is_cubic, offsets
):
    rng = np.random.default_rng(0)
    rois = [*ROIS, [1, 1, 2, 400, 300]]
    x = rng.standard_normal((2, 8, 7, 9))
    dy = rng.standard_normal((len(rois), 8, *POOLED_SIZE))
    sampling = {"pad_ratio": pad_ratio, "is_cubic": is_cubic, "offsets": offsets}
    expected_y = np.zeros_like(dy)
    expected_dx = np.zeros_like(x)
    for roi_index, (image_index, x1, y1, x2, y2) in enumerate(rois):
        row_weights = compute_max_align_weights(y1, y2, POOLED_SIZE[0], x.shape[2], **sampling)
        column_weights = compute_max_align_weights(x1, x2, POOLED_SIZE[1], x.shape[3], **sampling)
        for channel, i, j in np.ndindex(dy.shape[1:]):
            kernels = [
                np.outer(row, column) for row in row_weights[i] for column in column_weights[j]
            ]
            samples = [(kernel * x[image_index, channel]).sum() for kernel in kernels]
            best = np.argmax(samples)
            expected_y[roi_index, channel, i, j] = samples[best]
            expected_dx[image_index, channel] += kernels[best] * dy[roi_index, channel, i, j]

    net = run_pooling("ROIAlign", f"roi_pooling_param {{ {GRID_SETTINGS} {settings} }}", x, rois)
    assert_close(net.blobs["y"].data, expected_y)
    assert_close(net.backward(y=dy)["x"], expected_dx)


@pytest.mark.parametrize(
    ("layer_type", "settings", "message"),
    [
        ("ROIAlign", "} roi_align_param {", "not both"),
        ("ROIAlign", "bi_type: 2", "bi_type must be"),
        ("ROIAlign", "pad_ratio: inf", "pad_ratio must be finite"),
        ("ROIPooling", "pad_ratio: 0.1", "only ROIAlign reads pad_ratio"),
        ("ROIPooling", "pad_ratio: 0 bi_type: 0", "only ROIAlign reads bi_type"),
        ("ROIPooling", "is_multi_interpolate: false", "only ROIAlign reads is_multi"),
    ],
)
def test_roi_pooling_param_rejects_unsupported_settings(layer_type, settings, message):
    settings = f"roi_pooling_param {{ {GRID_SETTINGS} {settings} }}"
    with pytest.raises(caffe.CaffeError, match=message):
        run_pooling(layer_type, settings, np.zeros((1, 1, 4, 4)), np.zeros((1, 5)))


def round_half_away_from_zero(value):
    return math.copysign(math.floor(abs(value) + 0.5), value)


def get_bin_slice(start, end, bin_index, bin_count):
    """Return the cells of one of PSROIPooling's bins along one axis."""
    start = round_half_away_from_zero(start) / STRIDE
    end = (round_half_away_from_zero(end) + 1) / STRIDE
    bin_size = max(end - start, 0.1) / bin_count
    first_cell = math.floor(start + bin_index * bin_size)
    end_cell = math.ceil(start + (bin_index + 1) * bin_size)
    return slice(max(first_cell, 0), max(end_cell, 0))


@pytest.mark.parametrize("roi_shape", [(6, 5), (6, 5, 1, 1), (0, 5)])
def test_ps_roi_pooling_averages_separate_channel_for_each_bin(device, roi_shape):
    rng = np.random.default_rng(0)
    roi_count = roi_shape[0]
    group_size = 3
    x = rng.standard_normal((2, 18, 7, 9))
    dy = rng.standard_normal((roi_count, 2, group_size, group_size))
    expected_y = np.zeros_like(dy)
    expected_dx = np.zeros_like(x)
    for index in np.ndindex(dy.shape):
        roi_index, output_channel, i, j = index
        image_index, x1, y1, x2, y2 = PS_ROIS[roi_index]
        channel = (output_channel * group_size + i) * group_size + j
        rows = get_bin_slice(y1, y2, i, group_size)
        columns = get_bin_slice(x1, x2, j, group_size)
        cells = image_index, channel, rows, columns
        if x[cells].size:
            expected_y[index] = x[cells].mean()
            expected_dx[cells] += dy[index] / x[cells].size

    settings = "psroi_pooling_param { spatial_scale: 0.25 output_dim: 2 group_size: 3 }"
    net = run_pooling("PSROIPooling", settings, x, np.reshape(PS_ROIS[:roi_count], roi_shape))
    assert_close(net.blobs["y"].data, expected_y)
    assert_close(net.backward(y=dy)["x"], expected_dx)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("output_dim: 2 group_size: 3", "needs spatial_scale above 0"),
        ("spatial_scale: 1 output_dim: 2 group_size: -3", "needs group_size above 0"),
        ("spatial_scale: 1 output_dim: 3 group_size: 3", "= 27 channels, not 18"),
    ],
)
def test_ps_roi_pooling_rejects_invalid_settings(settings, message):
    settings = f"psroi_pooling_param {{ {settings} }}"
    with pytest.raises(caffe.CaffeError, match=message):
        run_pooling("PSROIPooling", settings, np.zeros((1, 18, 4, 4)), np.zeros((1, 5)))
