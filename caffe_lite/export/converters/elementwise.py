"""Converters for Eltwise and the elementwise functions."""

import functools
import operator

from caffe_lite.export.arithmetic import scale_and_shift
from caffe_lite.export.builder import FLOAT32, Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("Eltwise")
def _convert_eltwise(call: LayerCall) -> Symbol:
    if call.layer.operation == "MAX":
        return call.builder.add_op("Max", *call.bottoms)
    if call.layer.operation == "PROD":
        return functools.reduce(operator.mul, call.bottoms)
    terms = map(scale_and_shift, call.bottoms, call.layer.coefficients)
    return functools.reduce(operator.add, terms)


@register_converter("AbsVal")
def _convert_abs_val(call: LayerCall) -> Symbol:
    return call.x.apply_op("Abs")


@register_converter("Threshold")
def _convert_threshold(call: LayerCall) -> Symbol:
    return (call.x > call.layer.threshold).astype(FLOAT32)


@register_converter("Power")
def _convert_power(call: LayerCall) -> Symbol:
    layer = call.layer
    base = scale_and_shift(call.x, layer.scale, layer.shift)
    return base if layer.power == 1 else base**layer.power


@register_converter("Exp")
def _convert_exp(call: LayerCall) -> Symbol:
    layer = call.layer
    exponent = scale_and_shift(call.x, layer.log_base * layer.scale, layer.log_base * layer.shift)
    return exponent.apply_op("Exp")


@register_converter("Log")
def _convert_log(call: LayerCall) -> Symbol:
    layer = call.layer
    natural_log = scale_and_shift(call.x, layer.scale, layer.shift).apply_op("Log")
    return scale_and_shift(natural_log, 1 / layer.log_base)
