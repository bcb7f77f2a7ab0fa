"""Converters for the layers that rearrange one blob."""

from caffe_lite.export.builder import Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("Reshape")
def _convert_reshape(call: LayerCall) -> Symbol:
    axes = call.layer.get_replaced_axes(call.shape)
    sizes = [0] * axes.start + call.layer.dims  # In ONNX as in Caffe, 0 copies the bottom's size.
    if call.is_per_roi and sizes[:1] == [0]:
        sizes = [0, *call.top_shapes[0][1:]]  # With no RoIs, a size of -1 could not be inferred.
    elif axes.stop < call.rank:
        sizes.append(call.x.get_sizes(axes.stop, call.rank))
    return call.x.apply_op("Reshape", call.builder.make_int_vector(*sizes))


@register_converter("Flatten")
def _convert_flatten(call: LayerCall) -> Symbol:
    x = call.x
    axes = call.layer.get_axes(call.shape)
    if axes == range(1, call.rank):
        return x.apply_op("Flatten")
    flat_size = x.get_sizes(axes.start, axes.stop).apply_op("ReduceProd")
    return x.reshape(x.get_sizes(0, axes.start), flat_size, x.get_sizes(axes.stop, call.rank))


@register_converter("Permute")
def _convert_permute(call: LayerCall) -> Symbol:
    return call.x.transpose(*call.layer.get_axis_order(call.shape))


@register_converter("Crop")
def _convert_crop(call: LayerCall) -> Symbol:
    axes, offsets = zip(*call.layer.get_offsets(call.shape).items())
    starts = call.builder.make_int_vector(*offsets)
    stops = starts + call.bottoms[1].get_sizes(axes[0], call.rank)
    return call.x.apply_op("Slice", starts, stops, call.builder.make_int_vector(*axes))


@register_converter("Tile")
def _convert_tile(call: LayerCall) -> Symbol:
    repeats = [1] * call.rank
    repeats[call.layer.get_axis(call.shape)] = call.layer.tiles
    return call.x.apply_op("Tile", call.builder.make_int_vector(*repeats))
