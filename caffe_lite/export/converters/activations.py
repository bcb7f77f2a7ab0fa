"""Converters for the activation functions, Softmax and Dropout."""

from caffe_lite.export.arithmetic import scale_and_shift
from caffe_lite.export.builder import Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("ReLU")
def _convert_relu(call: LayerCall) -> Symbol:
    slope = call.layer.negative_slope
    return call.x.apply_op("LeakyRelu", alpha=slope) if slope else call.x.apply_op("Relu")


@register_converter("ELU")
def _convert_elu(call: LayerCall) -> Symbol:
    return call.x.apply_op("Elu", alpha=call.layer.alpha)


@register_converter("Sigmoid")
def _convert_sigmoid(call: LayerCall) -> Symbol:
    return call.x.apply_op("Sigmoid")


@register_converter("TanH")
def _convert_tanh(call: LayerCall) -> Symbol:
    return call.x.apply_op("Tanh")


@register_converter("BNLL")
def _convert_bnll(call: LayerCall) -> Symbol:
    return call.x.apply_op("Softplus")


@register_converter("Softmax")
def _convert_softmax(call: LayerCall) -> Symbol:
    return call.x.apply_op("Softmax", axis=call.layer.spec.softmax_param.axis % call.rank)


@register_converter("Dropout")
def _convert_dropout(call: LayerCall) -> Symbol:
    return scale_and_shift(call.x, call.layer.scale)
