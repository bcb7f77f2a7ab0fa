"""Running exported models in ONNX Runtime, and comparing them with their sources."""

import numpy as np
import onnx
import pytest

from support.nets import assert_close


def load_onnx_model(model):
    """Validate `model`, and return a function from its inputs to its outputs, both by name.

    Skips the test if ONNX Runtime is not installed.
    """
    onnxruntime = pytest.importorskip("onnxruntime")
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    output_names = [output.name for output in model.graph.output]

    def run_model(**inputs):
        return dict(zip(output_names, session.run(output_names, inputs)))

    return run_model


def get_tensor_shapes(value_infos):
    """Return the shape of each graph input or output, with a name for each dynamic size."""
    return {
        info.name: tuple(dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim)
        for info in value_infos
    }


def assert_same_outputs(run_model, net, **inputs):
    inputs = {name: np.asarray(values, np.float32) for name, values in inputs.items()}
    actual_outputs = run_model(**inputs)
    for name, expected in net.forward(blobs=list(actual_outputs), **inputs).items():
        assert_close(actual_outputs[name], expected)


def assert_same_detections(outputs, detections):
    """Compare a model's outputs with `Detector.detect`'s. Near ties may come in either order."""
    assert_close(outputs["scores"], [detection.score for detection in detections])
    actual_rows = np.column_stack([outputs["class_ids"], outputs["boxes"], outputs["scores"]])
    expected_rows = np.reshape(
        [(detection.class_id, *detection.box, detection.score) for detection in detections], (-1, 6)
    )
    column_weights = [1, 1, 1, 1, 1, 100]  # Boxes must agree to 0.01 px, and scores to 0.0001.
    distances = abs((actual_rows[:, None] - expected_rows) * column_weights).max(axis=2)
    for axis in (0, 1):
        assert (distances.min(axis, initial=np.inf) < 0.01).all()
