"""Run each net in a directory of py-faster-rcnn's forks with random weights.

A test net must produce finite, nonzero results. A training net takes a few steps on one small
image, with its own solver if it has one, and its loss must decrease. Only the nets of
makefile/frcnn may be rejected. Exits with 1 otherwise.
"""

import argparse
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.results import FAILED, PASSED, Row, get_status, print_progress, report_results
from caffe_lite.backends import get_cpu_ops, get_gpu_ops
from caffe_lite.backends.ops import Ops
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.detection.architectures.layer_types import get_layer_type
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.proposer import Proposer
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training.weights.weight_init import fill_zero_layers
from caffe_lite.errors import CaffeError
from caffe_lite.inspection.synthetic_inputs import declare_inputs, fill_synthetic_inputs
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.net import Net

_ITERATION_COUNT = 6
_OVERRIDES = (
    *("TRAIN.SCALES", "256", "TRAIN.MAX_SIZE", "384"),
    *("TRAIN.USE_FLIPPED", "False", "TRAIN.IMS_PER_BATCH", "1"),
    *("TRAIN.RPN_POST_NMS_TOP_N", "12", "TEST.RPN_POST_NMS_TOP_N", "8"),
)
_DEFAULT_SOLVER = "lr_policy: 'fixed' base_lr: 0.001 momentum: 0.9"
_PARTLY_SUPPORTED_FORK = "makefile-frcnn"
_HEAD_STD = 0.02


class _Outcome(NamedTuple):
    is_success: bool
    summary: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("directory", type=Path, help="with a subdirectory for each fork")
    parser.add_argument("--only", default="", metavar="TEXT", help="nets with this in their path")
    parser.add_argument("--gpu", type=int, metavar="ID")
    parser.add_argument("--output", type=Path, default="output/forks")


def run_command(args: argparse.Namespace) -> int:
    """Run the nets, and return the exit status."""
    device = get_cpu_ops() if args.gpu is None else get_gpu_ops(args.gpu, "fp32")
    args.output.mkdir(parents=True, exist_ok=True)
    dataset = _make_dataset(args.output / "data")
    root = args.directory.resolve()
    paths = sorted(
        path for path in root.rglob("*") if path.suffix in (".prototxt", ".pt", ".proto")
    )
    solvers = _read_solvers([path for path in paths if path.stem.startswith("solver")])
    rows = []
    for path in paths:
        if path.stem.startswith("solver") or args.only not in str(path):
            continue
        name = f"{path.relative_to(root).parts[0]} {'/'.join(path.parts[-3:])}"
        try:
            outcome = _check_net(path, solvers.get(path), dataset, device, args.output)
            row = Row(name, get_status(outcome.is_success), outcome.summary)
        except CaffeError as error:
            status = PASSED if _PARTLY_SUPPORTED_FORK in path.parts else FAILED
            row = Row(name, status, "rejected", note=str(error).split(": ", 1)[-1][:70])
        rows.append(print_progress(row))
    return report_results(rows, args.output)


def _make_dataset(directory: Path) -> Dataset:
    """Return one image with proposals. Its objects have one class, so that it suits every net."""
    write_shapes_dataset(directory, train_count=1, test_count=1)
    dataset = open_directory_split(directory, "trainval")
    (example,) = dataset.examples
    assert example.objects is not None
    example.objects.names[:] = ["object"] * len(example.objects.names)
    shifts = np.array([2, -3, 12, -15], np.float32)[:, None, None]
    example.proposals = (example.objects.boxes + shifts).reshape(-1, 4).clip(0, min(example.size))
    return replace(dataset, classes=["object"])


def _read_solvers(paths: list[Path]) -> dict[Path, SolverDefinition]:
    """Return the solvers by the paths of their nets."""
    solvers = {}
    for path in paths:
        with suppress(CaffeError):  # One solver names a net that does not exist.
            solver = SolverDefinition.read(path)
            solvers[Path(solver.net.location.path).resolve()] = solver
    return solvers


