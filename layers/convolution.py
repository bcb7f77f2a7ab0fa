"""Convolution, Deconvolution and the forks' variants of them."""

import math
from collections.abc import Sequence
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.backends.weight_cache import WeightCache
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import ONE_OR_MORE, FusionRole, Param
from caffe_lite.runtime.registry import register
from caffe_lite.runtime.tensor import Tensor

from .common.linear import LinearLayer
from .common.shapes import read_height_and_width, require_feature_map


class _ConvolutionBase(LinearLayer):
    """A 2-D convolution or its transpose. Each bottom has a top, and all share the filters."""

    bottom_counts: Sequence[int] = ONE_OR_MORE
    top_counts: Sequence[int] = ONE_OR_MORE

    def setup(self) -> None:
        self._read_settings("convolution_param")
        self.group_count: int = self.settings.group
        self.kernel_window = Window(
            *read_height_and_width(self.settings, "kernel_size", default=None, minimum=1),
            *read_height_and_width(self.settings, "stride", default=1, minimum=1),
            *read_height_and_width(self.settings, "pad", default=0, minimum=0),
            *read_height_and_width(self.settings, "dilation", default=1, minimum=1),
        )
        if self.settings.axis not in (1, -3):
            raise LayerError(f"only axis 1 is supported, not {self.settings.axis}", "axis")
        if len(self.spec.top) != len(self.spec.bottom):
            raise LayerError("a convolution needs one top for each bottom", "top")

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        channel_count = shapes[0][1]
        group_count = self.group_count
        if not group_count or channel_count % group_count or self.num_output % group_count:
            raise LayerError(
                f"group {group_count} must divide both the {channel_count} input channels and "
                f"num_output {self.num_output}",
                "group",
            )
        kernel_size = self.kernel_window.kernel_h, self.kernel_window.kernel_w
        filter_shape = (*self._get_filter_channels(channel_count), *kernel_size)
        return self._declare_weights_and_bias(filter_shape)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        if len(set(shapes)) > 1:
            raise LayerError("the bottoms must all have the same shape", "bottom")
        batch_size, _, *input_sizes = require_feature_map(shapes[0])
        output_sizes = []
        for axis, input_size in enumerate(input_sizes):
            kernel_size, stride, pad, dilation = self.kernel_window[axis::2]
            extent = dilation * (kernel_size - 1) + 1
            output_sizes.append(self._compute_output_size(input_size, extent, stride, pad))
        return [(batch_size, self.num_output, *output_sizes)] * len(shapes)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        filters = self.blobs[0]
        for bottom_blob, top_blob, needs_gradient in zip(bottom, top, propagate_down):
            dy = top_blob.gradients.read()
            self._accumulate_bias_gradient(dy)
            if self.needs_param_gradient(0):
                x = bottom_blob.values.read()
                dw, accumulate = filters.gradients.get_accumulator()
                self._backward_filter(x, dy, dw, accumulate)
            if needs_gradient:
                weight_cache = filters.values.get_weight_cache()
                self._backward_data(dy, weight_cache, bottom_blob.gradients.write())

    def _get_filter_channels(self, channel_count: int) -> Shape:
        """Return the first two dimensions of the filters, for a bottom with `channel_count`."""
        raise NotImplementedError

    def _compute_output_size(self, input_size: int, extent: int, stride: int, pad: int) -> int:
        """Return the top's height or width. `extent` is the size of the dilated kernel."""
        raise NotImplementedError

    def _backward_filter(self, x: Array, dy: Array, dw: Array, accumulate: bool) -> None:
        raise NotImplementedError

    def _backward_data(self, dy: Array, filters: WeightCache, dx: Array) -> None:
        raise NotImplementedError


