"""The hook that fits a learning rate schedule to a deadline."""

import time

from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.ranks import world
from caffe_lite.solver.solver import Solver

_UNTIMED_ITERATIONS = 3
"""The first iterations compile kernels and allocate memory, so they do not predict the speed."""
_MAX_INT32 = 2**31 - 1


class TimeBudgetHook(Hook):
    """A hook that moves the solver's `max_iter` to the iteration at which the time runs out.

    A schedule that ends at `max_iter` then ends on time, even if the machine's speed drifts.

    Args:
        solver: The solver whose `max_iter` and `warmup_iter` are changed.
        deadline: A time on the clock of `time.monotonic`.
        reserved_iterations: The cost of the work that follows training, in iterations. That work
            gets at most half of the time.
    """

    def __init__(self, solver: Solver, deadline: float, reserved_iterations: float) -> None:
        self._deadline = deadline
        self._reserved_iterations = reserved_iterations
        self._start_iteration = solver.iter + _UNTIMED_ITERATIONS
        self._start_time = 0.0
        self._max_warmup_iterations = solver.param.warmup_iter
        solver.param.max_iter = max(solver.param.max_iter, self._start_iteration + 2)

    def after_step(self, loop: LoopState) -> None:
        solver = loop.solver
        now = time.monotonic()
        if solver.iter <= self._start_iteration:
            self._start_time = now
            return
        speed = (solver.iter - self._start_iteration) / max(now - self._start_time, 1e-9)
        iteration_budget = solver.iter + (self._deadline - now) * speed
        end_iteration = iteration_budget - min(self._reserved_iterations, iteration_budget / 2)
        end_iteration = min(max(end_iteration, solver.iter), _MAX_INT32)
        solver.param.max_iter = world.gather(int(end_iteration))[0]
        solver.param.warmup_iter = min(self._max_warmup_iterations, solver.param.max_iter // 4)
