"""Converters for the layers that join, split or discard blobs."""

from itertools import pairwise

from caffe_lite.export.builder import MAX_INT64, Symbol, concatenate
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("Concat")
def _convert_concat(call: LayerCall) -> Symbol:
    return concatenate(call.bottoms, call.layer.get_axis(call.shape))


@register_converter("Slice")
def _convert_slice(call: LayerCall) -> list[Symbol]:
    axis = call.layer.get_axis(call.shape)
    top_count = len(call.top_shapes)
    if top_count > 1 and not call.layer.slice_points:
        return call.builder.add_node("Split", [call.x], [call.x.dtype] * top_count, axis=axis)
    boundaries = [0, *call.layer.slice_points, MAX_INT64]
    return [call.x.slice_axis(axis, start, stop) for start, stop in pairwise(boundaries)]


@register_converter("Split")
def _convert_split(call: LayerCall) -> list[Symbol]:
    return [call.x] * len(call.top_shapes)


@register_converter("Silence")
def _convert_silence(call: LayerCall) -> list[Symbol]:
    return []
