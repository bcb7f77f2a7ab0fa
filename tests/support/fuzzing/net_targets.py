"""Fuzz targets for net definitions, kernels, solvers and configs."""

import functools
import json
import math
import warnings
import zlib
from contextlib import suppress
from unittest import mock

import numpy as np

import caffe_lite as caffe
from caffe_lite.inspection.summary import summarize_net
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import NetParameter, SolverParameter
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.defaults import process_defaults
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.passes.memory import plan_memory_sharing
from caffe_lite.runtime.passes.plan import create_plan

from support.fuzzing.base import GOLDEN_DIRECTORY, FuzzTarget, read_corpus
from support.fuzzing.guard_pages import allocate_guarded
from support.fuzzing.mutations import FLOATS, INTEGERS, mutate_prototxt, mutate_text
from support.gradient_cases import CASES
from support.labeled import create_file
from support.nets import format_inputs, format_layer, format_python_layer

# A larger net is built, but not run.
_MAX_RUN_ELEMENTS = 200_000
_MAX_RUN_FLOPS = 50_000_000

_MAP_SHAPE = 2, 17, 7, 9
_MATRIX_SHAPE = 4, 6
_EXTRA_LAYER_CASES = [
    ("Accuracy", [_MATRIX_SHAPE, (4,)], "accuracy_param { top_k: 2 ignore_label: -1 }"),
    ("ArgMax", [_MAP_SHAPE], "argmax_param { top_k: 2 axis: 1 }"),
    ("Threshold", [_MATRIX_SHAPE], ""),
    ("InnerProduct", [(70, 300)], "inner_product_param { num_output: 70 }"),
    ("InnerProduct", [(7, 300)], "inner_product_param { num_output: 129 transpose: true }"),
    ("Convolution", [(1, 49, 9, 7)], "convolution_param { num_output: 129 kernel_size: 3 }"),
    ("Convolution", [_MAP_SHAPE], "convolution_param { num_output: 17 kernel_size: 3 pad: 1 }"),
    ("Convolution", [_MAP_SHAPE], "convolution_param { num_output: 17 kernel_size: 3 group: 17 }"),
    ("Convolution", [_MAP_SHAPE], "convolution_param { num_output: 17 kernel_size: 1 }"),
]


def create_net_target(directory):
    """Build, summarize and plan nets, in both phases and sometimes leniently."""

    def plan_net(path):
        checksum = zlib.crc32(path.read_bytes())
        graph = _build_graph(path, phase=checksum % 2, lenient=checksum % 5 == 0)
        summarize_net(graph)
        if not graph.errors:
            plan_memory_sharing(graph, create_plan(graph, graph.infer_shapes(row_count=1)), ())

    corpus = read_corpus(GOLDEN_DIRECTORY, "layers/*/net.prototxt") + _list_single_layer_nets()
    corpus += read_corpus(GOLDEN_DIRECTORY, "formats/v1_prototxt/net.prototxt") * 10
    corpus += [_format_detection_net()] * 30
    mutate = functools.partial(mutate_prototxt, message_type=NetParameter)
    return FuzzTarget(directory / "net.prototxt", corpus, mutate, plan_net)


def create_kernel_target(directory):
    """Run single layers, with unusual shapes and settings, on NaN, infinity and bad indices."""

    def run_guarded(path):
        if not _is_small(_build_graph(path)):
            return
        ops = process_defaults.get_ops()
        guard_start = zlib.crc32(path.read_bytes()) % 4 == 0
        allocate = functools.partial(allocate_guarded, guard_start=guard_start)
        with (
            mock.patch.object(ops, "empty", allocate if ops.on_host else ops.empty),
            mock.patch.object(ops, "_workspaces", type(ops._workspaces)()),
            warnings.catch_warnings(action="ignore"),
        ):
            _run_on_extreme_values(path)

    corpus = _list_single_layer_nets()
    return FuzzTarget(directory / "net.prototxt", corpus, _mutate_layer_or_shape, run_guarded)


def create_solver_target(directory):
    """Run three iterations of solvers with each learning rate policy."""
    net = format_inputs(x=(2, 3))
    net += format_layer("InnerProduct", "x", "y", "inner_product_param { num_output: 1 }")
    net += format_layer("EuclideanLoss", "y y", "loss")
    create_file(directory / "net.prototxt", net)
    prefix = (
        'net: "net.prototxt"\nbase_lr: 0.1\ngamma: 0.5\nmax_iter: 4\nmomentum: 0.5\nlr_policy: '
    )
    policies = [
        '"step" stepsize: 1',
        '"multistep" stepvalue: 1 type: "Adam"',
        '"poly" power: 2 clip_gradients: 1',
        '"inv" power: 2 type: "AdaDelta"',
        '"sigmoid" stepsize: 1 regularization_type: "L1"',
        '"exp" test_iter: 1 test_interval: 1 average_loss: 2',
        '"plateau" plateau_winsize: 1',
    ]

    def step_solver(path):
        solver = caffe.get_solver(path)
        if max([solver.param.iter_size, *solver.param.test_iter]) < 9 and not solver.param.snapshot:
            with warnings.catch_warnings(action="ignore"), suppress(caffe.NonFiniteLossError):
                solver.step(3)

    corpus = [(prefix + policy).encode() for policy in policies]
    mutate = functools.partial(mutate_prototxt, message_type=SolverParameter)
    return FuzzTarget(directory / "solver.prototxt", corpus, mutate, step_solver)


