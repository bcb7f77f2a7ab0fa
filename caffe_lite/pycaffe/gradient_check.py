"""Comparing a net's backward pass with finite differences of its forward pass."""

import heapq
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.detection.architectures.layer_types import find_builtin_nodes
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TRAIN
from caffe_lite.pycaffe.finite_differences import (
    generate_estimates,
    measure_roughness,
    select_estimate,
)
from caffe_lite.pycaffe.net_objective import NetObjective
from caffe_lite.runtime.graph import Node
from caffe_lite.runtime.net import Net

log = logging.getLogger("caffe_lite")

_ADVICE = "If an input has no gradient by design, as labels and RoIs have none, pass it in `fixed`"
_MAX_LOG_RATIO = 80
"""SoftmaxWithLoss clips probabilities to float32's smallest, whose logarithm is -87."""
_MAX_SEARCHED_SIZE = 100_000
_MAX_UNDECIDED_COUNT = 5
"""After that many undecided elements, a blob's gradient is taken to be below the rounding."""
_JITTERS = 0.01, 0.1
"""The relative distances of the points at which a mismatch is confirmed."""


def check_gradients(
    prototxt: PathLike | NetDefinition,
    inputs: Mapping[str, Any] | None = None,
    *,
    fixed: Mapping[str, Any] | None = None,
    weights: PathLike | None = None,
    step: float = 1e-2,
    tolerance: float = 3e-3,
    samples: int = 25,
) -> dict[str, float]:
    """Compare a net's gradients with finite differences, in phase TRAIN.

    Each input that is not `fixed` is checked, and so is each learnable weight blob.

    Args:
        inputs: The values to check at, by input name. Inputs in neither mapping are random.
        fixed: The values of the inputs that have no gradient, such as labels.
        weights: A caffemodel to load instead of the fillers' values.
        step: The first step of the finite differences.
        tolerance: The largest allowed error, relative to the blob's largest gradient.
        samples: The number of elements of each blob that are checked individually.

    Returns:
        The largest relative error of each checked blob.

    Raises:
        CaffeError: A gradient is wrong, or the net's gradients cannot be checked.
    """
    definition = prototxt if isinstance(prototxt, NetDefinition) else NetDefinition.read(prototxt)
    path = definition.location.path
    message = type(definition.message)()
    message.CopyFrom(definition.message)
    message.force_backward = True
    net = Net(NetDefinition(message, definition.location), TRAIN, weights=weights, seed=0)
    rng = np.random.default_rng(0)
    objective = NetObjective(net, inputs or {}, fixed or {}, rng)
    if not objective.blobs:
        raise CaffeError(
            f"{path}: there is nothing to check: all inputs are fixed and all weights are frozen"
        )
    values = [objective.evaluate() for _ in range(3)]
    if not np.isfinite(values).all():
        raise CaffeError(f"{path}: forward gives NaN or infinity; pass `inputs` in its domain")
    if np.ptp(values) > 1000 * objective.measure_resolution():
        raise CaffeError(
            f"{path}: forward gives different results for equal inputs, so its gradients cannot "
            "be checked. Seed the layer's random numbers at the start of its forward"
        )
    saturated_loss = _find_saturated_loss(net)
    checker = _Checker(objective, step, tolerance, samples, rng)
    results = {label: checker.check_blob(label) for label in objective.blobs}
    if mismatches := [f"  {result.mismatch}" for result in results.values() if result.mismatch]:
        if saturated_loss:
            raise saturated_loss.create_error(
                f"the scores differ by more than {_MAX_LOG_RATIO}, where the loss is clipped, so "
                "its gradient cannot be checked. Pass smaller `inputs` or `weights`"
            )
        raise CaffeError("\n".join([f"{path}: wrong gradients:", *mismatches, _ADVICE]))
    return {label: result.error for label, result in results.items()}


def _find_saturated_loss(net: Net) -> Node | None:
    for node in find_builtin_nodes(net.graph, "SoftmaxWithLoss"):
        if np.ptp(net.blobs[node.bottoms[0].name].data) > _MAX_LOG_RATIO:
            return node
    return None


class _Result(NamedTuple):
    """A relative error, with a description if it is a confirmed mismatch."""

    error: float
    mismatch: str | None = None


class _Point(NamedTuple):
    """The values of all variables, and the flattened gradients that backward gives there."""

    values: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]
    resolution: float


