"""Converters for InnerProduct and Embed."""

from caffe_lite.export.builder import INT64, Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("InnerProduct")
def _convert_inner_product(call: LayerCall) -> Symbol:
    settings = call.layer.spec.inner_product_param
    axis = settings.axis % call.rank
    is_matrix = axis == 1 and call.rank == 2
    rows = call.x if is_matrix else call.x.apply_op("Flatten", axis=axis)
    y = rows.apply_op("Gemm", *call.add_params(), transB=int(not settings.transpose))
    return y if axis == 1 else y.reshape(call.x.get_sizes(0, axis), settings.num_output)


@register_converter("Embed")
def _convert_embed(call: LayerCall) -> Symbol:
    table, *biases = call.add_params()
    y = table.take(call.x.astype(INT64))
    return y + biases[0] if biases else y