def create_config_target(directory):
    """Read configs, whose values must then be serializable."""

    def read_config(path):
        cfg = caffe.Config()
        cfg.update_from_file(path)
        json.dumps(cfg.get_assigned_values())

    yaml = (
        b"EXP_DIR: run\nRNG_SEED: 3\nPIXEL_MEANS: [[[1, 2, 3]]]\nIMAGE_MEANS: 128\nTRAIN:\n"
        b"  SCALES: &s !!python/tuple [400, 500]\n  HAS_RPN: True\n  BBOX_NORMALIZE_STDS:\n"
        b'  - 0.1\n  - 0.1\n  - 1e-3\n  - 2\n  SNAPSHOT_INFIX: "a"\nTEST: {NMS: 0.3, SCALES: *s}\n'
    )
    return FuzzTarget(directory / "cfg.yml", [yaml], mutate_text, read_config)


def _list_single_layer_nets():
    """Put a Split before each bottom, since inputs from the host are validated on upload."""
    nets = []
    for layer_type, bottoms, settings in [*CASES, *_EXTRA_LAYER_CASES]:
        shapes = [bottom if isinstance(bottom, tuple) else np.shape(bottom) for bottom in bottoms]
        names = [f"x{index}" for index in range(len(shapes))]
        prototxt = "force_backward: true\n"
        prototxt += format_inputs(**{f"in{index}": shape for index, shape in enumerate(shapes)})
        for index, name in enumerate(names):
            prototxt += format_layer("Split", f"in{index}", name)
        tops = "y z" if layer_type in ("Split", "Slice") else "y"
        prototxt += format_layer(layer_type, " ".join(names), tops, settings)
        nets.append(prototxt.encode())
    return nets


def _format_detection_net():
    prototxt = format_inputs(
        p=(1, 18, 4, 5), d=(1, 36, 4, 5), info=(1, 3), gt=(2, 5), data=(1, 3, 64, 80)
    )
    for class_path, bottoms, tops, param_str in [
        ("anchor_target_layer.AnchorTargetLayer", "p gt info data", "a b c e", "feat_stride: 16"),
        ("proposal_layer.ProposalLayer", "p d info", "rois", "scales: [8, 16, 32]"),
        ("proposal_target_layer.ProposalTargetLayer", "rois gt", "f g h i j", "num_classes: 3"),
    ]:
        prototxt += format_python_layer(f"rpn.{class_path}", bottoms, tops, param_str)
    return prototxt.encode()


def _mutate_layer_or_shape(content, rng):
    if rng.random() < 0.5:
        return mutate_prototxt(content, rng, message_type=NetParameter, text_probability=0)
    # Replacing every occurrence of a dimension keeps the bottoms' shapes consistent.
    old_size = rng.choice([2, 3, 4, 5, 6, 7, 9, 16, 17, 49, 70])
    new_size = rng.choice([0, 1, 2, 15, 32, 49, 257])
    for end in b" ", b"\n":
        content = content.replace(b"dim: %d%s" % (old_size, end), b"dim: %d%s" % (new_size, end))
    return content


def _build_graph(path, phase=caffe.TRAIN, lenient=False):
    return Graph(NetDefinition.read(path), Context(phase, caffe.Config()), lenient=lenient)


def _is_small(graph):
    shapes = graph.infer_shapes()
    param_shapes = [param.shape for node in graph.nodes for param in node.params]
    max_elements = max(
        math.prod(filter(None, shape)) for shape in [*shapes.values(), *param_shapes]
    )
    flop_count = 0
    for node in graph.nodes:
        bottom_shapes = [shapes[bottom] for bottom in node.bottoms]
        flop_count += node.layer.count_flops(bottom_shapes, [shapes[top] for top in node.tops])
    return max_elements < _MAX_RUN_ELEMENTS and flop_count < _MAX_RUN_FLOPS


def _run_on_extreme_values(path):
    rng = np.random.default_rng(zlib.crc32(path.read_bytes()))
    net = caffe.Net(path, caffe.TRAIN, seed=0, keep=[None, ()][rng.integers(2)])
    input_blobs = [net.blobs[name] for name in net.inputs]
    for blob in [*input_blobs, *(parameter.blob for parameter in net.parameters)]:
        ordinary_values = rng.choice([0, 0, 0, 0, 0, 0, 0, 0.5, 1, 1.5], blob.shape)
        is_extreme = rng.random(blob.shape) < rng.choice([0, 0.05, 0.5])
        if blob.shape[1:] == (5,):  # RoIs, whose image indices should usually be valid
            is_extreme[:, 0] &= rng.random() < 0.2
        extreme_values = rng.choice(INTEGERS + FLOATS, blob.shape)
        blob.data[...] = np.where(is_extreme, extreme_values, ordinary_values)
    net.backward(**{name: np.ones_like(top) for name, top in net.forward().items()})