class _Checker:
    """A search for suspect elements by central differences, followed by a precise test of each."""

    def __init__(
        self,
        objective: NetObjective,
        step: float,
        tolerance: float,
        sample_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._objective = objective
        self._step = step
        self._tolerance = tolerance
        self._sample_count = sample_count
        self._rng = rng
        values = {label: objective.get_values(label).copy() for label in objective.blobs}
        self._origin = self._measure_point(values)
        self._nearby_points: dict[float, _Point] = {}

    def check_blob(self, label: str) -> _Result:
        gradient = self._origin.gradients[label]
        if not np.isfinite(gradient).all():
            index = int(np.isfinite(gradient).argmin())
            return _Result(math.inf, self._describe_gradient(label, index, gradient[index]))
        largest_error = 0.0
        undecided_count = 0
        for error, index in self._generate_candidates(label):
            result = (
                _Result(error) if error <= self._tolerance else self._examine_element(label, index)
            )
            if result is None:
                undecided_count += 1
                if undecided_count == _MAX_UNDECIDED_COUNT:
                    log.warning(
                        "%s: rounding or kinks hide the gradient, whose largest magnitude is %.3g, "
                        "so tolerance=%g is not verified",
                        label,
                        _get_scale(gradient),
                        self._tolerance,
                    )
                    break
            elif result.mismatch:
                return result
            else:
                largest_error = max(largest_error, result.error)
        return _Result(largest_error)

    def _generate_candidates(self, label: str) -> Iterator[tuple[float, int]]:
        """Yield (error, index) for sampled elements, then for suspects among the unsampled ones.

        Those are perturbed in groups. The group with the largest error is bisected first.
        """
        size = self._origin.gradients[label].size
        indices = self._rng.permutation(size)
        sampled, unsampled = np.split(indices, [min(self._sample_count, size)])
        errors = [self._measure_error(label, index) for index in sampled[:, None]]
        yield from sorted(zip(errors, sampled.tolist()), reverse=True)
        if size > _MAX_SEARCHED_SIZE:
            return
        suspects: list[tuple[float, list[int]]] = []
        groups = np.array_split(unsampled, self._sample_count)
        for _ in range(4 * self._sample_count):
            for group in filter(len, groups):
                error = self._measure_error(label, group)
                if error > self._tolerance:
                    heapq.heappush(suspects, (-error, group.tolist()))
            if not suspects:
                return
            negated_error, members = heapq.heappop(suspects)
            groups = np.array_split(np.array(members), 2) if len(members) > 1 else []
            if len(members) == 1:
                yield -negated_error, members[0]

    def _measure_error(self, label: str, indices: np.ndarray) -> float:
        """Return the relative error of the derivative along a random direction over `indices`."""
        gradient = self._origin.gradients[label]
        signs = self._rng.choice([-1.0, 1.0], len(indices))
        error = math.inf
        for step in (self._step, self._step / 8):  # The smaller step crosses fewer kinks.
            upper, lower = (
                self._objective.evaluate_at(label, indices, offset * signs)
                for offset in (step, -step)
            )
            difference = abs((upper - lower) / (2 * step) - gradient[indices] @ signs)
            error = min(error, float(difference / _get_scale(gradient)))  # Ignores NaN.
            if error <= self._tolerance:
                break
        return error

    def _examine_element(self, label: str, index: int) -> _Result | None:
        """Return None if kinks or rounding hide the derivative at all points that are tried.

        Exactly at a kink, such as a tie in max pooling, backward may give any one-sided
        derivative. A mismatch therefore counts only if it recurs at a random point nearby.
        """
        at_origin = self._compare_at_point(label, index, self._origin)
        if at_origin and not at_origin.mismatch:
            return at_origin
        for jitter in _JITTERS:
            try:
                with self._move_to_nearby_point(jitter) as point:
                    result = self._compare_at_point(label, index, point)
            except CaffeError:  # That point is outside a layer's domain.
                return at_origin
            if result:
                return at_origin if at_origin and result.mismatch else result
        return None

    def _compare_at_point(self, label: str, index: int, point: _Point) -> _Result | None:
        def evaluate_at(offset: float) -> float:
            return self._objective.evaluate_at(label, np.array([index]), np.array([offset]))

        def differentiate_at(offset: float) -> float:
            return self._objective.differentiate_at(label, index, offset)

        gradient = point.gradients[label]
        actual = float(gradient[index])
        scale = _get_scale(gradient)
        step = self._step * max(1, abs(float(point.values[label].flat[index])))
        estimates = []
        for estimate in generate_estimates(evaluate_at, step, point.resolution):
            error = abs(estimate.derivative - actual) / scale
            if max(error, estimate.error_bound / (3 * scale)) <= self._tolerance:
                return _Result(error)
            estimates.append(estimate)
        best = select_estimate(estimates)
        if best is None:
            return None
        difference = abs(best.derivative - actual)
        margin = difference - self._tolerance * scale - best.error_bound
        # Backward shows its own rounding, and the kinks that are too small for forward to show.
        if margin > 0 and margin > 2 * measure_roughness(differentiate_at, best.step):
            description = self._describe_gradient(label, index, actual)
            mismatch = f"{description}, but finite differences give {best.derivative:.6g}"
            return _Result(difference / scale, mismatch)
        return None

    def _describe_gradient(self, label: str, index: int, value: float) -> str:
        element = tuple(map(int, np.unravel_index(index, self._origin.values[label].shape)))
        return f"{label} at {element}: backward gives {value:.6g}"

    @contextmanager
    def _move_to_nearby_point(self, jitter: float) -> Iterator[_Point]:
        try:
            if jitter not in self._nearby_points:
                values = {
                    label: _add_jitter(original, jitter, self._rng)
                    for label, original in self._origin.values.items()
                }
                self._nearby_points[jitter] = self._measure_point(values)
            self._assign_values(self._nearby_points[jitter].values)
            yield self._nearby_points[jitter]
        finally:
            self._assign_values(self._origin.values)

    def _measure_point(self, values: dict[str, np.ndarray]) -> _Point:
        self._assign_values(values)
        resolution = self._objective.measure_resolution()
        return _Point(values, self._objective.compute_gradients(), resolution)

    def _assign_values(self, values: dict[str, np.ndarray]) -> None:
        for label, array in values.items():
            self._objective.get_values(label)[...] = array


def _get_scale(gradient: np.ndarray) -> float:
    return max(float(abs(gradient).max(initial=0)), 1e-30)


def _add_jitter(values: np.ndarray, jitter: float, rng: np.random.Generator) -> np.ndarray:
    """Scale each value by a random factor near 1. Zeros get a share of the mean magnitude."""
    magnitudes = np.where(values == 0, abs(values).mean() or 1, values)
    return np.asarray(values + magnitudes * rng.uniform(-jitter, jitter, values.shape))
