"""Derivatives, with error bounds, of a function that has kinks and is computed in float32."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

Function = Callable[[float], float]
"""Maps an offset from the point of interest to a value, which is NaN outside the domain."""

_OFFSETS = np.linspace(-1, 1, 9)
_DEGREE = 3
_RESIDUAL_FACTOR = 10
"""The error bound of a fit, in standard deviations of its residuals."""
_NOISE_RATIO = 4
"""Residuals above this multiple of the smallest step's indicate a kink."""
_STEP_FACTORS = (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2048, 4, 16, 64)
"""Smaller steps exclude a kink, and larger ones reduce the effect of rounding."""


class Estimate(NamedTuple):
    """A derivative that was fitted over the offsets from `-step` to `step`."""

    derivative: float
    error_bound: float
    step: float
    noise: float | None
    """The residuals' standard deviation, or None if the step is too small to change the value."""


def generate_estimates(function: Function, step: float, resolution: float) -> Iterator[Estimate]:
    """Yield the derivative at offset 0 from a cubic fit, for each of several multiples of `step`.

    Kinks and rounding both leave residuals, which give the error bound. `resolution` is the
    smallest change that the function's value can show.
    """
    for factor in _STEP_FACTORS:
        radius = step * factor
        values = np.array([function(radius * offset) for offset in _OFFSETS])
        if not np.isfinite(values).all():
            continue
        is_resolved = factor >= 1 or len(set(values)) > _DEGREE + 1
        values -= values.mean()
        coefficients = np.polyfit(_OFFSETS, values, _DEGREE)
        residuals = values - np.polyval(coefficients, _OFFSETS)
        std = math.sqrt(residuals @ residuals / (len(values) - _DEGREE - 1))
        error_bound = (_RESIDUAL_FACTOR * std + 2 * resolution) / radius
        noise = max(std, resolution) if is_resolved else None
        yield Estimate(float(coefficients[-2]) / radius, error_bound, radius, noise)


def measure_roughness(function: Function, step: float) -> float:
    """Return the function's largest distance from a parabola, within `step` of offset 0."""
    values = np.array([function(step * offset) for offset in _OFFSETS])
    parabola = np.polyval(np.polyfit(_OFFSETS, values, 2), _OFFSETS)
    return float(abs(values - parabola).max())


def select_estimate(estimates: list[Estimate]) -> Estimate | None:
    """Return the most precise estimate among the steps over which the function is smooth.

    The smallest step's residuals are taken to be rounding. Clearly larger ones show a kink, which
    biases the estimate of that step and of every larger one.
    """
    smooth: list[Estimate] = []
    max_noise = math.inf
    for estimate in sorted(estimates, key=lambda estimate: estimate.step):
        if estimate.noise is None:
            continue
        if estimate.noise > max_noise:
            break
        if not smooth:
            max_noise = _NOISE_RATIO * estimate.noise
        smooth.append(estimate)
    return min(smooth, key=lambda estimate: estimate.error_bound, default=None)
