"""Batches of several images for a net with an RPN, whose prototxt was written for one image."""

import logging
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from caffe_lite.detection.architectures.analysis.wiring import (
    find_descendants,
    find_source,
    get_tops,
)
from caffe_lite.detection.architectures.components import Component, select_builtin
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.errors import CaffeError
from caffe_lite.runtime.graph import Graph, Node, Value

log = logging.getLogger("caffe_lite")

_ALTERNATIVE = "or leave TRAIN.IMS_PER_BATCH at 1 and raise iter_size in the solver"


@runtime_checkable
class _NormalizedLoss(Protocol):
    normalizer_multiplier: int


def check_batch_support(graph: Graph, data_node: Node) -> None:
    """Raise if a layer of the net would treat TRAIN.IMS_PER_BATCH images as one."""
    train_cfg = graph.context.cfg.TRAIN
    batch_size = train_cfg.IMS_PER_BATCH
    if batch_size == 1:
        return
    spec = analyze_graph(graph)
    if 0 < train_cfg.BATCH_SIZE < batch_size and spec.roi_samplers:
        raise CaffeError(
            f"TRAIN.BATCH_SIZE is {train_cfg.BATCH_SIZE} RoIs, too few for TRAIN.IMS_PER_BATCH "
            f"{batch_size} images to share"
        )

    image, *labels = data_node.tops
    roi_sources: list[Component[Any]] = [*spec.proposal_layers, *spec.roi_samplers]
    per_image_values = find_descendants(graph, [image]) - _find_dependent_values(graph, roi_sources)
    detection_nodes = {component.node for component in [*roi_sources, *spec.anchor_levels]}
    for node in graph.nodes:
        if node.layer.is_user_defined:
            reads_labels = any(find_source(bottom) in labels for bottom in node.bottoms)
            if reads_labels or node in detection_nodes:
                _check_user_layer(node, batch_size)
        elif not per_image_values.isdisjoint(node.bottoms):
            _check_reshape(node, batch_size)


def scale_loss_normalizers(graph: Graph) -> None:
    """Multiply each fixed normalizer by the batch size, if its loss's term count grows with it."""
    train_cfg = graph.context.cfg.TRAIN
    batch_size = train_cfg.IMS_PER_BATCH
    if batch_size == 1:
        return
    spec = analyze_graph(graph)
    fixed_count_values: set[Value] = set()
    if train_cfg.BATCH_SIZE > 0:
        # The images share the sampled RoIs, whereas an OHEM annotator keeps a quota for each image.
        fixed_count_values = _find_dependent_values(graph, spec.roi_samplers)
        fixed_count_values -= _find_dependent_values(graph, spec.ohem_annotators)
        if select_builtin(spec.roi_samplers) and not train_cfg.USE_OHEM:
            log.info(
                "The %d images of a batch share TRAIN.BATCH_SIZE: %d RoIs each",
                batch_size,
                train_cfg.BATCH_SIZE // batch_size,
            )
    for node in graph.nodes:
        if isinstance(node.layer, _NormalizedLoss) and fixed_count_values.isdisjoint(node.tops):
            node.layer.normalizer_multiplier = batch_size


def _check_user_layer(node: Node, batch_size: int) -> None:
    if not node.layer.pycaffe_layer.takes_batches:
        raise node.create_error(
            f"this layer may assume one image, but with TRAIN.IMS_PER_BATCH {batch_size}, im_info "
            "has a row for each image, and gt_boxes has the image's index in a sixth column. If "
            f"the layer supports that, set takes_batches = True in its class; {_ALTERNATIVE}",
            "python_param",
        )


def _check_reshape(node: Node, batch_size: int) -> None:
    reshape_param = node.layer.spec.reshape_param
    if reshape_param.axis == 0 and reshape_param.shape.dim[:1] == [1]:
        raise node.create_error(
            f"the first dim is 1, which would merge the {batch_size} images of a batch. Change it "
            f"to 0, which copies the bottom's first dimension; {_ALTERNATIVE}",
            "shape",
        )


def _find_dependent_values(graph: Graph, components: Iterable[Component[Any]]) -> set[Value]:
    return find_descendants(graph, get_tops(component.node for component in components))
