"""The worker that measures caffe_lite with one net and precision. It never imports torch."""

import statistics
from functools import partial

from benchmarks.gpu.jobs import WARM_UP_RUNS, Job
from benchmarks.gpu.workload import Workload, repeat_examples
from benchmarks.processes import wait_for_start_signal
from benchmarks.runners.native import NativeDetection, NativeTraining
from caffe_lite.backends import get_cpu_ops, get_gpu_ops
from caffe_lite.backends.ops import Ops
from caffe_lite.imaging.codecs import read_image


def _summarize_new_sizes(seconds: list[float], baseline_ms: float = 0) -> dict[str, float]:
    """Summarize the times of WARM_UP_RUNS consecutive runs at each size, less `baseline_ms`."""
    milliseconds = [1000 * value - baseline_ms for value in seconds]
    return {
        "first": statistics.fmean(milliseconds[0::WARM_UP_RUNS]),
        "second": statistics.fmean(milliseconds[1::WARM_UP_RUNS]),
        "worst": max(milliseconds),
    }


def _measure_training(job: Job, workload: Workload, device: Ops) -> None:
    iter_size = workload.model.iter_size
    new_examples = workload.new_size_examples[::2]
    runner = NativeTraining(workload.model, workload.dataset, device)
    memory = {"size_count": len(workload.size_examples) + len(new_examples)}

    def record_memory(key: str) -> None:
        device.synchronize()
        memory[key] = device.get_used_memory()

    steady_state = workload.time_training(
        runner,
        later_examples=repeat_examples(new_examples, WARM_UP_RUNS * iter_size),
        after_common_sizes=partial(record_memory, "common"),
    )
    job.record_result("train", steady_state)
    seconds = [
        workload.measure_seconds(partial(runner.run_iterations, 1))
        for _ in range(len(new_examples) * WARM_UP_RUNS)
    ]
    # All of an iteration's time beyond the steady state is attributed to one of its images.
    baseline_ms = steady_state["ms"] * (iter_size - 1)
    job.record_result("train new sizes", _summarize_new_sizes(seconds, baseline_ms))
    record_memory("all")
    job.record_result("memory", memory)


def _measure_detection(job: Job, workload: Workload, device: Ops) -> None:
    runner = NativeDetection(workload.model, device)
    job.record_result("detect", workload.time_detection(runner))
    # Training has already created cuDNN plans for the even ones.
    new_examples = repeat_examples(workload.new_size_examples[1::2], WARM_UP_RUNS)
    seconds = [
        workload.measure_seconds(partial(runner.count_detections, read_image(example.image_path)))
        for example in new_examples
    ]
    job.record_result("detect new sizes", _summarize_new_sizes(seconds))


def main(job: Job) -> None:
    """Load the workload, wait for exclusive use of the GPU, and measure."""
    workload = Workload(job)
    job.record_result("ready", True)
    wait_for_start_signal()
    device = get_cpu_ops() if job.is_dry_run else get_gpu_ops(0, job.precision)
    workload.synchronize = device.synchronize
    job.record_result("device", device.name)
    _measure_training(job, workload, device)  # It goes first, so its memory includes no detector.
    _measure_detection(job, workload, device)


if __name__ == "__main__":
    main(Job.parse_command_line())
