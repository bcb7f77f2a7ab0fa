"""Converters for the layers without bottoms."""

import numpy as np

from caffe_lite.export.builder import Symbol
from caffe_lite.export.registry import LayerCall, register_converter


@register_converter("Input")
def _convert_input(call: LayerCall) -> list[Symbol]:
    return []  # The tops are inputs of the graph, so they have symbols already.


@register_converter("DummyData")
def _convert_dummy_data(call: LayerCall) -> list[Symbol]:
    return [
        call.builder.add_constant(np.full(shape, filler.value))
        for shape, filler in zip(call.layer.shapes, call.layer.fillers)
    ]
