"""The checks that a net can be exported. They import none of the user's Python layers."""

import logging

from caffe_lite.backends import get_cpu_ops
from caffe_lite.config import Config
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.inference.model import TrainedModel, find_unloaded_layers
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.errors import CaffeError
from caffe_lite.export.registry import load_converters
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.locations import PrototxtError, raise_collected_errors
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, TRAIN
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph, Node
from caffe_lite.runtime.module_search import is_user_module
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.registry import get_registered_name, load_entries


def check_exportable(graph: Graph) -> None:
    """Raise one CaffeError that lists every unsupported layer, and a lenient graph's errors."""
    errors = filter(None, map(_find_export_error, graph.nodes))
    raise_collected_errors(graph.errors | {error.location: error.description for error in errors})


def build_exportable_net(model: TrainedModel) -> Net:
    """Build the test net of `model` on the CPU, and require stored weights for every layer."""
    _build_checked_graph(model.definition, model.cfg)
    net = Net(model.definition, TEST, cfg=model.cfg, device=get_cpu_ops())
    copied_names = net.copy_from(model.weights)
    errors = [
        node.create_error(f"{model.weights.origin} has no weights for this layer", "name")
        for node in find_unloaded_layers(net.graph, copied_names)
    ]
    raise_collected_errors({error.location: error.description for error in errors})
    return net


def should_export_detector(prototxt: PathLike, settings: UserSettings, *, bare: bool) -> bool:
    """Check that a test net can be exported, and return whether to export it as a detector.

    Args:
        prototxt: The test net.
        settings: The user's settings.
        bare: Whether the user asked for the net alone, without preprocessing and NMS.

    Raises:
        CaffeError: A layer cannot be exported; or, unless `bare`, the net classifies RoIs but its
            inputs or outputs cannot be identified.
    """
    logging.disable(logging.WARNING)  # Loading the net logs the same warnings again.
    try:
        definition = NetDefinition.read(prototxt)
        spec = analyze_graph(_build_checked_graph(definition, settings.configure(definition, TEST)))
    finally:
        logging.disable(logging.NOTSET)
    if bare:
        return False
    try:
        return spec.outputs is not None
    except CaffeError as error:
        if spec.has_roi_softmax:
            raise CaffeError(
                f"{error}\n  To export only the net, without preprocessing and NMS, add --bare"
            ) from None
        return False


def _build_checked_graph(definition: NetDefinition, cfg: Config) -> Graph:
    graph = Graph(definition, Context(TEST, cfg, imports_user_code=False), lenient=True)
    check_exportable(graph)
    return graph


def _find_export_error(node: Node) -> PrototxtError | None:
    layer = node.layer
    name = get_registered_name(layer.spec)
    is_builtin = name in load_entries() and not is_user_module(layer.spec.python_param.module)
    if layer.is_user_defined or (layer.type == "Python" and not is_builtin):
        return node.create_error(
            f"{name} is Python code, which an ONNX model cannot hold", "module"
        )
    if layer.setup_errors or not node.is_built:
        return None  # The graph has recorded this layer's error.
    if name not in load_converters():
        message = f"{name} is for training, so it cannot be exported. Give the test net"
        return node.create_error(message, "type")
    if layer.phase == TRAIN and (layer.uses_rng or layer.variable_tops):
        return node.create_error(f"{name} can be exported only in phase TEST", "phase")
    if any(filler.type != "constant" for filler in layer.spec.dummy_data_param.data_filler):
        message = "random data cannot be exported. Make this an Input layer"
        return node.create_error(message, "data_filler")
    return None
