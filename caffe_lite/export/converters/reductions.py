"""Converters for Reduction and ArgMax."""

from caffe_lite.export.arithmetic import scale_and_shift
from caffe_lite.export.builder import FLOAT32, Symbol, concatenate
from caffe_lite.export.registry import LayerCall, register_converter

_REDUCTION_OPS = {"ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}


@register_converter("Reduction")
def _convert_reduction(call: LayerCall) -> Symbol:
    axes = range(call.layer.get_axis(call.shape), call.rank)
    if call.layer.operation == "SUM":  # At opset 17, only ReduceSum takes its axes as an input.
        y = call.x.sum(*axes)
    else:
        y = call.x.apply_op(_REDUCTION_OPS[call.layer.operation], axes=axes, keepdims=0)
    return scale_and_shift(y, call.layer.spec.reduction_param.coeff)


@register_converter("ArgMax")
def _convert_argmax(call: LayerCall) -> Symbol:
    settings = call.layer.spec.argmax_param
    axis = call.layer.get_axis(call.shape)
    if axis is not None:
        values, indices = _select_top_k_from_end(call.x, settings.top_k, axis)
        return values if settings.out_max_val else indices
    values, indices = _select_top_k_from_end(call.x.apply_op("Flatten"), settings.top_k, 1)
    outputs = [indices, values] if settings.out_max_val else [indices]
    return concatenate([output.expand_dims(1, *range(3, call.rank)) for output in outputs], 1)


def _select_top_k_from_end(x: Symbol, k: int, axis: int) -> tuple[Symbol, Symbol]:
    """Return the largest values and their float32 indices. As in Caffe, the later wins a tie."""
    last_index = x.get_size(axis) - 1
    reversed_x = x.take(last_index - x.get_size(axis).arange(), axis)
    values, reversed_indices = reversed_x.select_top_k(x.builder.make_int_vector(k), axis)
    return values, (last_index - reversed_indices).astype(FLOAT32)
