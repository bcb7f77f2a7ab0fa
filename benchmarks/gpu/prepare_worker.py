"""The worker that generates the images, and trains a net on them unless it has weights."""

import logging
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.jobs import Job
from caffe_lite.backends import get_cpu_ops, get_gpu_ops
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.trainer import Trainer
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition


def _train_weights(job: Job) -> None:
    """Random weights would not do, because the time of NMS depends on the scores."""
    definition = SolverDefinition.read(f"{job.model_directory}/solver.prototxt")
    definition.message.clip_gradients = 10  # The solver's learning rate assumes ImageNet weights.
    cfg = configure(definition.net, TRAIN, overrides=job.plan.overrides)
    dataset = open_directory_split(Path(job.data_directory), "trainval")
    device = get_cpu_ops() if job.is_dry_run else get_gpu_ops(0, job.precision)
    with tempfile.TemporaryDirectory(dir=Path(job.weights_path).parent) as output_directory:
        trainer = Trainer(definition, dataset, cfg, output_directory, init="msra", device=device)
        deadline = time.monotonic() + job.plan.training_seconds
        snapshots = trainer.train(job.plan.training_iterations, lambda: time.monotonic() < deadline)
        snapshots[-1].rename(job.weights_path)
    solver = trainer.solver
    job.record_result("trained", f"{solver.iter} iterations, loss {solver.smoothed_loss:.2f}")


def main(job: Job) -> None:
    """Write the stream as the trainval split and the new sizes as the test split, and train."""
    logging.getLogger("caffe_lite").setLevel(logging.INFO)
    stream_sizes, new_sizes = job.plan.generate_sizes()
    write_shapes_dataset(
        Path(job.data_directory), len(stream_sizes), len(new_sizes), sizes=stream_sizes + new_sizes
    )
    if not Path(job.weights_path).exists():
        _train_weights(job)


if __name__ == "__main__":
    main(Job.parse_command_line())
