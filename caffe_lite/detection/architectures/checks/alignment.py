"""Checks that the strides and crop offsets in a prototxt agree with its feature maps."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

from caffe_lite.backends.device import Shape
from caffe_lite.config.yaml_files import parse_param_str
from caffe_lite.detection.architectures.analysis.cell_grids import (
    CellGrid,
    CroppingLayer,
    trace_cell_grids,
)
from caffe_lite.detection.architectures.protocols import AnchorLayer, RoIPoolingLayer
from caffe_lite.errors import CaffeError
from caffe_lite.runtime.graph import Graph, Node, Value
from caffe_lite.runtime.registry import warn_once

_STRIDE_TOLERANCE = 0.025
"""The relative tolerance. It admits a rounded spatial_scale, such as 0.016 for 1 / 64."""
_MAX_IMAGE_CHANNELS = 4
"""An input with more channels may hold precomputed features, whose stride is unknown."""


@runtime_checkable
class _CopyingLayer(Protocol):
    copies_values: bool
    """Whether the tops hold only the bottoms' values, in another arrangement."""


class _DeclaredStride(NamedTuple):
    """The stride that a layer's `parameter` assumes for one of its `feature_maps`."""

    parameter: str
    stride: float
    feature_maps: list[Value]


def check_strides(graph: Graph, shapes: Mapping[Value, Shape]) -> None:
    """Raise if a feat_stride or spatial_scale disagrees with the stride of its feature map.

    TRAIN.ALLOW_STRIDE_MISMATCH disables the check. A map of unknown stride passes it.
    """
    if graph.context.cfg.TRAIN.ALLOW_STRIDE_MISMATCH:
        return
    if errors := list(_describe_stride_mismatches(graph, shapes)):
        advice = (
            "Correct the test net in the same way. If the mismatch is intended, or the weights "
            "were trained with it, --set TRAIN.ALLOW_STRIDE_MISMATCH True"
        )
        raise CaffeError("\n".join([*errors, advice]))


def _describe_stride_mismatches(graph: Graph, shapes: Mapping[Value, Shape]) -> Iterator[str]:
    declarations = {
        node: declared for node in graph.nodes if (declared := _get_declared_stride(node))
    }
    grids = trace_cell_grids(graph, shapes) if declarations else {}
    for node, declared in declarations.items():
        known_maps = [
            value
            for value in declared.feature_maps
            if value in grids and grids[value].source_shape[1] <= _MAX_IMAGE_CHANNELS
        ]
        if known_maps and not any(_has_stride(grids[value], declared) for value in known_maps):
            message = _describe_mismatch(declared, known_maps[0].name, grids[known_maps[0]])
            field = "param_str" if node.layer.spec.HasField("python_param") else declared.parameter
            yield str(node.create_error(message, field))


def _has_stride(grid: CellGrid, declared: _DeclaredStride) -> bool:
    return all(
        math.isclose(declared.stride, stride, rel_tol=_STRIDE_TOLERANCE) for stride in grid.strides
    )


def _describe_mismatch(declared: _DeclaredStride, bottom_name: str, grid: CellGrid) -> str:
    y_stride, x_stride = map(float, grid.strides)
    exponent = -1 if declared.parameter == "spatial_scale" else 1
    prefix = (
        f"{declared.parameter} is {declared.stride**exponent:g}, but bottom '{bottom_name}' has a "
        f"stride of {y_stride:g} px"
    )
    if y_stride == x_stride:
        return f"{prefix}, which requires {declared.parameter} {y_stride**exponent:g}"
    return f"{prefix} in height and {x_stride:g} px in width; make them equal"


def _get_declared_stride(node: Node) -> _DeclaredStride | None:
    layer = node.layer
    is_silenced = all(
        top.consumers and not any(consumer.tops for consumer in top.consumers) for top in node.tops
    )
    if is_silenced:
        return None
    if isinstance(layer, RoIPoolingLayer):
        if not _has_image_coordinates(node.bottoms[1], layer.spatial_scale):
            return None
        return _DeclaredStride("spatial_scale", 1 / layer.spatial_scale, node.bottoms[:1])
    stride = layer.feat_stride if isinstance(layer, AnchorLayer) else _parse_feat_stride(node)
    feature_maps = [value for value in node.bottoms if not value.is_source]
    return _DeclaredStride("feat_stride", stride, feature_maps) if stride else None


def _has_image_coordinates(rois: Value, spatial_scale: float) -> bool:
    """Return False if a layer may have converted the `rois` to other coordinates."""
    if rois.producer is None or rois.is_source:
        return True
    layer = rois.producer.layer
    if isinstance(layer, _CopyingLayer):
        return all(_has_image_coordinates(value, spatial_scale) for value in rois.producer.bottoms)
    return spatial_scale != 1 if layer.is_user_defined else layer.manages_top_shapes


def _parse_feat_stride(node: Node) -> float | None:
    """Return the feat_stride in a custom layer's param_str, which may be in any format."""
    if not node.layer.is_user_defined:
        return None
    stride = parse_param_str(node.layer.spec.python_param.param_str).get("feat_stride")
    return stride if isinstance(stride, int | float) and 0 < stride < 1 << 31 else None


def warn_about_shifted_crops(graph: Graph, shapes: Mapping[Value, Shape]) -> None:
    """Warn about each Crop whose default offset of 0 shifts its top against its second bottom."""
    crops = [
        (node, node.layer)
        for node in graph.nodes
        if not node.layer.spec.crop_param.offset and isinstance(node.layer, CroppingLayer)
    ]
    grids = trace_cell_grids(graph, shapes) if crops else {}
    for node, layer in crops:
        if not all(value in grids for value in (*node.bottoms, *node.tops)):
            continue
        cropped, reference = node.bottoms
        spatial_offsets = _compute_aligning_offsets(grids[cropped], grids[reference])
        offsets = {
            axis: spatial_offsets.get(axis, 0) for axis in layer.get_offsets(shapes[cropped])
        }
        if not any(offsets.values()):
            continue
        distinct_offsets = set(offsets.values())
        listed_offsets = distinct_offsets if len(distinct_offsets) == 1 else offsets.values()
        fields = " ".join(f"offset: {offset}" for offset in listed_offsets)
        message = (
            f"without an offset, top '{node.tops[0].name}' is shifted by {max(distinct_offsets)} "
            f"cells against '{reference.name}', as in BVLC Caffe. To align them, give "
            f"crop_param {{ axis: {min(offsets)} {fields} }}"
        )
        warn_once(graph.definition, str(node.create_error(message)))


def _compute_aligning_offsets(cropped: CellGrid, reference: CellGrid) -> dict[int, int]:
    """Return the offsets for axes 2 and 3, where the maps are at least one cell apart."""
    is_same_image = cropped.source_shape[2:] == reference.source_shape[2:]
    if not is_same_image or cropped.strides != reference.strides:
        return {}
    offsets = {}
    for index, axis, reference_axis in zip((2, 3), cropped.axes, reference.axes):
        offset = math.floor((reference_axis.origin - axis.origin) / axis.stride)
        offsets[index] = max(min(offset, axis.length - reference_axis.length), 0)
    return offsets
