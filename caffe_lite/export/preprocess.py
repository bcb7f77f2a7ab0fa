"""A detector's image preprocessing, symbolically, as `imaging.transforms` and OpenCV do it.

ONNX's Resize rounds sizes down, so pixels are gathered instead. Sizes are computed in float64, as
in `imaging.transforms`, because a half that rounds the other way would change the net's input.
"""

from typing import NamedTuple

import numpy as np

from caffe_lite.config import Config
from caffe_lite.errors import CaffeError
from caffe_lite.export.arithmetic import compute_linear_taps, round_toward_zero
from caffe_lite.export.builder import FLOAT32, FLOAT64, INT64, Symbol

_CORNER_AXES = [1, 0, 1, 0]
"""The index into (height, width) for each of x1, y1, x2, y2."""


class PreprocessedSymbols(NamedTuple):
    """The net's input, and the symbolic fields of its `imaging.transforms.ImageScaling`."""

    data: Symbol
    """(1, 3, H, W) float32."""
    box_factors: Symbol
    """(4,) float64."""
    corner_scales: Symbol
    """(4,) float64."""


def add_preprocessing(image: Symbol, cfg: Config) -> PreprocessedSymbols:
    """Add the nodes that turn an (H, W, 3) uint8 BGR `image` into a test net's input."""
    if len(cfg.TEST.SCALES) > 1:
        raise CaffeError(
            f"TEST.SCALES holds {len(cfg.TEST.SCALES)} scales, but an image pyramid cannot be "
            f"exported. Choose one, as with --set TEST.SCALES [{max(cfg.TEST.SCALES)}]"
        )
    pixels = image.astype(FLOAT32)
    downsampling_factor = image.builder.add_constant([1], FLOAT64)
    if cfg.ANTIALIAS:
        pixels, downsampling_factor = _downsample_image(pixels, cfg)
    image_size = _get_image_size(pixels)
    scale = _compute_scale_factor(image_size, cfg)
    pixels = _normalize_pixels(pixels, image_size, cfg)

    corner_scales = scale * np.ones(4)
    multiple = cfg.TEST.SCALE_MULTIPLE_OF
    if multiple > 1:
        input_size = round_toward_zero(image_size * scale / multiple).maximum(1) * multiple
        scale_factors = input_size / image_size
        corner_scales = scale_factors.take(_CORNER_AXES)
    elif cfg.MATLAB_BOXES:
        input_size = round_toward_zero(image_size * scale + 0.5).maximum(1)
        scale_factors = input_size / image_size
    else:
        scale_factors = scale.maximum(1 / image_size)
        input_size = (image_size * scale_factors).apply_op("Round")
    box_factors = corner_scales
    if cfg.MATLAB_BOXES:
        box_factors = ((input_size - 1).maximum(1) / (image_size - 1).maximum(1)).take(_CORNER_AXES)
    data = _resize_bilinear(pixels, input_size, scale_factors).transpose(2, 0, 1).expand_dims(0)
    return PreprocessedSymbols(
        data, box_factors / downsampling_factor, corner_scales / downsampling_factor
    )


def _get_image_size(pixels: Symbol) -> Symbol:
    return pixels.get_sizes(0, 2).astype(FLOAT64)


def _compute_scale_factor(image_size: Symbol, cfg: Config) -> Symbol:
    scale = cfg.TEST.SCALES[0] / image_size.apply_op("ReduceMin")
    long_side = image_size.apply_op("ReduceMax")
    exceeds_max_size = (scale * long_side).apply_op("Round") > cfg.TEST.MAX_SIZE
    return (cfg.TEST.MAX_SIZE / long_side).where(exceeds_max_size, scale)


def _normalize_pixels(pixels: Symbol, image_size: Symbol, cfg: Config) -> Symbol:
    means = np.asarray(cfg.PIXEL_MEANS)
    if means.size > 3:  # A mean image, which is stretched to the image's size.
        mean_image = pixels.make_constant(means)
        pixels = pixels - _resize_bilinear(mean_image, image_size, image_size / means.shape[:2])
    else:
        pixels = pixels - means.ravel()
    if np.any(cfg.PIXEL_STDS != 1):
        pixels = pixels / np.ravel(cfg.PIXEL_STDS)
    return pixels


def _resize_bilinear(pixels: Symbol, output_size: Symbol, scale_factors: Symbol) -> Symbol:
    """Resize as OpenCV's INTER_LINEAR does, which copies an image whose size does not change."""
    image_size = _get_image_size(pixels)
    changes_size = (output_size - image_size).apply_op("Abs").apply_op("ReduceMax") > 0
    steps = (1 / scale_factors).where(changes_size, 1)
    for axis in (1, 0):
        output_indices = output_size.take([axis]).astype(INT64).arange().astype(FLOAT64)
        positions = (output_indices + 0.5) * steps.take(axis) - 0.5
        lower_term, upper_term = (
            pixels.take(tap.cells, axis) * tap.weights.expand_dims(*range(1, 3 - axis))
            for tap in compute_linear_taps(positions, image_size.take(axis) - 1)
        )
        pixels = lower_term + upper_term
    return pixels


def _downsample_image(pixels: Symbol, cfg: Config) -> tuple[Symbol, Symbol]:
    """Average blocks as OpenCV's INTER_AREA does on uint8. Also return the integer factor."""
    image_size = _get_image_size(pixels)
    scale = _compute_scale_factor(image_size, cfg)
    factor = round_toward_zero(1 / scale).clip(1, image_size.apply_op("ReduceMin"))
    block_size = factor.astype(INT64)
    output_size = (image_size * (1 / factor)).apply_op("Round").astype(INT64)
    padding = (output_size * block_size - pixels.get_sizes(0, 2)).maximum(0)
    sums = pixels.apply_op("Pad", pixels.builder.make_int_vector(0, 0, 0, padding, 0))
    block_lengths = []
    for axis in (0, 1):
        block_count = output_size.take([axis])
        blocks = sums.slice_axis(axis, 0, block_count * block_size).reshape(
            sums.get_sizes(0, axis), block_count, block_size, sums.get_sizes(axis + 1, 3)
        )
        sums = blocks.sum(axis + 1)
        remaining_lengths = image_size.take(axis).astype(INT64) - block_count.arange() * block_size
        block_lengths.append(remaining_lengths.minimum(block_size))
    block_heights, block_widths = block_lengths
    pixel_counts = (block_heights.expand_dims(1, 2) * block_widths.expand_dims(1)).astype(FLOAT32)
    # OpenCV rounds halves to even, except in complete 2x2 blocks, where it rounds them up.
    rounding_bias = (pixel_counts.equal(4) & block_size.equal(2)).astype(FLOAT32) * 0.125
    return (sums / pixel_counts + rounding_bias).apply_op("Round"), factor
