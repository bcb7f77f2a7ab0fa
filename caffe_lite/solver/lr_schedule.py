"""Learning rate policies."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.errors import format_choices_hint
from caffe_lite.proto.solver_states import PlateauState
from caffe_lite.proto.solvers import SolverDefinition


class _Policy(NamedTuple):
    compute_factor: Callable[[Any, int, int], float]
    """Maps the SolverParameter, the iteration and the step count to a factor on base_lr."""
    positive_fields: tuple[str, ...] = ()
    """The fields that must be above 0."""


def _compute_fixed_factor(settings: Any, iteration: int, step_count: int) -> float:
    return 1.0


def _compute_step_factor(settings: Any, iteration: int, step_count: int) -> float:
    return float(settings.gamma**step_count)


def _compute_exp_factor(settings: Any, iteration: int, step_count: int) -> float:
    return float(settings.gamma**iteration)


def _compute_inv_factor(settings: Any, iteration: int, step_count: int) -> float:
    return float((1 + settings.gamma * iteration) ** -settings.power)


def _compute_poly_factor(settings: Any, iteration: int, step_count: int) -> float:
    return float(max(1 - iteration / settings.max_iter, 0) ** settings.power)


def _compute_sigmoid_factor(settings: Any, iteration: int, step_count: int) -> float:
    return (1 + math.tanh(settings.gamma * (iteration - settings.stepsize) / 2)) / 2


def _compute_cosine_factor(settings: Any, iteration: int, step_count: int) -> float:
    """Decay from 1 at the end of the warm-up to 0 at `max_iter`."""
    progress = (iteration - settings.warmup_iter) / max(settings.max_iter - settings.warmup_iter, 1)
    return (1 + math.cos(math.pi * min(max(progress, 0), 1))) / 2


_POLICIES = {
    "fixed": _Policy(_compute_fixed_factor),
    "step": _Policy(_compute_step_factor, ("stepsize", "gamma")),
    "multistep": _Policy(_compute_step_factor),
    "exp": _Policy(_compute_exp_factor, ("gamma",)),
    "inv": _Policy(_compute_inv_factor, ("gamma",)),
    "poly": _Policy(_compute_poly_factor, ("max_iter",)),
    "sigmoid": _Policy(_compute_sigmoid_factor),
    "cosine": _Policy(_compute_cosine_factor, ("max_iter",)),
    "plateau": _Policy(_compute_step_factor, ("gamma",)),
}


def check_lr_policy(definition: SolverDefinition) -> None:
    """Raise an error if the file's lr_policy is unknown or lacks a field that it needs."""
    settings = definition.message
    policy = settings.lr_policy
    if policy not in _POLICIES:
        message = f"unknown lr_policy '{policy}'." if policy else "lr_policy is missing."
        raise definition.make_error("lr_policy", message + format_choices_hint(policy, _POLICIES))
    positive_fields = _POLICIES[policy].positive_fields
    if settings.stepvalue and not positive_fields:
        positive_fields = ("gamma",)
    for name in positive_fields:
        if not getattr(settings, name) > 0:
            field = name if settings.HasField(name) else "lr_policy"
            raise definition.make_error(field, f"lr_policy '{policy}' needs a {name} above 0")
    if policy == "plateau" and min(settings.plateau_winsize, default=0) < 1:
        message = "lr_policy 'plateau' needs a plateau_winsize above 0"
        raise definition.make_error("lr_policy", message)


class Plateau:
    """PVANet's policy: the rate steps down when a window passes without a new minimum loss."""

    def __init__(self, window_sizes: Sequence[int]) -> None:
        self.window_sizes = window_sizes
        self.step_count = 0
        self.state = PlateauState()

    def record_loss(self, iteration: int, smoothed_loss: float) -> None:
        """Take an iteration's loss into account, and step down if the window has passed."""
        loss = float(np.float32(smoothed_loss))  # A solver state stores it as float32.
        if loss < self.state.minimum_loss:
            self.state.minimum_loss = loss
            self.state.iter_last_event = iteration
        if self.may_step(iteration):
            self.step_count += 1
            self.state.iter_last_event = iteration

    def may_step(self, iteration: int) -> bool:
        """Return whether the window has passed. Until then, no loss can change the rate."""
        if self.step_count >= len(self.window_sizes):
            return False
        return iteration - self.state.iter_last_event >= self.window_sizes[self.step_count]


class LearningRateSchedule:
    """The learning rate of each iteration, for a solver file that has passed `check_lr_policy`."""

    def __init__(self, definition: SolverDefinition) -> None:
        self._definition = definition
        settings = definition.message
        is_plateau = settings.lr_policy == "plateau"
        self.plateau = Plateau(settings.plateau_winsize) if is_plateau else None

    def count_steps(self, iteration: int) -> int:
        """Return how often the rate has been multiplied by gamma: Caffe's `current_step`."""
        settings = self._definition.message
        if self.plateau:
            return self.plateau.step_count
        if settings.lr_policy == "step":
            return int(iteration // settings.stepsize)
        return sum(iteration >= boundary for boundary in settings.stepvalue)

    def get_learning_rate(self, iteration: int) -> float:
        """Return base_lr times the linear warm-up's factor and the policy's factor."""
        settings = self._definition.message
        warmup_factor = min((iteration + 1) / max(settings.warmup_iter, 1), 1)
        policy = _POLICIES[settings.lr_policy]
        try:
            policy_factor = policy.compute_factor(settings, iteration, self.count_steps(iteration))
        except ArithmeticError:
            message = (
                f"at iteration {iteration} the learning rate is infinite; check gamma and power"
            )
            raise self._definition.make_error("lr_policy", message) from None
        return float(settings.base_lr * warmup_factor * policy_factor)
