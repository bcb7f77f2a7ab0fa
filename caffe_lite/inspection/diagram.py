"""A net's diagram: its Graphviz source, and that source rendered as an image.

Every name passes through `_escape_label`, so Graphviz reads none as markup.
"""

import html
import logging
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import report_write_errors, write_file
from caffe_lite.inspection.graph_loading import NetSource, load_graph
from caffe_lite.inspection.summary import (
    DynamicShape,
    LayerSummary,
    NetSummary,
    format_shape,
    summarize_net,
)
from caffe_lite.inspection.tables import format_import_hint
from caffe_lite.proto.locations import raise_collected_errors
from caffe_lite.runtime.graph import Graph, Node, Value

log = logging.getLogger("caffe_lite")

DIRECTIONS = ("TB", "LR", "BT", "RL")
FILE_FORMATS = ("svg", "png", "pdf", "jpg", "jpeg", "dot", "gv")

_DATA_COLOR = "#e3e3e3"
_LOSS_COLOR = "#f9c9e2"
_CUSTOM_COLOR = "#f3e6d3"
_ROUTING_COLOR = "#bde8e3"
_ERROR_COLOR = "#c00000"
_LINE_COLOR = "#555555"
_MODULES_BY_COLOR = {
    "#b9d7f5": ("convolution", "dense"),
    "#cdebc3": ("activations", "elementwise"),
    "#fbf2b4": ("normalization", "scaling"),
    "#fdd5a6": ("pooling", "roi_pooling", "reductions"),
    _ROUTING_COLOR: ("reshaping", "routing"),
    "#d9ccf2": ("anchor_targets", "proposals", "roi_targets", "ohem", "unsupported"),
    _LOSS_COLOR: ("accuracy",),
}
"""A built-in layer's color follows the module in layers/ that defines its type."""

_FIELD_PREFIXES = {"num_output": "outputs=", "kernel_size": "kernel=", "pool": "", "param_str": ""}
_HIDDEN_FIELDS = ("engine", "module", "layer")
_SETTINGS_LINE_LENGTH = 34
_MAX_LABEL_LENGTH = 300

_DEFAULT_DPI = 96
_MIN_LEGIBLE_DPI = 55
_MAX_IMAGE_SIZE = 32_000
"""Cairo's limit on a width or height is 32,767 pixels."""
_MAX_IMAGE_PIXELS = 80e6
"""Pillow warns about images of more than 89 million pixels."""


def write_diagram(
    source: NetSource, path: PathLike, *, direction: str, import_layers: bool = False
) -> None:
    """Draw the net into `path`, in the format of its suffix, and then raise the net's errors."""
    graph = load_graph(source, lenient=True, import_layers=import_layers)
    summary = summarize_net(graph, source.input_shapes)
    dot_source = format_dot_source([(graph, summary)], direction)
    write_file(path, render_diagram(dot_source, Path(path).suffix[1:]))
    log.info("Drew %d layers in %s", len(graph.nodes), path)
    if hint := format_import_hint(summary):
        log.info("%s", hint)
    raise_collected_errors(graph.errors)


def format_dot_source(phases: Sequence[tuple[Graph, NetSummary]], direction: str) -> str:
    """Return the Graphviz source of a net.

    Args:
        phases: The graph and the summary of each phase of one net definition. A layer that is in
            several phases is drawn once.
        direction: Graphviz's rankdir, one of DIRECTIONS.
    """
    diagram = _Diagram()
    for graph, summary in phases:
        diagram.add_phase(graph, summary)
    return diagram.format(phases[0][0].definition.message.name, direction)


def render_diagram(dot_source: str, file_format: str) -> bytes:
    """Render Graphviz source in one of FILE_FORMATS. An oversized raster image is scaled down."""
    if file_format.lower() not in FILE_FORMATS:
        raise CaffeError(
            f"the diagram's file extension must be one of {format_list(FILE_FORMATS)}, not "
            f"'{file_format}'"
        )
    file_format = file_format.lower()
    if file_format in ("dot", "gv"):
        return dot_source.encode()
    import pygraphviz  # Slow to load, and not needed for the source alone.

    with report_write_errors("Graphviz's temporary file (set TMPDIR to choose its directory)"):
        drawing = pygraphviz.AGraph(string=dot_source)
    drawing.layout("dot")
    if file_format not in ("svg", "pdf"):
        inches = [float(points) / 72 + 1 for points in drawing.graph_attr["bb"].split(",")[2:]]
        dpi = min(
            _DEFAULT_DPI,
            _MAX_IMAGE_SIZE / max(inches),
            math.sqrt(_MAX_IMAGE_PIXELS / math.prod(inches)),
        )
        drawing.graph_attr["dpi"] = dpi
        if dpi < _MIN_LEGIBLE_DPI:
            log.warning(
                "the diagram is scaled to %.0f%% to fit a %s file, so its text is hard to read. "
                "An SVG file has no size limit",
                100 * dpi / _DEFAULT_DPI,
                file_format.upper(),
            )
    return bytes(drawing.draw(format=file_format))


