"""The model that all frameworks are given, and the interfaces through which they are timed."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from caffe_lite.datasets.dataset import Example
from caffe_lite.detection.recipe import configure
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import read_weights

_LEARNING_RATE = 1e-7
"""The work is the same at any rate. At this one, the weights stay as they were trained."""


class Model:
    """A directory with solver.prototxt and test.prototxt, trained weights, and --set overrides."""

    def __init__(
        self, directory: str | Path, weights_path: str | Path, overrides: Sequence[str] = ()
    ) -> None:
        self.test_net_path = Path(directory, "test.prototxt")
        self.solver = SolverDefinition.read(Path(directory, "solver.prototxt"))
        self.solver.message.base_lr = _LEARNING_RATE
        self.solver.message.snapshot = 0
        self.iter_size: int = self.solver.message.iter_size
        weights = read_weights(weights_path)
        # Without class names, a Detector searches all of the net's classes, like torchvision.
        self.weights = replace(weights, info=replace(weights.info, classes=[]))
        self.cfg = configure(self.solver, TRAIN, weights, overrides=overrides)
        # The torchvision model has one scale and no color jitter.
        self.cfg.TRAIN.SCALES = (statistics.median_high(self.cfg.TRAIN.SCALES),)
        self.cfg.TRAIN.COLOR_JITTER = 0


class DetectionRunner(Protocol):
    """A framework's inference."""

    def count_detections(self, image: np.ndarray) -> int:
        """Go from an (H, W, 3) uint8 image to final boxes on the host, and return their number."""

    def get_roi_count(self) -> int:
        """Return the number of RoIs in the last image. This may wait for the device."""


class TrainingRunner(Protocol):
    """A framework's training, from JPEG files to updated weights."""

    def set_examples(self, examples: Sequence[Example]) -> None:
        """Make the following iterations cycle through `examples` in order."""

    def run_iterations(self, iteration_count: int) -> None:
        """Run iterations of `iter_size` images each."""
