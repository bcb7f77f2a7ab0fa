"""The hook that fits a schedule to a deadline."""

from types import SimpleNamespace

import pytest

from caffe_lite.detection.training.hooks import time_budget
from caffe_lite.detection.training.hooks.base import LoopState


@pytest.mark.parametrize(
    ("reserved_iterations", "expected_end_time"), [(0, 100), (100, 92), (10**6, 54)]
)
def test_time_budget_hook_ends_on_time_although_the_machine_slows(
    monkeypatch, reserved_iterations, expected_end_time
):
    clock = SimpleNamespace(now=8.0)  # The first iteration has compiled the kernels.
    monkeypatch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    solver = SimpleNamespace(iter=0, param=SimpleNamespace(max_iter=50, warmup_iter=100))
    hook = time_budget.TimeBudgetHook(solver, 100, reserved_iterations)
    loop = LoopState(solver)
    while not loop.is_complete:
        clock.now += 0.05 if clock.now < 30 else 0.1
        solver.iter += 1
        hook.after_step(loop)
    assert clock.now == pytest.approx(expected_end_time, abs=1)
