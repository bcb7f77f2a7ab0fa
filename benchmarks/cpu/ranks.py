"""Compare the training speed of several single-threaded MPI ranks with that of one such rank.

The two configurations alternate, on the same images. Exits with 1 if the target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.processes import make_environment, make_module_command
from caffe_lite import TRAIN, ranks
from caffe_lite.backends import get_cpu_ops
from caffe_lite.cli.launching import find_mpiexec
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.trainer import Trainer
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import read_weights

TARGET_EFFICIENCY = 0.85
"""The required speedup divided by the number of ranks."""
_WARM_UP_IMAGES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--solver", required=True)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--imdb", required=True)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--iters", type=int, default=30, help="timed iterations with all ranks")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark or one of its worker processes, and return the exit status."""
    if args.worker:
        with ranks.joined():
            images_per_second = _measure_throughput(args)
        if ranks.world.is_main:
            print(images_per_second)
        return 0
    mpiexec = find_mpiexec()
    if mpiexec is None:
        sys.exit("mpiexec was not found; install caffe_lite with its mpi extra")
    speedups = []
    for _ in range(args.rounds):
        serial = _run_workers(launcher=[])
        parallel = _run_workers(launcher=[mpiexec, "-n", str(args.ranks)])
        speedups.append(parallel / serial)
        print(f"1 rank: {serial:.2f} images/s; {args.ranks}: {parallel:.2f}; {speedups[-1]:.2f}x")
    speedup = statistics.median(speedups)
    target = TARGET_EFFICIENCY * args.ranks
    print(f"Median {speedup:.2f}x; the target is {target:.2f}x")
    return int(speedup < target)


def _run_workers(launcher: list[str]) -> float:
    command = [*launcher, *make_module_command("benchmarks", *sys.argv[1:], "--worker")]
    output = subprocess.check_output(command, env=make_environment(OMP_NUM_THREADS="1"))
    return float(output.split()[-1])


def _measure_throughput(args: argparse.Namespace) -> float:
    """Return the images per second of the Trainer's own loop, including its hooks."""
    definition = SolverDefinition.read(args.solver)
    weights = read_weights(args.weights)
    cfg = configure(definition, TRAIN, weights, overrides=args.set)
    dataset = open_imdb(args.imdb, cfg.DATA_DIR)
    warm_up_count = max(_WARM_UP_IMAGES // ranks.world.size, 1)
    timed_count = args.iters * args.ranks // ranks.world.size
    end_times = []

    def record_end_time() -> bool:
        end_times.append(time.perf_counter())
        return True

    with tempfile.TemporaryDirectory() as output_directory:
        trainer = Trainer(definition, dataset, cfg, output_directory, weights, device=get_cpu_ops())
        trainer.train(warm_up_count + timed_count, record_end_time)
    images_per_iteration = trainer.solver.passes_per_iteration * trainer.data_loader.images_per_pass
    return timed_count * images_per_iteration / (end_times[-1] - end_times[warm_up_count - 1])
