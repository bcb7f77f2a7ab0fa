"""Converters for the layers that broadcast a second operand: Scale, Bias and PReLU."""

from caffe_lite.export.builder import Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("Scale")
def _convert_scale(call: LayerCall) -> Symbol:
    factors, *biases = _get_broadcast_operands(call)
    y = call.x * factors
    return y + biases[0] if biases else y


@register_converter("Bias")
def _convert_bias(call: LayerCall) -> Symbol:
    return call.x + _get_broadcast_operands(call)[0]


@register_converter("PReLU")
def _convert_prelu(call: LayerCall) -> Symbol:
    return call.x.apply_op("PRelu", *_get_broadcast_operands(call))


def _get_broadcast_operands(call: LayerCall) -> list[Symbol]:
    """Return the second bottom, if any, and the params, shaped to broadcast against the first."""
    axes = call.layer.get_axes(call.shape)
    trailing_axis_count = call.rank - axes.stop if axes else 0
    new_axes = range(len(axes), len(axes) + trailing_axis_count)
    bottoms = [bottom.expand_dims(*new_axes) for bottom in call.bottoms[1:]]
    return bottoms + call.add_params(trailing_axis_count)
