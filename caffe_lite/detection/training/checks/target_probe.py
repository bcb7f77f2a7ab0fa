"""A measurement, on synthetic boxes, of how a user's target layer normalizes box targets."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.device import Shape
from caffe_lite.config import Config
from caffe_lite.detection.architectures.analysis.target_flow import BoxTargets
from caffe_lite.detection.inference.preprocess import set_input
from caffe_lite.proto.schema import TRAIN
from caffe_lite.runtime.graph import Graph, Node, Value
from caffe_lite.runtime.net import Net

_DELTA_STEP = 0.02
"""The change of one delta. It is small, so that the same anchors and proposals match."""
_BASE_DELTA = 0.04
"""Each delta from the foreground proposals to the ground-truth box."""
_PROPOSAL_COUNT = 16
_SIZE_DELTA_INDICES = (2, 3)


def measure_normalization(
    graph: Graph, targets: BoxTargets, shapes: Mapping[Value, Shape], cfg: Config
) -> np.ndarray | None:
    """Return the (2, 4) means and stds by which a custom layer normalizes `targets` under `cfg`.

    A second instance of the layer labels a box, then that box with each delta changed in turn.
    Whatever the layout is, only that delta's targets change, by `_DELTA_STEP` / std.

    Returns:
        NaN for a value that the targets do not reveal. An anchor's position and size are unknown,
        so that includes the means and the first two stds of anchors' targets. None if the layer
        fails, or if its targets are not Faster R-CNN's deltas.
    """
    delta_indices = _SIZE_DELTA_INDICES if targets.are_for_anchors else range(4)
    steps = [np.zeros(4), *(_DELTA_STEP * np.eye(4)[index] for index in delta_indices)]
    gt_deltas = _BASE_DELTA + np.array(steps)
    try:
        base, *outputs = _label_boxes(graph, targets, shapes, cfg, gt_deltas)
        changes = [np.where((base != 0) & (output != 0), output - base, 0) for output in outputs]
    except Exception:  # The layer's code may reject synthetic bottoms in any way.
        return None
    statistics = np.full((2, 4), np.nan)
    for index, change in zip(delta_indices, changes):
        is_changed = abs(change) > 1e-4
        if not is_changed.any():
            continue
        median = np.median(change[is_changed])
        is_typical = np.isclose(change, median, rtol=0.05, atol=0)
        if median <= 0 or 2 * is_typical.sum() <= is_changed.sum():
            return None
        std = _DELTA_STEP / median
        statistics[1, index] = std
        if not targets.are_for_anchors:
            # If the background proposals have targets too, theirs are no smaller.
            statistics[0, index] = _BASE_DELTA - std * base[is_typical].min()
    return statistics


def _label_boxes(
    graph: Graph,
    targets: BoxTargets,
    shapes: Mapping[Value, Shape],
    cfg: Config,
    gt_deltas: np.ndarray,
) -> Iterator[np.ndarray]:
    """Yield the layer's targets for each of the (N, 4) `gt_deltas` from a centered square."""
    node = targets.node
    image_shapes = (shape for value, shape in shapes.items() if value.is_source and len(shape) == 4)
    height, width = next(image_shapes)[2:]
    box_size = min(height, width) / (4 if targets.are_for_anchors else 2)

    def make_box(deltas: np.ndarray) -> list[float]:
        center = np.array([width, height]) / 2 + box_size * deltas[:2]
        extent = (box_size * np.exp(deltas[2:]) - 1) / 2
        return [*(center - extent), *(center + extent)]

    foreground_roi = [0, *make_box(np.zeros(4))]
    background_roi = [0, *make_box(np.array([-0.5, 0, 0, 0]))]
    proposals = np.repeat([foreground_roi, background_roi], _PROPOSAL_COUNT, axis=0)
    # Shapes identify gt_boxes, im_info and the proposals. Any other bottom stays zero.
    column_counts = {
        value: shapes[value][1]
        for value in node.bottoms
        if len(shapes[value]) > 1 and math.prod(shapes[value][2:]) == 1
    }
    box_inputs = [value for value, count in column_counts.items() if value.is_source and count > 3]
    gt_value = node.bottoms[1] if node.bottoms[1] in box_inputs else box_inputs[0]

    net = _create_single_layer_net(graph, node, shapes, cfg)
    for deltas in gt_deltas:
        for value, column_count in column_counts.items():
            if value is gt_value:
                rows = np.pad([[*make_box(deltas), 1]], [(0, 0), (0, max(column_count - 5, 0))])
            elif value.is_source and column_count == 3:
                rows = np.array([[height, width, 1]])
            elif column_count == 5:
                rows = proposals
            else:
                continue
            set_input(net, value, rows.reshape(*rows.shape, *shapes[value][2:]))
        with _isolate_global_rngs():
            net.forward()
        yield net.blobs[targets.value.name].data.copy()


def _create_single_layer_net(
    graph: Graph, node: Node, shapes: Mapping[Value, Shape], cfg: Config
) -> Net:
    input_shapes = {value.name: shapes[value] for value in node.bottoms}
    definition = graph.definition.with_layers([(node.layer.spec, node.location)], input_shapes)
    with _isolate_global_rngs():
        return Net(definition, TRAIN, state=graph.state, cfg=cfg, device=get_cpu_ops())


@contextmanager
def _isolate_global_rngs() -> Iterator[None]:
    """Seed the generators that users' layers draw from, and restore their states afterward."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    np.random.seed(0)
    random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
