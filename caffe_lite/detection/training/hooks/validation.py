"""The hook that validates the net, and keeps the weights that score highest."""

import logging
import zlib

from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.detection.training.hooks.best_weights import BestWeights
from caffe_lite.detection.training.hooks.metrics import MetricsHook
from caffe_lite.detection.training.run_record import compute_data_checksum
from caffe_lite.detection.training.snapshot_files import get_folded_weights
from caffe_lite.detection.validation import Validator
from caffe_lite.evaluation.evaluator import Evaluation
from caffe_lite.evaluation.metrics_log import MetricsRow
from caffe_lite.proto.weights import Weights
from caffe_lite.ranks import world
from caffe_lite.solver.solver import Solver

log = logging.getLogger("caffe_lite")


class ValidationHook(Hook):
    """A hook that validates at intervals and at the end, and keeps the best weights."""

    def __init__(
        self, validator: Validator, metrics: MetricsHook, best_weights: BestWeights
    ) -> None:
        self.validator = validator
        self.evaluation: Evaluation | None = None
        """The latest evaluation of a detector."""
        self._metrics = metrics
        self._best_weights = best_weights
        self._validated_iteration: int | None = None

    def after_step(self, loop: LoopState) -> None:
        # The last validation precedes the last snapshot, so that the solver state records it.
        if loop.is_complete or loop.solver.iter % self.validator.interval == 0:
            self._validate_weights(loop.solver)

    def after_training(self, loop: LoopState) -> None:
        if loop.is_complete:
            self._validate_weights(loop.solver)

    def _validate_weights(self, solver: Solver) -> None:
        """Score the current weights, unless this iteration has been validated."""
        if self._validated_iteration == solver.iter:
            return
        solver.check_weights()
        weights = get_folded_weights(solver.net)
        result = self.validator.evaluate(weights)
        self.evaluation = result.evaluation
        self._validated_iteration = solver.iter

        checksums = world.run_on_main_rank(lambda: self._update_best_weights(result.row, weights))
        self._metrics.add_row(result.row | checksums)
        suffix = f", kept in {self._best_weights.path}" if checksums else ""
        log.info("Iteration %d, validation %s%s", solver.iter, result.summary, suffix)

    def _update_best_weights(self, row: MetricsRow, weights: Weights) -> MetricsRow:
        dataset = self.validator.dataset
        checksum = zlib.crc32(str(dataset.metric).encode(), compute_data_checksum(dataset.examples))
        return self._best_weights.update(row, weights, checksum)
