"""Synthetic inputs on which any net can run without a dataset."""

import logging
from collections.abc import Callable, Mapping

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.detection.architectures.analysis.inputs import (
    InputRole,
    find_input_layers,
    get_input_role,
)
from caffe_lite.detection.inference.preprocess import get_im_info_length
from caffe_lite.detection.training.weights.weight_init import IMAGENET_PIXEL_STD, fill_zero_layers
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.inspection.graph_loading import NetSource, load_graph
from caffe_lite.inspection.summary import format_shape
from caffe_lite.proto.schema import PHASE_NAMES
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.net import Net

log = logging.getLogger("caffe_lite")

_DEFAULT_IMAGE_SIZE = (600, 1000)
"""The (height, width) within which boxes lie if the net has no 4-D input."""


def build_synthetic_net(
    source: NetSource,
    *,
    choose_device: Callable[[Config], Ops],
    weights_path: PathLike | None = None,
    force_backward: bool = False,
) -> Net:
    """Build a net that is ready to run, with synthetic inputs and no all-zero layer.

    Args:
        source: The net.
        choose_device: Returns the device, given the net's settings.
        weights_path: A caffemodel to load. Layers that stay all zero get random weights.
        force_backward: Whether every layer runs backward, even if no loss depends on it.
    """
    graph = load_graph(source)
    definition = graph.definition
    phase = graph.context.phase
    cfg = graph.context.cfg
    shapes = declare_inputs(graph, source.input_shapes)
    definition.message.force_backward |= force_backward
    device = choose_device(cfg)
    net = Net(definition, phase, state=graph.state, cfg=cfg, device=device, seed=0, keep=())
    if weights_path and not net.copy_from(weights_path):
        raise CaffeError(f"{weights_path} has no layer in common with {definition.location.path}")
    fill_zero_layers(net, "msra")
    fill_synthetic_inputs(net, shapes)
    inputs = ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes.items())
    log.info(
        "%s, phase %s; %s", definition.location.path, PHASE_NAMES[phase], inputs or "no inputs"
    )
    return net


def declare_inputs(graph: Graph, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Rewrite the graph's definition so that a net built from it needs no dataset.

    `input_shapes` replace the declared shapes. A RoIDataLayer, and a DummyData layer that supplies
    im_info, each become an Input layer.

    Returns:
        The shape of every input of the rewritten definition.
    """
    shapes = {value.name: shape for value, shape in graph.infer_shapes(input_shapes).items()}
    message = graph.definition.message
    input_names = list(graph.declared_inputs)
    message.ClearField("input_dim")
    message.ClearField("input_shape")
    for name in input_names:
        message.input_shape.add(dim=shapes[name])
    for node in find_input_layers(graph):
        spec = node.layer.spec
        spec.type = "Input"
        for block in ("python_param", "dummy_data_param", "input_param"):
            spec.ClearField(block)
        for name in spec.top:
            spec.input_param.shape.add(dim=shapes[name])
            input_names.append(name)
    return {name: shapes[name] for name in input_names}


def fill_synthetic_inputs(net: Net, shapes: Mapping[str, Shape]) -> None:
    """Fill each input in `shapes` with seeded values that suit the layers that read it.

    Labels, targets and loss weights stay zero.
    """
    rng = np.random.default_rng(0)
    image_sizes = (shape[2:] for shape in shapes.values() if len(shape) == 4)
    height, width = next(image_sizes, _DEFAULT_IMAGE_SIZE)
    first_values = {value.name: value for value in reversed(net.plan.shapes)}
    for name, shape in shapes.items():
        role = get_input_role(first_values[name])
        data = net.blobs[name].data
        if role is InputRole.IM_INFO:
            rows = data.reshape(-1, get_im_info_length(net, first_values[name]))
            rows[:, :2] = height, width
            rows[:, 2:] = 1
        elif role in (InputRole.ROIS, InputRole.GT_BOXES):
            row_count = len(data)
            corners = rng.uniform(0, (width / 2, height / 2), (row_count, 2, 2)).cumsum(axis=1)
            boxes = corners.reshape(-1, 4)
            if role is InputRole.ROIS:
                columns = [np.zeros(row_count), boxes]
            else:
                columns = [boxes, np.ones(row_count)]
            if shape[1] == 6:  # The ground truth of a batch ends with the image's index.
                columns.append(np.arange(row_count) % net.cfg.TRAIN.IMS_PER_BATCH)
            data[...] = np.column_stack(columns).reshape(shape)
        elif role is InputRole.DATA:
            data[...] = IMAGENET_PIXEL_STD * rng.standard_normal(shape, np.float32)