@register("Convolution", "convolution_param")
class Convolution(_ConvolutionBase):
    """A 2-D cross-correlation with groups and dilation.

    Bottoms: one or more (N, C, H, W).
    Tops: one (N, num_output, H', W') for each bottom, where
        H' = (H + 2 * pad - dilation * (kernel_h - 1) - 1) // stride + 1.
    Params: filters (num_output, C / group, kernel_h, kernel_w), and a bias.
    """

    fusible_roles = (FusionRole.FROZEN_BATCH_NORM, FusionRole.PER_CHANNEL_SCALE, FusionRole.RELU)

    def get_window(self, shapes: list[Shape]) -> Window:
        return self.kernel_window

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        for bottom_blob, top_blob in zip(bottom, top):
            x = bottom_blob.values.read()
            filters = self.blobs[0].values.get_weight_cache()
            epilogue = self._make_fused_epilogue(top_blob.values)
            self.ops.conv_forward(x, filters, self.kernel_window, top_blob.values.write(), epilogue)

    def _make_fused_epilogue(self, output: Tensor) -> Epilogue:
        """Combine the bias with the fused BatchNorm, Scale and ReLU layers."""
        fused_layers = self.fused_layers
        batch_norm = fused_layers.get(FusionRole.FROZEN_BATCH_NORM)
        affine_layer = batch_norm or fused_layers.get(FusionRole.PER_CHANNEL_SCALE)
        if not affine_layer:
            return self._make_epilogue()
        bias = self._get_bias()
        scale, shift = affine_layer.compute_scale_and_shift(output, fused_layers)
        if bias:
            shift = shift + bias.weights * scale
        return Epilogue(scale, shift, self.fused_activation)

    def _get_filter_channels(self, channel_count: int) -> Shape:
        return self.num_output, channel_count // self.group_count

    def _compute_output_size(self, input_size: int, extent: int, stride: int, pad: int) -> int:
        padded_size = input_size + 2 * pad
        if padded_size < extent:
            raise LayerError(
                f"the kernel spans {extent} pixels, but the padded bottom spans only "
                f"{padded_size}; use a larger input",
                "kernel_size",
            )
        return (padded_size - extent) // stride + 1

    def _backward_filter(self, x: Array, dy: Array, dw: Array, accumulate: bool) -> None:
        self.ops.conv_backward_filter(x, dy, self.kernel_window, dw, accumulate)

    def _backward_data(self, dy: Array, filters: WeightCache, dx: Array) -> None:
        self.ops.conv_backward_data(dy, filters, self.kernel_window, dx)


@register("ConvolutionDepthwise", "convolution_param", origin="MobileNet forks")
class ConvolutionDepthwise(Convolution):
    """A Convolution with one filter for each channel, so that group = num_output = C."""

    bottom_counts = (1,)
    top_counts = (1,)

    def setup(self) -> None:
        super().setup()
        if self.settings.HasField("group") and self.group_count != self.num_output:
            self.report_unsupported("group must equal num_output, or be omitted", "group")
        self.group_count = self.num_output

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        channel_count = shapes[0][1]
        if channel_count != self.num_output:
            raise LayerError(
                f"num_output must equal the {channel_count} input channels, not {self.num_output}",
                "num_output",
            )
        return super().declare_params(shapes)


@register("Deconvolution", "convolution_param")
class Deconvolution(_ConvolutionBase):
    """A transposed convolution: a Convolution with its forward and backward passes exchanged.

    Bottoms: one or more (N, C, H, W).
    Tops: one (N, num_output, H', W') for each bottom, where
        H' = stride * (H - 1) + dilation * (kernel_h - 1) + 1 - 2 * pad.
    Params: filters (C, num_output / group, kernel_h, kernel_w), and a bias.
    """

    def get_window(self, shapes: list[Shape]) -> Window:
        """Return the input pixels that reach one output pixel. The strides are fractions."""
        kernel_sizes = []
        strides: list[Any] = []
        for axis in (0, 1):
            kernel_size, stride, _, dilation = self.kernel_window[axis::2]
            kernel_sizes.append(dilation * (kernel_size - 1) // stride + 1)
            strides.append(1 / stride)
        return Window(*kernel_sizes, *strides)

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        weights_per_input = math.prod(self.declare_params(shapes)[0].shape[1:])
        return 2 * weights_per_input * sum(map(math.prod, shapes))

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        for bottom_blob, top_blob in zip(bottom, top):
            x = bottom_blob.values.read()
            filters = self.blobs[0].values.get_weight_cache()
            y = top_blob.values.write()
            self.ops.conv_backward_data(x, filters, self.kernel_window, y)
            self.ops.apply_epilogue_in_place(y, self._make_epilogue())

    def _get_filter_channels(self, channel_count: int) -> Shape:
        return channel_count, self.num_output // self.group_count

    def _compute_output_size(self, input_size: int, extent: int, stride: int, pad: int) -> int:
        uncropped_size = stride * (input_size - 1) + extent
        if uncropped_size <= 2 * pad:
            raise LayerError(
                f"pad {pad} leaves nothing of the {uncropped_size} output pixels; use a larger "
                "input",
                "pad",
            )
        return uncropped_size - 2 * pad

    def _backward_filter(self, x: Array, dy: Array, dw: Array, accumulate: bool) -> None:
        self.ops.conv_backward_filter(dy, x, self.kernel_window, dw, accumulate)

    def _backward_data(self, dy: Array, filters: WeightCache, dx: Array) -> None:
        self.ops.conv_forward(dy, filters, self.kernel_window, dx)


@register("CuDNNDeconvolution", "convolution_param", origin="makefile/frcnn")
class CuDNNDeconvolution(Deconvolution):
    """The name of Deconvolution in makefile/frcnn."""