class _Diagram:
    """The boxes and edges of a diagram, collected from one or more phases."""

    def __init__(self) -> None:
        self._rows_by_box: dict[str, list[str]] = {}
        self._boxes_by_spec: dict[int, str] = {}
        """Keyed by the id of the layer's message, which the phases share."""
        self._terminals: dict[tuple[str, str], str] = {}
        """The boxes of the net's inputs and outputs, keyed by blob name and role."""
        self._shapes_by_edge: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        """Keyed by source box, target box and blob name."""

    def add_phase(self, graph: Graph, summary: NetSummary) -> None:
        for value in graph.declared_inputs.values():
            self._add_terminal(value, "input")
        for node, layer in zip(graph.nodes, summary.layers):
            if id(node.layer.spec) not in self._boxes_by_spec:
                self._add_layer(node, layer)
            for value, (_, shape) in zip(node.bottoms, layer.bottoms):
                self._add_edge(value, shape, self._get_box(node))
            for value, (_, shape) in zip(node.tops, layer.tops):
                if not value.consumers:
                    self._add_edge(value, shape, self._add_terminal(value, "output"))

    def format(self, title: str, direction: str) -> str:
        font = 'fontname="Helvetica,Arial,sans-serif"'
        lines = [f"graph [rankdir={direction} ranksep=0.2 nodesep=0.3 pad=0.2 labelloc=t {font}]"]
        if title:
            lines.append(f"label=<{_escape_label(title)}>")
        lines.append(f"node [shape=plain fontsize=11 {font}]")
        lines.append(f'edge [color="{_LINE_COLOR}" arrowsize=0.7 fontsize=10 {font}]')
        terminal_style = f'shape=box style="rounded,filled" fillcolor="{_DATA_COLOR}" height=0.3'
        for (name, _), box in self._terminals.items():
            lines.append(f"{box} [{terminal_style} label=<{_escape_label(name) or ' '}>]")
        table_style = 'border="0" cellborder="1" cellspacing="0" cellpadding="4"'
        for box, rows in self._rows_by_box.items():
            lines.append(f"{box} [label=<<table {table_style}>{''.join(rows)}</table>>]")
        for (source, target, name), shapes in self._shapes_by_edge.items():
            label = f"{_escape_label(name)} <br/> {' or '.join(dict.fromkeys(shapes))}"
            lines.append(f"{source} -> {target} [label=< {label} >]")
        return "digraph net {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    def _get_box(self, node: Node) -> str:
        return self._boxes_by_spec[id(node.layer.spec)]

    def _add_terminal(self, value: Value, role: str) -> str:
        return self._terminals.setdefault((value.name, role), f"{role}{len(self._terminals)}")

    def _add_layer(self, node: Node, layer: LayerSummary) -> None:
        predecessor = _find_in_place_predecessor(node)
        box = self._get_box(predecessor) if predecessor else f"layer{len(self._rows_by_box)}"
        self._boxes_by_spec[id(node.layer.spec)] = box
        row = _format_row(node, layer, is_first=predecessor is None)
        self._rows_by_box.setdefault(box, []).append(row)

    def _add_edge(self, value: Value, shape: DynamicShape | None, target: str) -> None:
        producer = value.producer
        source = self._get_box(producer) if producer else self._add_terminal(value, "input")
        if source != target:
            self._shapes_by_edge[source, target, value.name].append(format_shape(shape))


def _find_in_place_predecessor(node: Node) -> Node | None:
    """Return the node whose only top is read by `node` alone and overwritten in place."""
    if node.in_place and len(node.bottoms) == len(node.tops) == len(node.bottoms[0].consumers) == 1:
        producer = node.bottoms[0].producer
        if producer and len(producer.tops) == 1:
            return producer
    return None


def _format_row(node: Node, layer: LayerSummary, *, is_first: bool) -> str:
    name = _escape_label(layer.name) or " "
    layer_type = _escape_label(layer.type)
    lines = [f"<b>{name}</b>", layer_type] if is_first else [f"{name} ({layer_type})"]
    settings = " ".join(_format_settings(node.layer.spec))
    for line in textwrap.wrap(settings, _SETTINGS_LINE_LENGTH, max_lines=4):
        lines.append(f'<font point-size="9">{_escape_label(line) or " "}</font>')
    style = f'bgcolor="{_get_color(node)}" color="{_LINE_COLOR}"'
    if layer.trouble:
        lines.append(f'<font color="{_ERROR_COLOR}"><b>{layer.trouble}</b></font>')
        style = f'bgcolor="white" color="{_ERROR_COLOR}" border="2" style="dashed"'
    return f"<tr><td {style}>{'<br/>'.join(lines)}</td></tr>"


def _get_color(node: Node) -> str:
    if not node.bottoms:
        return _DATA_COLOR
    if node.layer.is_loss:
        return _LOSS_COLOR
    if node.layer.type == "Eltwise":  # Unlike the other layers of its module, it joins blobs.
        return _ROUTING_COLOR
    module_path = type(node.layer).__module__
    if module_path.startswith("caffe_lite.layers."):
        for color, modules in _MODULES_BY_COLOR.items():
            if module_path.rpartition(".")[2] in modules:
                return color
    return _CUSTOM_COLOR


def _format_settings(spec: Any) -> Iterator[str]:
    """Yield `name=value` for each field of the layer's `*_param` blocks, except for fillers."""
    for block_field, block in spec.ListFields():
        if not block_field.name.endswith("_param"):
            continue
        for field, value in block.ListFields():
            if field.name == "shape" and hasattr(value, "dim"):
                value = value.dim
            elif field.message_type or field.name in _HIDDEN_FIELDS:
                continue
            items = [value] if isinstance(value, str | bytes | int | float) else value
            prefix = _FIELD_PREFIXES.get(field.name, f"{field.name}=")
            yield prefix + ",".join(_format_field_value(field, item) for item in items)


def _format_field_value(field: Any, value: Any) -> str:
    if field.enum_type:
        return str(field.enum_type.values_by_number[value].name)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else " ".join(str(value).split())


def _escape_label(text: str) -> str:
    """Escape `text` for an HTML-like label, in which Graphviz also expands backslashes."""
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[:_MAX_LABEL_LENGTH]}..."
    printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return html.escape(printable).replace("\\", "\\\\")
