"""The export of nets and detectors as ONNX models, which docs/onnx.md describes."""

import json
from collections.abc import Sequence
from typing import Any

from caffe_lite import config
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.inference.model import load_model
from caffe_lite.export.builder import GraphBuilder
from caffe_lite.export.detectors import add_detector
from caffe_lite.export.nets import add_net
from caffe_lite.export.registry import load_converters
from caffe_lite.export.validation import build_exportable_net
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import write_file
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.net import Net

DEFAULT_THRESHOLD = 0.05
EXPORTABLE_TYPES = frozenset(load_converters())
"""The layer types that have a converter, by their names in the layer registry."""


def to_onnx(
    source: Net | Detector,
    path: PathLike | None = None,
    blobs: Sequence[str] = (),
    threshold: float = DEFAULT_THRESHOLD,
    max_detections: int | None = None,
) -> Any:
    """Convert a net or a detector, with its current weights, to an ONNX model.

    A net's model has the prototxt's inputs and outputs. A detector's model takes an `image`, and
    returns the `boxes`, `scores` and `class_ids` that `Detector.detect` finds.

    Args:
        source: The net or detector.
        path: If given, the model is also written to this file.
        blobs: The names of blobs to add as outputs.
        threshold: A detector's minimum score.
        max_detections: A detector's limit per image. None selects TEST.MAX_DETECTIONS, and 0 no
            limit.

    Returns:
        The `onnx.ModelProto`.
    """
    builder = GraphBuilder()
    blob_names = [blobs] if isinstance(blobs, str) else blobs
    if isinstance(source, Detector):
        add_detector(
            builder,
            source,
            [*source.features, *blob_names],
            score_threshold=float(threshold),
            max_detections=source.resolve_max_detections(max_detections),
        )
        classes = json.dumps(["__background__", *source.classes], ensure_ascii=False)
        model = builder.build_model(source.net.name, {"classes": classes})
    else:
        add_net(builder, source.graph, blob_names)
        model = builder.build_model(source.name, {})
    if path is not None:
        write_file(path, model.SerializeToString())
    return model


def trained_net(
    prototxt: PathLike | NetDefinition,
    weights: PathLike | Weights,
    cfg: config.Config | None = None,
) -> Net:
    """Load a test net for `to_onnx`, on the CPU. `cfg` defaults to the global settings.

    Raises:
        CaffeError: A layer cannot be exported or, unlike for `Net`, has no stored weights.
    """
    return build_exportable_net(load_model(prototxt, weights, cfg or config.cfg))
