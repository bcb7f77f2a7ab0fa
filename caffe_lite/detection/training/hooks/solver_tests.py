"""The hook that runs a solver's test nets."""

from caffe_lite.detection.training.hooks.base import Hook, LoopState


class SolverTestHook(Hook):
    """A hook that runs the test nets every `test_interval` iterations, as Caffe does."""

    def __init__(self) -> None:
        self._tested_iteration: int | None = None

    def before_step(self, loop: LoopState) -> None:
        self._test_if_due(loop)  # `test_initialization` asks for a test at iteration 0.

    def after_step(self, loop: LoopState) -> None:
        self._test_if_due(loop)

    def after_training(self, loop: LoopState) -> None:
        if loop.is_complete:
            self._test_if_due(loop)

    def _test_if_due(self, loop: LoopState) -> None:
        if self._tested_iteration != loop.solver.iter:
            self._tested_iteration = loop.solver.iter
            loop.solver.test_if_due()
