"""Planning and autotuning of convolutions, with the real cuDNN planning for an H100."""

import functools

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends.cuda import cudnn
from caffe_lite.backends.device import PRECISIONS
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import Activation, Epilogue
from caffe_lite.backends.selftest import cases
from caffe_lite.backends.selftest.runner import KernelCheck
from caffe_lite.detection.architectures.registry import complete_training_net
from caffe_lite.detection.recipe import configure
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.passes.plan import create_plan

from support import fake_driver
from support.nets import format_inputs, format_layer, make_net
from support.paths import PY_FASTER_RCNN_ROOT, REPOSITORY_ROOT


@functools.cache
def list_convolutions(directory):
    """Return each distinct (filter shape, window, operands) of the nets under `directory`.

    The operands are the bottom's and the top's shape, each with whether it may be bf16.
    """
    convolutions = set()
    for path in directory.rglob("*.p*t"):
        if "solver" in path.name:
            continue
        definition = complete_training_net(NetDefinition.read(path))
        phase = caffe.TRAIN if "train" in path.name else caffe.TEST
        graph = Graph(definition, Context(phase, configure(definition, phase)))
        nodes = [node for node in graph.nodes if node.layer.type == "Convolution"]
        for image_size in ((600, 1000), (901, 600)):
            plan = create_plan(graph, graph.infer_shapes({"data": (1, 3, *image_size)}))
            for node in nodes:
                operands = tuple(
                    (plan.shapes[value], value.name in plan.low_precision_blobs)
                    for value in (node.bottoms[0], node.tops[0])
                )
                convolutions.add((node.params[0].shape, node.layer.kernel_window, operands))
    return convolutions


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "directory", [REPOSITORY_ROOT / "models", PY_FASTER_RCNN_ROOT], ids=["bundled", "original"]
)
def test_every_model_convolution_has_fused_plan(
    open_emulated_gpu, directory, precision, monkeypatch
):
    if not directory.is_dir():
        pytest.skip("py-faster-rcnn's prototxts are absent")
    ops = open_emulated_gpu(precision)
    monkeypatch.setattr(fake_driver.state, "executes", False)
    for name in ("forward_block_size", "backward_block_size"):
        monkeypatch.setattr(ops, name, getattr(type(ops), name))
    assert len(list_convolutions(directory)) > 40
    for filter_shape, window, operands in list_convolutions(directory):
        x, y = (
            ops.empty((n, h, w, c), ops.compute_dtype if is_low_precision else np.float32)
            for (n, c, h, w), is_low_precision in operands
        )
        check = KernelCheck(None, ops, cases.SMALL_SIZE, precision)
        filters = check.make_weights(*filter_shape)
        epilogue = Epilogue(bias=check.make_weights(filter_shape[0]), activation=Activation.RELU)
        with ops.activate(), fake_driver.count_calls() as calls:
            ops.conv_forward(x, filters, window, y, epilogue)
            ops.conv_backward_data(y, filters, window, x)
            ops.conv_backward_filter(x, y, window, filters.weights, False)
        assert calls["cuBLASLt" if window == Window(1, 1) else "cuDNN"] >= 3
        assert not calls.keys() & {"im2col", "col2im", "apply_epilogue", "cupy.matmul"}


def test_cudnn_times_layer_once_and_bounds_plan_cache(open_fresh_gpu, monkeypatch):
    monkeypatch.setattr(cudnn, "MAX_CACHED_PLANS", 20)
    settings = "convolution_param { num_output: 64 kernel_size: 3 }"
    text = format_inputs(x=(1, 64, 9, 9)) + format_layer("Convolution", "x", "y", settings)
    ops = open_fresh_gpu("tf32")
    net = make_net(text, device=ops)
    with fake_driver.count_calls() as calls:
        for width in range(30, 60):
            net.forward(x=np.ones((1, 64, 9, width)))
    assert calls["busy_wait"] == 1
    assert len(ops.cudnn.plans) == 20


def test_cudnn_times_layers_separately_when_sizes_differ(open_fresh_gpu):
    settings = "convolution_param { num_output: 8 kernel_size: 3 pad: 1 }"
    text = format_inputs(a=(1, 8, 75, 20), b=(1, 8, 38, 10))
    text += format_layer("Convolution", "a", "y", settings)
    text += format_layer("Convolution", "b", "z", settings)
    net = make_net(text, device=open_fresh_gpu())
    with fake_driver.count_calls() as calls:
        for width in (10, 11, 12):
            net.forward(a=np.ones((1, 8, 75, 2 * width)), b=np.ones((1, 8, 38, width)))
    assert calls["busy_wait"] == 2


@pytest.mark.parametrize("capability", [8, 9])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_cudnn_uses_tensor_cores_except_in_fp32(open_fresh_gpu, monkeypatch, capability, precision):
    """VGG16's largest convolution is where engines need the largest workspace."""
    monkeypatch.setattr(fake_driver.state, "capability", capability)
    planner = open_fresh_gpu(precision).cudnn
    key = cudnn.ConvolutionKey(
        "forward",
        Window(3, 3, pad_h=1, pad_w=1),
        is_float32=precision != "bf16",
        has_bias=True,
        has_relu=True,
        w_shape=(64, 3, 3, 64),
        x_shape=(1, 600, 1000, 64),
        y_shape=(1, 600, 1000, 64),
    )
    plan = planner.list_candidates(key)[0]
    plan.graph.deselect_numeric_notes([planner._cudnn.numerical_note.TENSOR_CORE])
    uses_tensor_cores = planner._build_plan(plan.graph, plan.plan_index) is None
    assert uses_tensor_cores == (precision != "fp32")
