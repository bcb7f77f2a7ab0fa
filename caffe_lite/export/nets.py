"""The conversion of a net's layers to ONNX nodes, and of a bare net to an ONNX graph."""

from collections.abc import Mapping, Sequence

from caffe_lite.backends.device import Shape
from caffe_lite.detection.architectures.components import select_builtin
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.errors import CaffeError, format_suggestion
from caffe_lite.export.builder import FLOAT32, GraphBuilder, Symbol
from caffe_lite.export.registry import LayerCall, load_converters
from caffe_lite.export.validation import check_exportable
from caffe_lite.runtime.graph import Graph, Value
from caffe_lite.runtime.registry import get_registered_name

_DYNAMIC_AXIS_NAMES = {0: "batch", 2: "height", 3: "width"}
_PROBE_INCREMENT = 192
"""Adding this keeps a size's remainder by each common stride, on which a net that joins two scales
may depend."""


def add_net(builder: GraphBuilder, graph: Graph, blob_names: Sequence[str]) -> None:
    """Add a net with the prototxt's inputs and outputs, and `blob_names` as further outputs."""
    check_exportable(graph)
    proposal_layers = select_builtin(analyze_graph(graph).proposal_layers)
    im_info_names = {proposals.im_info.name for proposals in proposal_layers}
    input_shapes = {
        value.name: shape
        for value, shape in graph.infer_shapes(row_count=1).items()
        if value.is_source
        # A DummyData top is an input if it is im_info, or if the net has no other input.
        if value.name in graph.inputs or value.name in im_info_names or not graph.inputs
    }
    dynamic_axes = _find_dynamic_axes(
        graph, {name: shape for name, shape in input_shapes.items() if name not in im_info_names}
    )
    inputs = {}
    for name, shape in input_shapes.items():
        onnx_shape = [
            f"{name}_{_DYNAMIC_AXIS_NAMES[axis]}" if (name, axis) in dynamic_axes else size
            for axis, size in enumerate(shape)
        ]
        inputs[name] = builder.add_input(name, FLOAT32, onnx_shape)
    symbols = convert_layers(builder, graph, inputs)
    add_blob_outputs(graph, symbols, [*graph.outputs, *blob_names])


def convert_layers(
    builder: GraphBuilder, graph: Graph, inputs: Mapping[str, Symbol], *, name_prefix: str = ""
) -> dict[Value, Symbol]:
    """Add the nodes of every layer, and return the symbol of each value.

    The last value of each blob gets the blob's name, after `name_prefix`, as its public name.
    """
    check_exportable(graph)
    shapes = graph.infer_shapes(row_count=1)
    symbols = {
        value: inputs[value.name] for value in shapes if value.is_source and value.name in inputs
    }
    roi_pooler_nodes = {pooler.node for pooler in analyze_graph(graph).roi_poolers}
    per_roi_values: set[Value] = set()
    for node in graph.nodes:
        layer = node.layer
        builder.scope = name_prefix + layer.name
        call = LayerCall(
            builder,
            layer,
            bottoms=[symbols[value] for value in node.bottoms],
            bottom_shapes=[shapes[value] for value in node.bottoms],
            top_shapes=[shapes[value] for value in node.tops],
            is_per_roi=not per_roi_values.isdisjoint(node.bottoms[:1]),
        )
        with node.annotate_errors(call.bottom_shapes):
            tops = load_converters()[get_registered_name(layer.spec)](call)
        for value, symbol in zip(node.tops, [tops] if isinstance(tops, Symbol) else tops):
            if value in symbols:  # A DummyData top that is an input.
                continue
            if graph.latest_values[value.name] is value:
                symbol = builder.assign_name(symbol, name_prefix + value.name)
            symbols[value] = symbol
        keeps_roi_rows = call.is_per_roi and 0 in layer.row_bottoms(call.bottom_shapes)
        if layer.variable_tops or node in roi_pooler_nodes or keeps_roi_rows:
            per_roi_values.update(node.tops)
    return symbols


def add_blob_outputs(
    graph: Graph, symbols: Mapping[Value, Symbol], blob_names: Sequence[str]
) -> None:
    """Make the last value of each named blob an output."""
    shapes = graph.infer_shapes(row_count=1)
    for name in dict.fromkeys(blob_names):
        if name not in graph.latest_values:
            suggestion = format_suggestion(name, graph.latest_values)
            raise CaffeError(f"{graph.definition.location.path} has no blob '{name}'.{suggestion}")
        value = graph.latest_values[name]
        symbol = symbols[value]
        symbol.builder.add_output(symbol, name, [None] * len(shapes[value]))


def _find_dynamic_axes(graph: Graph, input_shapes: Mapping[str, Shape]) -> set[tuple[str, int]]:
    """Return the (input name, axis) pairs whose size can grow without changing any param's shape.

    Each batch size, height and width is tried in one input, in all inputs where it is equal, and in
    all inputs.
    """
    probe_graph = Graph(graph.definition, graph.context, graph.state)
    expected_param_shapes = _get_param_shapes(graph)

    def accepts_sizes(axis: int, sizes: Mapping[str, int]) -> bool:
        shapes = {
            name: (*input_shapes[name][:axis], size, *input_shapes[name][axis + 1 :])
            for name, size in sizes.items()
        }
        try:
            probe_graph.infer_shapes(shapes, row_count=1)
        except CaffeError:
            return False
        return _get_param_shapes(probe_graph) == expected_param_shapes

    dynamic_axes: set[tuple[str, int]] = set()
    for axis in _DYNAMIC_AXIS_NAMES:
        sizes = {
            name: shape[axis]
            for name, shape in input_shapes.items()
            if len(shape) == 4 or (shape and axis == 0)
        }
        groups = {tuple(sizes)}
        for name, size in sizes.items():
            groups.add((name,))
            groups.add(tuple(other for other in sizes if sizes[other] == size))
        for group in groups:
            doubled_sizes = {name: 2 * sizes[name] for name in group}
            incremented_sizes = {name: sizes[name] + _PROBE_INCREMENT for name in group}
            if accepts_sizes(axis, doubled_sizes) or accepts_sizes(axis, incremented_sizes):
                dynamic_axes.update((name, axis) for name in group)
    return dynamic_axes


def _get_param_shapes(graph: Graph) -> list[list[Shape]]:
    return [[param.shape for param in node.params] for node in graph.nodes]
