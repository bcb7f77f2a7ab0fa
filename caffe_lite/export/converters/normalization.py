"""Converters for LRN, BatchNorm and MVN."""

import math

import numpy as np

from caffe_lite.export.builder import Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("LRN")
def _convert_lrn(call: LayerCall) -> Symbol:
    x = call.x
    settings = call.layer.spec.lrn_param
    params = call.layer.lrn_params
    # ONNX Runtime's LRN works only across channels, and with positive alpha and beta.
    if params.channel_radius and min(settings.alpha, settings.beta) > 0:
        return x.apply_op(
            "LRN", size=settings.local_size, alpha=settings.alpha, beta=settings.beta, bias=params.k
        )
    radii = [params.pixel_radius] * 2
    if params.channel_radius:
        volume = (x * x).expand_dims(1)
        mean_squares = _average_neighborhoods(volume, [params.channel_radius, *radii]).take(0, 1)
    else:
        mean_squares = _average_neighborhoods(x * x, radii)
    return x * (mean_squares * settings.alpha + params.k) ** -settings.beta


def _average_neighborhoods(x: Symbol, radii: list[int]) -> Symbol:
    kernel_shape = [2 * radius + 1 for radius in radii]
    return x.apply_op("AveragePool", kernel_shape=kernel_shape, pads=radii * 2, count_include_pad=1)


@register_converter("BatchNorm")
def _convert_batch_norm(call: LayerCall) -> Symbol:
    x = call.x
    eps = call.layer.spec.batch_norm_param.eps
    if not call.layer.use_global_stats:
        axes = [axis for axis in range(call.rank) if axis != 1]
        centered = x - x.apply_op("ReduceMean", axes=axes)
        batch_variance = (centered * centered).apply_op("ReduceMean", axes=axes)
        return centered / (batch_variance + eps).apply_op("Sqrt")
    # Caffe stores both statistics multiplied by a factor, and treats a factor of 0 as infinite.
    scaled_mean, scaled_variance, factor = call.read_params()
    divisor = factor.item() or math.inf
    mean = scaled_mean / divisor
    variance = scaled_variance / divisor
    if call.rank < 2:
        return (x - mean.item()) / math.sqrt(variance.item() + eps)
    params = (np.ones_like(mean), np.zeros_like(mean), mean, variance)
    return x.apply_op("BatchNormalization", *map(x.make_constant, params), epsilon=eps)


@register_converter("MVN")
def _convert_mvn(call: LayerCall) -> Symbol:
    settings = call.layer.spec.mvn_param
    rows = call.x.apply_op("Flatten", axis=call.layer.first_axis)
    y = rows - rows.apply_op("ReduceMean", axes=[1])
    if settings.normalize_variance:
        y = y / ((y * y).apply_op("ReduceMean", axes=[1]).apply_op("Sqrt") + settings.eps)
    return y.reshape(call.x.get_sizes(0, call.rank))
