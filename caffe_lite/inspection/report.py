"""The report of `inspect`, section by section, as text and as JSON."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.detection.architectures.checks.alignment import warn_about_shifted_crops
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.inspection import tables
from caffe_lite.inspection.blob_statistics import NetStatistics, collect_statistics
from caffe_lite.inspection.graph_loading import NetSource, load_graph
from caffe_lite.inspection.summary import NamedShape, NetSummary, summarize_net
from caffe_lite.inspection.weight_matching import match_weights
from caffe_lite.proto.locations import raise_collected_errors
from caffe_lite.proto.schema import PHASE_NAMES
from caffe_lite.proto.weights import Weights, read_weights
from caffe_lite.runtime.graph import Graph


@dataclass(frozen=True)
class ReportSection:
    """A part of the report, as text and as top-level fields of the JSON object."""

    text: str
    json_fields: dict[str, Any] = field(default_factory=dict)


def inspect_net(
    source: NetSource,
    *,
    choose_device: Callable[[Config], Ops],
    weights_path: PathLike | None = None,
    image_path: Path | None = None,
    imdb: str | None = None,
    import_layers: bool = False,
) -> Iterator[ReportSection]:
    """Yield each section as soon as it is known, so that a later error loses none.

    Args:
        source: The net.
        choose_device: Returns the device, given the net's settings. Only an image needs one.
        weights_path: A caffemodel to match against the net.
        image_path: An image on which to run the net.
        imdb: The dataset that holds the image's boxes. By default they are sought near the image.
        import_layers: Whether to import the user's Python layers, which runs their code.

    Raises:
        CaffeError: The net has errors, which are raised after the sections on shapes and weights,
            or a layer failed on the image.
    """
    weights = read_weights(weights_path) if weights_path else None
    graph = load_graph(source, lenient=True, import_layers=import_layers, weights=weights)
    summary = summarize_net(graph, source.input_shapes)
    yield _describe_summary(graph, summary)
    warn_about_shifted_crops(graph, graph.infer_shapes(source.input_shapes))

    if weights:
        matches = match_weights(graph, summary, weights)
        yield ReportSection(
            f"\nWeights from {weights.origin}\n{tables.format_matches_table(matches)}",
            {"weights": {"accepted": matches.is_accepted, **asdict(matches)}},
        )
        mismatched_names = matches.mismatched_names
        weights.layers = [layer for layer in weights.layers if layer.name not in mismatched_names]
    raise_collected_errors(graph.errors)

    if image_path:
        # This module loads OpenCV and the dataset readers, which are slow to import.
        from caffe_lite.inspection.image_inputs import build_net_for_image

        yield ReportSection(f"\nValues for {image_path}")
        _require_imported_layers(graph)
        net, notes = build_net_for_image(
            graph,
            weights or Weights([]),
            image_path,
            device=choose_device(graph.context.cfg),
            input_shapes=source.input_shapes,
            imdb=imdb,
        )
        statistics = collect_statistics(net)
        yield _describe_statistics(statistics, notes)
        if statistics.error:
            raise CaffeError(statistics.error)


def format_json(fields: Mapping[str, Any]) -> str:
    """Serialize `fields`. JSON has no non-finite numbers, so they become "nan", "inf" or "-inf"."""
    return json.dumps(_stringify_non_finite(fields))


def _require_imported_layers(graph: Graph) -> None:
    for node in graph.nodes:
        if not node.is_built:
            raise node.create_error(
                "--image has to run this Python layer's code; add --import-layers"
            )


def _describe_summary(graph: Graph, summary: NetSummary) -> ReportSection:
    phase = PHASE_NAMES[graph.context.phase]
    lines = [f"{graph.definition.location.path}, phase {phase}"]
    lines.append(tables.format_summary_table(summary))
    if hint := tables.format_import_hint(summary):
        lines.append(hint)
    json_fields = {
        "name": graph.definition.message.name,
        "phase": phase,
        "blobs": summary.blobs,
        "params": {layer.name: layer.params for layer in summary.layers if layer.params},
        "layers": [
            asdict(layer)
            | {"bottoms": _convert_blobs(layer.bottoms), "tops": _convert_blobs(layer.tops)}
            for layer in summary.layers
        ],
        "complete": summary.is_complete,
        "param_count": summary.param_count,
        "memory_bytes": summary.memory_bytes,
        "flops": summary.flops,
        "problems": [
            {"file": location.path, "line": location.line, "message": graph.errors[location]}
            for location in sorted(graph.errors, key=lambda location: location.line)
        ],
    }
    return ReportSection("\n".join(lines), json_fields)


def _convert_blobs(blobs: list[NamedShape]) -> list[dict[str, Any]]:
    return [{"name": name, "shape": shape} for name, shape in blobs]


def _describe_statistics(statistics: NetStatistics, notes: list[str]) -> ReportSection:
    lines = [*notes, "", tables.format_statistics_tables(statistics)]
    if statistics.first_bad:
        lines.append(statistics.first_bad.message)
    elif not statistics.error:
        lines.append("No blob holds NaN or infinity.")
    return ReportSection("\n".join(lines), {"image": {"notes": notes, **asdict(statistics)}})


def _stringify_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stringify_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_stringify_non_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
