"""The converter for Pooling."""

import numpy as np

from caffe_lite.export.builder import Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("Pooling")
def _convert_pooling(call: LayerCall) -> Symbol:
    """Round the output size up by padding the ends, because runtimes disagree on ceil_mode."""
    layer = call.layer
    x = call.x
    if layer.is_global:
        return x.apply_op("GlobalAveragePool" if layer.is_average else "GlobalMaxPool")
    window = layer.kernel_window
    kernel = np.array([window.kernel_h, window.kernel_w])
    strides = np.array([window.stride_h, window.stride_w])
    pads = np.array([window.pad_h, window.pad_w])
    required_end_pads = strides - 1 if layer.rounds_up else np.zeros(2, int)
    end_pads = np.minimum(required_end_pads, kernel - 1 - pads)  # ONNX needs pad < kernel.

    attributes = {"kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    all_pads = [*pads.tolist(), *(pads + end_pads).tolist()]
    if not layer.is_average:
        y = x.apply_op("MaxPool", pads=all_pads, **attributes)
    elif not end_pads.any():
        y = x.apply_op("AveragePool", pads=all_pads, count_include_pad=1, **attributes)
    else:
        # Caffe's divisor includes the layer's padding, but not `end_pads`.
        padding = call.builder.make_int_vector(0, 0, *pads, 0, 0, *pads)
        padded = x.apply_op("Pad", padding) if pads.any() else x
        y = padded.apply_op("AveragePool", pads=[0, 0, *end_pads.tolist()], **attributes)
    if pads.any() or np.array_equal(end_pads, required_end_pads):
        return y
    # Without padding, Caffe keeps a last window that lies entirely outside the image.
    output_size = (x.get_sizes(2, 4) - kernel + required_end_pads + strides) / strides
    missing_size = output_size - y.get_sizes(2, 4)
    return y.apply_op("Pad", call.builder.make_int_vector(0, 0, 0, 0, 0, 0, missing_size))
