"""The interface between the training loop and its hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from caffe_lite.solver.solver import Solver


@dataclass(frozen=True)
class LoopState:
    """The progress of one call of `Trainer.train`."""

    solver: Solver
    requested_end: int | None = None
    """The iteration to stop at. None follows the solver's `max_iter`, which a hook may change."""

    @property
    def end_iteration(self) -> int:
        return int(self.solver.param.max_iter if self.requested_end is None else self.requested_end)

    @property
    def remaining_iterations(self) -> int:
        return max(self.end_iteration - self.solver.iter, 0)

    @property
    def is_complete(self) -> bool:
        return self.remaining_iterations == 0


class Hook:
    """Work that accompanies the training loop. Each method does nothing unless it is overridden.

    A trainer's hooks nest around the loop, with the first one innermost: `wrap_loop` and
    `before_step` are called from the last hook to the first, and the other methods from the first
    to the last. Every rank makes the same calls, so a hook may use `ranks.world`.
    """

    def wrap_loop(self, loop: LoopState) -> AbstractContextManager[object]:
        """Return a context that encloses the loop, and so sees its exceptions."""
        return nullcontext()

    def before_step(self, loop: LoopState) -> None:
        """Run before each iteration."""

    def after_step(self, loop: LoopState) -> None:
        """Run after each iteration, which `loop.solver.iter` already counts."""

    def should_stop(self) -> bool:
        """Return whether to end the loop after this iteration. One rank can stop all ranks."""
        return False

    def after_training(self, loop: LoopState) -> None:
        """Run once the loop has completed or was stopped, but not after an exception."""


class StopConditionHook(Hook):
    """A hook that calls `should_continue` after each iteration, and stops on False."""

    def __init__(self, should_continue: Callable[[], bool]) -> None:
        self._should_continue = should_continue

    def should_stop(self) -> bool:
        return not self._should_continue()
