"""The stream of images, and the timing of a runner over it."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.gpu.jobs import COMMON_SIZES, WARM_UP_RUNS, Job
from benchmarks.runners.base import DetectionRunner, Model, TrainingRunner
from caffe_lite.datasets.dataset import Example
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.imaging.codecs import read_image


def repeat_examples(examples: Sequence[Example], count: int) -> list[Example]:
    """Return `examples` with each repeated `count` times in a row."""
    return [example for example in examples for _ in range(count)]


class Workload:
    """A job's model and images. Set `synchronize` to the device's before timing anything."""

    def __init__(self, job: Job) -> None:
        self.model = Model(job.model_directory, job.weights_path, job.plan.overrides)
        self.dataset = open_directory_split(Path(job.data_directory), "trainval")
        self.images = [read_image(example.image_path) for example in self.dataset.examples]
        by_size = {
            image.shape[:2]: example for image, example in zip(self.images, self.dataset.examples)
        }
        common_examples = [by_size.pop(size) for size in COMMON_SIZES]
        self.size_examples = [*common_examples, *by_size.values()]
        """One example of each size in the stream, starting with the common sizes."""
        self.new_size_examples = open_directory_split(Path(job.data_directory), "test").examples
        """One example of each size outside the stream."""
        self.synchronize: Callable[[], None] = lambda: None

    def measure_seconds(self, function: Callable[[], object]) -> float:
        """Return the time until the device has finished the work of `function`."""
        self.synchronize()
        start_time = time.perf_counter()
        function()
        self.synchronize()
        return time.perf_counter() - start_time

    def time_detection(self, runner: DetectionRunner) -> dict[str, float]:
        """Return the mean "ms", "rois" and "boxes" per image, after warming up at each size."""
        for example in repeat_examples(self.size_examples, WARM_UP_RUNS):
            runner.count_detections(read_image(example.image_path))
        # Counting is a separate pass, since reading a count may wait for the device.
        box_counts = []
        roi_counts = []
        for image in self.images:
            box_counts.append(runner.count_detections(image))
            roi_counts.append(runner.get_roi_count())
        seconds = self.measure_seconds(lambda: list(map(runner.count_detections, self.images)))
        return {
            "ms": 1000 * seconds / len(self.images),
            "rois": statistics.fmean(roi_counts),
            "boxes": statistics.fmean(box_counts),
        }

    def time_training(
        self,
        runner: TrainingRunner,
        later_examples: Sequence[Example] = (),
        after_common_sizes: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        """Return the mean "ms" per image, after a warm-up that gives each size to each pass.

        Args:
            runner: The framework to time.
            later_examples: The images for the iterations that the caller runs afterwards.
            after_common_sizes: A function to call when only COMMON_SIZES have been warmed up.
        """
        iter_size = self.model.iter_size
        iteration_count = len(self.images) // iter_size
        warm_up_examples = repeat_examples(self.size_examples, WARM_UP_RUNS * iter_size)
        timed_examples = self.dataset.examples[: iteration_count * iter_size]
        runner.set_examples([*warm_up_examples, *timed_examples, *later_examples])
        runner.run_iterations(WARM_UP_RUNS * len(COMMON_SIZES))
        after_common_sizes()
        runner.run_iterations(WARM_UP_RUNS * (len(self.size_examples) - len(COMMON_SIZES)))
        seconds = self.measure_seconds(lambda: runner.run_iterations(iteration_count))
        return {"ms": 1000 * seconds / len(timed_examples)}
