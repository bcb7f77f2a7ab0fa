"""The per-RoI blobs that a detector can attach to its detections."""

from collections.abc import Sequence

from caffe_lite.backends.device import Shape
from caffe_lite.detection.architectures.analysis.wiring import find_descendants
from caffe_lite.errors import CaffeError, format_list, format_suggestion
from caffe_lite.runtime.graph import Graph, Value

_PROBE_ROI_COUNT = 97
"""A number of RoIs that no other first axis is likely to equal."""


def infer_feature_shapes(graph: Graph, rois: Value, names: Sequence[str]) -> dict[str, Shape]:
    """Return the shape of one RoI's row of each named blob.

    Raises:
        CaffeError: If a blob does not exist, or does not have a row for each of the `rois`.
    """
    if not names:
        return {}
    row_shapes = _infer_row_shapes(graph, rois)
    for name in names:
        if name not in row_shapes:
            exists = name in graph.latest_values
            reason = "does not have a row for each RoI" if exists else "does not exist"
            raise CaffeError(
                f"{graph.definition.location.path}: blob '{name}' {reason}."
                f"{format_suggestion(name, row_shapes)} Features can be: "
                f"{format_list(row_shapes, 100)}"
            )
    return {name: row_shapes[name] for name in names}


def _infer_row_shapes(graph: Graph, rois: Value) -> dict[str, Shape]:
    """Return the row shapes of the blobs whose first axis follows the number of RoIs."""
    input_shapes = {rois.name: (_PROBE_ROI_COUNT, 5)} if rois.is_source else {}
    shapes = graph.infer_shapes(input_shapes, row_count=_PROBE_ROI_COUNT)
    roi_count = shapes[rois][0]
    candidates = graph.latest_values
    if roi_count != _PROBE_ROI_COUNT:  # A user's layer sizes the RoIs, so only the wiring tells.
        dependent_names = {value.name for value in find_descendants(graph, [rois])}
        candidates = {name: value for name, value in candidates.items() if name in dependent_names}
    return {
        name: shapes[value][1:]
        for name, value in candidates.items()
        if shapes[value][:1] == (roi_count,)
    }
