"""The worker that measures each variant of torchvision with one net and precision."""

import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torchvision

from benchmarks.gpu.jobs import TORCHVISION_VARIANTS, Job
from benchmarks.gpu.workload import Workload, repeat_examples
from benchmarks.processes import wait_for_start_signal
from benchmarks.runners.torchvision_runners import TorchvisionDetection, TorchvisionTraining
from caffe_lite.datasets.dataset import Example
from caffe_lite.imaging.codecs import read_image

Runner = TorchvisionDetection | TorchvisionTraining

_COMPILE_MARGIN_SECONDS = 30
"""The compilation of a backward pass cannot be interrupted, so the timeout comes this early."""


class _CompileTimeout(BaseException):
    """A timeout that is no Exception, because torch.compile would catch that."""


@contextmanager
def _log_errors() -> Iterator[None]:
    """Print and suppress an error. The table then reports that the variant did not finish."""
    try:
        yield
    except (Exception, _CompileTimeout):
        traceback.print_exc()


@contextmanager
def _limit_time(seconds: float) -> Iterator[None]:
    def raise_timeout(signal_number: int, frame: object) -> None:
        raise _CompileTimeout

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _warm_up(runner: Runner, workload: Workload, examples: list[Example]) -> None:
    if isinstance(runner, TorchvisionTraining):
        runner.set_examples(repeat_examples(examples, workload.model.iter_size))
        runner.run_iterations(len(examples))
    else:
        for example in examples:
            runner.count_detections(read_image(example.image_path))


def _compile_runners(job: Job, workload: Workload, runners: dict[str, Runner]) -> list[str]:
    """Run torch.compile within the time limit, and return the tasks for which it succeeded."""
    torch.compiler.config.recompile_limit = 64  # All Stages count against one function's limit.
    remaining_seconds = job.ready_deadline - time.monotonic() - _COMPILE_MARGIN_SECONDS
    compiled_tasks = []
    with _log_errors(), _limit_time(max(min(job.plan.compile_seconds, remaining_seconds), 1)):
        for task, runner in runners.items():
            with _log_errors():
                runner.set_variant("compiled")
                # Other processes still share the GPU. With sizes outside the stream, cuDNN's plans
                # for the timed sizes are chosen later.
                _warm_up(runner, workload, workload.new_size_examples[:4])
                compiled_tasks.append(task)
    workload.synchronize()
    return compiled_tasks


def _measure_runner(job: Job, workload: Workload, runner: Runner) -> dict[str, float]:
    # torch keeps the plans that it has benchmarked after the flag is cleared.
    torch.backends.cudnn.benchmark = True
    _warm_up(runner, workload, workload.size_examples[: job.tuned_size_count])
    torch.backends.cudnn.benchmark = False
    if isinstance(runner, TorchvisionTraining):
        return workload.time_training(runner)
    return workload.time_detection(runner)


def main(job: Job) -> None:
    """Build and compile the models, wait for exclusive use of the GPU, and measure."""
    device = "cpu" if job.is_dry_run else "cuda"
    workload = Workload(job)
    workload.synchronize = torch.get_device_module(device).synchronize
    runners: dict[str, Runner] = {
        "detect": TorchvisionDetection(workload.model, device, job.precision),
        "train": TorchvisionTraining(
            workload.model, workload.dataset.classes, device, job.precision
        ),
    }
    versions = f"torch {torch.__version__}, torchvision {torchvision.__version__}"
    job.record_result("versions", versions)
    runs = [
        (task, variant)
        for task, variants in TORCHVISION_VARIANTS.items()
        for variant in variants
        if variant != "compiled"
    ]
    runs += [(task, "compiled") for task in _compile_runners(job, workload, runners)]
    job.record_result("ready", True)

    wait_for_start_signal()
    for task, variant in runs:
        with _log_errors():
            runners[task].set_variant(variant)
            job.record_result(f"{task} {variant}", _measure_runner(job, workload, runners[task]))


if __name__ == "__main__":
    main(Job.parse_command_line())
