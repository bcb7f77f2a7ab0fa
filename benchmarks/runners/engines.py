"""ONNX Runtime, OpenVINO and OpenCV, running nets that caffe_lite has exported.

Of a detector, they run only the dense layers. They skip resizing, proposals, RoI pooling and NMS,
all of which count in caffe_lite's time.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino

from caffe_lite import Net
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.inference.predictor import RoIPredictor
from caffe_lite.export import to_onnx
from caffe_lite.runtime.graph import Value

Inputs = dict[str, np.ndarray]
Session = Callable[[Inputs], Any]
"""A loaded model's forward pass."""


def _load_onnx_runtime(model: bytes, thread_count: int) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # The backbone's threads would otherwise spin while the head's are working.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    return lambda inputs: session.run(None, inputs)


def _load_openvino(model: bytes, thread_count: int) -> Session:
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)


def _load_opencv(model: bytes, thread_count: int) -> Session:
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))

    def run_forward(inputs: Inputs) -> Any:
        for name, values in inputs.items():
            net.setInput(values, name)
        return net.forward(net.getUnconnectedOutLayersNames())

    return run_forward


ENGINE_LOADERS = {
    "ONNX Runtime": _load_onnx_runtime,
    "OpenVINO": _load_openvino,
    f"OpenCV {cv2.__version__}": _load_opencv,
}
"""By name, the functions that load a serialized ONNX model with a number of threads."""


def serialize_with_static_shapes(model: Any, net: Net) -> bytes:
    """Serialize `model` with the current shapes of `net`'s blobs, for which engines optimize."""
    for graph_input in model.graph.input:
        dimensions = graph_input.type.tensor_type.shape.dim
        for dimension, size in zip(dimensions, net.blobs[graph_input.name].shape):
            dimension.dim_value = size
    return bytes(model.SerializeToString())


class Subgraph(NamedTuple):
    """A serialized ONNX model, and the inputs with which to time it."""

    model: bytes
    inputs: Inputs


def export_dense_subgraphs(net: Net, image: np.ndarray) -> list[Subgraph]:
    """Export a detector's layers before and after RoI pooling, with their inputs for `image`."""
    RoIPredictor(net).score_rois(image)
    spec = analyze_graph(net.graph)
    rpn_maps = [value for layer in spec.proposal_layers for value in layer.node.bottoms[:2]]
    backbone_outputs = _get_names([*rpn_maps, *(pooler.features for pooler in spec.roi_poolers)])
    boundaries = [(_get_names([spec.outputs.image]), backbone_outputs)]
    head_inputs = []
    if spec.roi_poolers[0].node.layer.type != "PSROIPooling":  # R-FCN has no weights after it.
        head_inputs = _get_names(pooler.node.tops[0] for pooler in spec.roi_poolers)
        head_outputs = _get_names([spec.outputs.probabilities, spec.outputs.deltas])
        boundaries.append((head_inputs, head_outputs))
    extractor = onnx.utils.Extractor(to_onnx(net, blobs=backbone_outputs + head_inputs))
    return [
        Subgraph(
            serialize_with_static_shapes(extractor.extract_model(input_names, output_names), net),
            {name: net.blobs[name].data.copy() for name in input_names},
        )
        for input_names, output_names in boundaries
    ]


def load_subgraphs(engine: str, subgraphs: list[Subgraph], thread_count: int) -> Callable[[], Any]:
    """Return a function that runs all `subgraphs` in the engine of that name."""
    sessions = [ENGINE_LOADERS[engine](subgraph.model, thread_count) for subgraph in subgraphs]
    return lambda: [session(subgraph.inputs) for session, subgraph in zip(sessions, subgraphs)]


def _get_names(values: Iterable[Value | None]) -> list[str]:
    return [value.name for value in values if value]