def _check_net(
    path: Path, solver: SolverDefinition | None, dataset: Dataset, device: Ops, output: Path
) -> _Outcome:
    definition = NetDefinition.read(path)
    if not any("Loss" in get_layer_type(spec) for spec, _ in definition.select_layers(TRAIN)):
        return _check_inference(
            path, _make_random_net(definition, TEST, device), dataset.examples[0]
        )
    net = _make_random_net(definition, TRAIN, device)
    if solver is None:
        (output / "solver.prototxt").write_text(f"train_net: '{path.as_posix()}' {_DEFAULT_SOLVER}")
        solver = SolverDefinition.read(output / "solver.prototxt")
    return _check_training(solver, net, dataset, output)


def _make_random_net(definition: NetDefinition, phase: int, device: Ops) -> Net:
    """Scale random weights layer by layer, so that no activation vanishes or overflows."""
    cfg = configure(definition, phase, overrides=_OVERRIDES)
    graph = Graph(definition, Context(phase, cfg))
    shapes = declare_inputs(graph, {})
    net = Net(graph.definition, phase, cfg=cfg, device=device, seed=0)
    fill_zero_layers(net, "msra")
    fill_synthetic_inputs(net, shapes)
    rng = np.random.default_rng(0)
    for node in net.graph.nodes:
        blobs = node.layer.blobs
        for blob in blobs:
            if len(blob.shape) == 1:
                blob.data[...] += rng.uniform(0, 0.01, blob.shape)
        net.run_forward([node])
        if blobs and len(blobs[0].shape) > 1:
            is_head = any(word in node.layer.name for word in ("score", "bbox", "rfcn"))
            output_std = net.blobs[node.tops[0].name].data.std()
            blobs[0].data[...] *= (_HEAD_STD if is_head else 1) / output_std
            net.run_forward([node])
    return net


def _check_training(solver: SolverDefinition, net: Net, dataset: Dataset, output: Path) -> _Outcome:
    solver.message.clip_gradients = 10  # The solvers' learning rates assume ImageNet weights.
    cfg = configure(solver, TRAIN, overrides=_OVERRIDES)
    trainer = Trainer(
        solver,
        dataset,
        cfg,
        output,
        net.get_weights(),
        device=net.context.ops,
        classes=dataset.classes,
    )

    def compute_loss() -> float:
        training_net = trainer.solver.net
        training_net.context.pass_index = -1  # Each evaluation uses the same random numbers.
        training_net.run_forward()
        return float(training_net.losses.read_host().sum())

    initial_loss = compute_loss()
    trainer.solver.step(_ITERATION_COUNT)
    final_loss = compute_loss()
    return _Outcome(final_loss < initial_loss, f"loss {initial_loss:.3f} -> {final_loss:.3f}")


def _check_inference(path: Path, net: Net, example: Example) -> _Outcome:
    spec = analyze_graph(net.graph)
    device = net.context.ops
    if spec.roi_poolers:
        features = ["pool5_flat"] if "pool5_flat" in net.blobs else []
        # Random weights do not record their box arithmetic, so a MATLAB-style net must be told.
        net.cfg.update({"MATLAB_BOXES": net.cfg.MATLAB_BOXES})
        detector = Detector(path, net.get_weights(), net.cfg, device=device, features=features)
        proposals = None if spec.proposal_layers else example.proposals
        detections = detector.detect(
            example.image_path, threshold=0, max_detections=20, proposals=proposals
        )
        arrays = [
            np.hstack([detection.box, detection.score, *detection.features.values()])
            for detection in detections
        ]
        summary = ", ".join([f"{len(detections)} detections", *features])
    elif spec.proposal_layers:
        arrays = list(net.forward().values())
        summary = f"{len(arrays[0])} boxes"
    else:
        arrays = list(
            Proposer(path, net.get_weights(), net.cfg, device).propose(example.image_path)
        )
        summary = f"{len(arrays[0])} proposals"
    are_valid = all(0 < abs(array).sum() < math.inf for array in arrays)
    return _Outcome(bool(arrays) and are_valid, summary)
