"""Pooling over a sliding window. RoI pooling is in detection/roi_pooling.py."""

import math

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import get_enum_name
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer
from caffe_lite.runtime.registry import register

from .common.shapes import read_height_and_width, require_feature_map


@register("Pooling", "pooling_param")
class Pooling(Layer):
    """Max (MAX) or average (AVE) pooling.

    Bottom: (N, C, H, W).
    Top: (N, C, H', W'), where H' = ceil((H + 2 * pad - kernel_h) / stride) + 1. It rounds down
        with `round_mode: FLOOR` or `ceil_mode: false`, and is 1 with `global_pooling`.
    """

    replayable = True
    backward_reads_bottom = True
    backward_reads_top = True

    def setup(self) -> None:
        settings = self.spec.pooling_param
        method = get_enum_name(settings, "pool")
        if method == "STOCHASTIC":
            raise LayerError("STOCHASTIC pooling is not supported; use MAX or AVE", "pool")
        self.is_average = method == "AVE"
        self.is_global: bool = settings.global_pooling
        self.rounds_up: bool = get_enum_name(settings, "round_mode") == "CEIL"
        if settings.HasField("ceil_mode"):
            if settings.HasField("round_mode") and settings.ceil_mode != self.rounds_up:
                raise LayerError("ceil_mode contradicts round_mode; specify only one", "ceil_mode")
            self.rounds_up = settings.ceil_mode

        default_kernel_size = 1 if self.is_global else None
        window = Window(
            *read_height_and_width(settings, "kernel_size", default=default_kernel_size, minimum=1),
            *read_height_and_width(settings, "stride", default=1, minimum=1),
            *read_height_and_width(settings, "pad", default=0, minimum=0),
        )
        if self.is_global and window != Window(1, 1):
            raise LayerError("global_pooling takes no kernel, stride or pad", "global_pooling")
        if window.pad_h >= window.kernel_h or window.pad_w >= window.kernel_w:
            raise LayerError("pad must be smaller than the kernel", "pad")
        self.kernel_window = window

    def get_window(self, shapes: list[Shape]) -> Window:
        return Window(*shapes[0][2:]) if self.is_global else self.kernel_window

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        batch_size, channel_count, *input_sizes = require_feature_map(shapes[0])
        window = self.get_window(shapes)
        output_sizes = []
        for axis, input_size in enumerate(input_sizes):
            kernel_size, stride, pad, _ = window[axis::2]
            rounding = stride - 1 if self.rounds_up else 0
            output_size = (input_size + 2 * pad - kernel_size + rounding) // stride + 1
            # As in Caffe, the last window must not start in the padding.
            if (window.pad_h or window.pad_w) and (output_size - 1) * stride >= input_size + pad:
                output_size -= 1
            if output_size < 1:
                raise LayerError(
                    f"kernel_size {kernel_size} is too large for a bottom of {input_size} pixels; "
                    "use a larger input",
                    "kernel_size",
                )
            output_sizes.append(output_size)
        return [(batch_size, channel_count, *output_sizes)]

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return True

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        window = self.get_window(shapes)
        return math.prod(top_shapes[0]) * window.kernel_h * window.kernel_w

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        window = self.get_window([bottom[0].values.shape])
        x = bottom[0].values.read()
        self.ops.pool_forward(x, window, self.is_average, top[0].values.write())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        window = self.get_window([bottom[0].values.shape])
        y = top[0].values.read()
        dy = top[0].gradients.read()
        x = bottom[0].values.read()
        self.ops.pool_backward(x, window, self.is_average, y, dy, bottom[0].gradients.write())
