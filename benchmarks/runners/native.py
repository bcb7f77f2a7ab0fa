"""The runners for caffe_lite itself."""

import tempfile
from collections.abc import Sequence

import numpy as np

from benchmarks.runners.base import Model
from caffe_lite.backends.ops import Ops
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training.data_loader import Sample


class NativeDetection:
    """A `DetectionRunner` over a Detector."""

    def __init__(self, model: Model, device: Ops) -> None:
        self.detector = Detector(model.test_net_path, model.weights, model.cfg, device=device)

    def count_detections(self, image: np.ndarray) -> int:
        return len(self.detector.detect(image))

    def get_roi_count(self) -> int:
        return self.detector.net.blobs["rois"].num


class NativeTraining:
    """A `TrainingRunner` over a Trainer's solver. Call `set_examples` once, before training."""

    def __init__(self, model: Model, dataset: Dataset, device: Ops) -> None:
        with tempfile.TemporaryDirectory() as unused_output:
            trainer = Trainer(
                model.solver,
                dataset,
                model.cfg,
                unused_output,
                model.weights,
                device=device,
                classes=dataset.classes,
            )
        self.solver = trainer.solver
        self._data_loader = trainer.data_loader

    def set_examples(self, examples: Sequence[Example]) -> None:
        get_shuffled_sample = self._data_loader.get_sample

        def get_ordered_sample(index: int) -> Sample:
            return get_shuffled_sample(index)._replace(example=examples[index % len(examples)])

        self._data_loader.get_sample = get_ordered_sample  # type: ignore[method-assign]

    def run_iterations(self, iteration_count: int) -> None:
        self.solver.step(iteration_count)
