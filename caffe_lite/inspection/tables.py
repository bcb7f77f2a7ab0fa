"""The tables that `inspect`, `time` and `train` print."""

from collections import Counter
from collections.abc import Iterable

from caffe_lite.detection.architectures.layer_types import get_layer_type
from caffe_lite.errors import format_list
from caffe_lite.inspection.blob_statistics import NetStatistics
from caffe_lite.inspection.profiler import NetProfile
from caffe_lite.inspection.summary import (
    LayerSummary,
    NamedShape,
    NetSummary,
    format_shape,
    summarize_net,
)
from caffe_lite.inspection.text_table import format_table
from caffe_lite.inspection.weight_matching import WeightMatches
from caffe_lite.runtime.graph import Graph

_SI_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}


def format_shape_table(graph: Graph) -> str:
    """Format the short table of tops, params and memory that precedes training."""
    summary = summarize_net(graph)
    headers = ["layer", "type", "tops", "params", "memory", ""]
    rows = [
        [
            layer.name,
            layer.type,
            _format_blobs(layer.tops),
            _format_params(layer),
            _format_quantity(layer.memory_bytes, "B"),
            _format_status(layer),
        ]
        for layer in summary.layers
    ]
    memory = _format_quantity(summary.memory_bytes, "B")
    return (
        f"{format_table(headers, rows, right_aligned=[4])}\n"
        f"Weights and tops take up to {memory}, excluding gradients and solver history."
    )


def format_summary_table(summary: NetSummary) -> str:
    """Format each layer's shapes and costs, followed by the net's totals."""
    headers = ["layer", "type", "bottoms", "tops", "params"]
    headers += ["count", "memory", "FLOPs", "stride", "field", ""]
    rows = [["(inputs)", "", "", _format_blobs(summary.inputs.items())]] if summary.inputs else []
    rows += [
        [
            layer.name,
            layer.type,
            _format_blobs(layer.bottoms),
            _format_blobs(layer.tops),
            _format_params(layer),
            f"{layer.param_count:,}" if layer.params else "",
            _format_quantity(layer.memory_bytes, "B"),
            _format_quantity(layer.flops),
            _format_extent(layer.stride),
            _format_extent(layer.receptive_field),
            _format_status(layer),
        ]
        for layer in summary.layers
    ]
    memory = _format_quantity(summary.memory_bytes, "B") or 0
    flops = _format_quantity(summary.flops) or 0
    lines = [
        format_table(headers, rows, right_aligned=range(5, 10)),
        "",
        f"{summary.param_count:,} parameters; {memory} of weights and tops; {flops} FLOPs a "
        "forward pass.",
    ]
    if not summary.is_complete:
        lines.append("These totals leave out the layers whose shapes are unknown.")
    if any(None in shape for shape in summary.blobs.values() if shape):
        lines.append("? depends on the data; memory and FLOPs assume its maximum.")
    return "\n".join(lines)


def format_import_hint(summary: NetSummary) -> str | None:
    """Explain how to get the shapes of Python layers that were not imported, if there are any."""
    names = [layer.name for layer in summary.layers if layer.trouble == "not imported"]
    if not names:
        return None
    return (
        f"The code of these Python layers was not imported: {format_list(names)}. For their "
        "shapes, add --import-layers, which runs it, or give their tops with --shape."
    )


def format_matches_table(matches: WeightMatches) -> str:
    """Format each layer's loading status, followed by the number of layers with each status."""
    rows = [[layer.name, layer.status, "; ".join(layer.remarks)] for layer in matches.layers]
    lines = [format_table(["layer", "weights", ""], rows), ""]
    if counts := Counter(layer.status for layer in matches.layers):
        lines.append(", ".join(f"{status}: {count}" for status, count in counts.items()) + ".")
    if not matches.is_accepted:
        lines.append(
            "Loading rejects the entire file. Change or rename each layer that does not fit, or "
            "train with --reinit."
        )
    return "\n".join(lines)


def format_statistics_tables(statistics: NetStatistics) -> str:
    """Format the blobs' statistics and, after a backward pass, the params' and the loss."""
    headers = ["blob", "after", "shape", "min", "max", "mean", "zeros", "NaN", "inf"]
    headers.append("gradient norm" if statistics.params else "")
    rows = [
        [
            blob.name,
            blob.layer or "(input)",
            format_shape(blob.shape),
            *map(_format_number, (blob.min, blob.max, blob.mean)),
            *map(_format_percentage, (blob.zeros, blob.nans, blob.infinities)),
            _format_number(blob.gradient_norm),
        ]
        for blob in statistics.blobs
    ]
    sections = [format_table(headers, rows, right_aligned=range(3, 10))]
    if statistics.params:
        headers = ["param", "shape", "norm", "gradient norm"]
        rows = [
            [
                f"{param.layer}[{param.index}]",
                format_shape(param.shape),
                _format_number(param.norm),
                _format_number(param.gradient_norm),
            ]
            for param in statistics.params
        ]
        sections.append(format_table(headers, rows, right_aligned=range(2, 4)))
    if statistics.loss is not None:
        line = f"Loss {_format_number(statistics.loss)}"
        if statistics.gradient_norm is not None:
            line += f"; norm of all params' gradients {_format_number(statistics.gradient_norm)}"
        sections.append(line)
    return "\n\n".join(sections)


def format_profile_table(graph: Graph, profile: NetProfile) -> str:
    """Format each layer's forward and backward time, their sums and the passes' wall times."""
    rows = [
        [
            node.layer.name,
            get_layer_type(node.layer.spec),
            _format_milliseconds(profile.forward.by_node.get(node)) or "fused",
            _format_milliseconds(profile.backward.by_node.get(node)),
        ]
        for node in graph.nodes
        if node.bottoms
    ]
    passes = (profile.forward, profile.backward)
    sums = [sum(times.by_node.values()) if times.by_node else None for times in passes]
    rows.append(["(all layers)", "", *map(_format_milliseconds, sums)])
    rows.append(["(whole pass)", "", *(_format_milliseconds(times.wall_time) for times in passes)])
    headers = ["layer", "type", "forward ms", "backward ms"]
    table = format_table(headers, rows, right_aligned=range(2, 4))
    if not profile.backward.by_node:
        table += "\nNo layer learns from a loss. Add --backward to time the backward pass anyway."
    return table


def _format_blobs(blobs: Iterable[NamedShape]) -> str:
    return "\n".join(f"{name} {format_shape(shape)}" for name, shape in blobs)


def _format_params(layer: LayerSummary) -> str:
    return ", ".join(map(format_shape, layer.params or ()))


def _format_status(layer: LayerSummary) -> str:
    return layer.trouble or {None: "", True: "learning", False: "frozen"}[layer.learning]


def _format_number(number: float | None) -> str:
    return "" if number is None else f"{number:.4g}"


def _format_milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1000 * seconds:.3f}"


def _format_percentage(fraction: float) -> str:
    """Format a fraction without rounding it to 0% or to 100%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}" if fraction else "-"


def _format_extent(extent: tuple[int, int] | None) -> str:
    if extent is None:
        return ""
    height, width = extent
    return str(height) if height == width else f"{height}x{width}"


def _format_quantity(number: int | None, unit: str = "") -> str:
    if not number:
        return ""
    for prefix, factor in _SI_PREFIXES.items():
        if number >= factor:
            return f"{number / factor:.1f} {prefix}{unit}"
    return f"{number} {unit}".rstrip()
