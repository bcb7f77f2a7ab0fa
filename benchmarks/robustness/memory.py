"""Measure the memory of a long training run, whose input size changes at every iteration.

Requires Linux. Exits with 1 if the resident size grows by more than 5% after the first tenth of
the run.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.paths import TINY_MODEL_DIRECTORY
from caffe_lite import TRAIN
from caffe_lite.backends import get_cpu_ops
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.validation import Validation
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.solvers import SolverDefinition

MAX_GROWTH = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--iters", type=int, default=20000)


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    interval = args.iters // 10
    resident_megabytes = []
    input_shapes = set()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = _create_trainer(Path(scratch), snapshot_interval=interval // 2)

        def record_memory() -> bool:
            solver = trainer.solver
            input_shapes.add(solver.net.blobs["data"].shape)
            if solver.iter % interval == 0:
                resident_megabytes.append(_read_resident_megabytes())
                print(f"Iteration {solver.iter}: {resident_megabytes[-1]:.1f} MB", flush=True)
            return True

        trainer.train(args.iters, record_memory)
    growth = max(resident_megabytes) / resident_megabytes[0] - 1
    print(f"{len(input_shapes)} input sizes; at most {growth:.1%} above iteration {interval}")
    return int(growth > MAX_GROWTH)


def _create_trainer(directory: Path, snapshot_interval: int) -> Trainer:
    """Create a Trainer with 97 scales, which validates whenever it writes a snapshot."""
    definition = SolverDefinition.read(TINY_MODEL_DIRECTORY / "solver.prototxt")
    cfg = configure(definition, TRAIN, cfg_file=TINY_MODEL_DIRECTORY / "cfg.yml")
    cfg.update({"TRAIN.SCALES": list(range(64, 161)), "TRAIN.SNAPSHOT_ITERS": snapshot_interval})
    data = directory / "data"
    write_shapes_dataset(data, train_count=200, test_count=10)
    test_net = NetDefinition.read(TINY_MODEL_DIRECTORY / "test.prototxt")
    validation = Validation(open_directory_split(data, "test"), test_net, snapshot_interval)
    dataset = open_directory_split(data, "trainval")
    return Trainer(definition, dataset, cfg, directory, device=get_cpu_ops(), validation=validation)


def _read_resident_megabytes() -> float:
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6
