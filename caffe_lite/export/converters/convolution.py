"""Converters for convolution and deconvolution."""

from caffe_lite.export.builder import Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("Convolution", "ConvolutionDepthwise")
def _convert_convolution(call: LayerCall) -> list[Symbol]:
    return _apply_filters(call, "Conv")


@register_converter("Deconvolution", "CuDNNDeconvolution")
def _convert_deconvolution(call: LayerCall) -> list[Symbol]:
    return _apply_filters(call, "ConvTranspose")


def _apply_filters(call: LayerCall, op_type: str) -> list[Symbol]:
    window = call.layer.kernel_window
    params = call.add_params()
    return [
        bottom.apply_op(
            op_type,
            *params,
            group=call.layer.group_count,
            kernel_shape=(window.kernel_h, window.kernel_w),
            strides=(window.stride_h, window.stride_w),
            pads=(window.pad_h, window.pad_w) * 2,
            dilations=(window.dilation_h, window.dilation_w),
        )
        for bottom in call.bottoms
    ]
