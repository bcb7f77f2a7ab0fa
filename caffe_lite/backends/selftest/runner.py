"""The execution of a self-test case on seeded inputs, and the comparison of its results."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.backends.device import FLOAT32, Array, NotCapturableError
from caffe_lite.backends.ops import Ops
from caffe_lite.backends.weight_cache import WeightCache

TOLERANCES = {"fp32": 5e-5, "tf32": 2e-3, "bf16": 1e-2}
"""The allowed error, relative to an array's largest value. Integers and flags must be equal."""

Computation = Callable[[], list[Array]]
"""A function that calls device operations and returns their results."""
Case = Callable[["KernelCheck"], Computation]
"""A function that declares its inputs through a KernelCheck, and returns the computation."""
InputGenerator = Callable[[np.random.Generator], Any]

_CAPTURE_SEED = 0
_COMPARISON_SEED = 1


class ProblemSize(NamedTuple):
    """The dimensions from which a case derives its shapes. `height` and `width` are in cells."""

    batch_size: int
    height: int
    width: int
    channel_count: int
    roi_count: int
    box_count: int


def get_case_name(case: Case) -> str:
    """Return the name of `case` for messages, such as "roi align" for `prepare_roi_align`."""
    return case.__name__.removeprefix("prepare_").replace("_", " ")


class KernelCheck:
    """One case on one device.

    `precision` is that of the device under test, also when `ops` is the reference device.
    """

    def __init__(self, case: Case, ops: Ops, size: ProblemSize, precision: str) -> None:
        self.ops = ops
        self.size = size
        self.precision = precision
        self._case = case
        self._inputs: list[tuple[Array, InputGenerator]] = []
        self._weight_caches: list[WeightCache] = []
        self._weight_versions = itertools.count()

    # Arrays for a case

    def make_input(self, generate: InputGenerator, dtype: Any = FLOAT32) -> Array:
        """Return a device array that `generate` fills before each run."""
        array = self.ops.empty(np.shape(generate(np.random.default_rng(0))), dtype)
        self._inputs.append((array, generate))
        return array

    def make_normal(self, *shape: int, dtype: Any = FLOAT32) -> Array:
        """Return a normal input that is exact in `precision`, so that devices agree on maxima."""
        mantissa_mask = np.uint32(0xFFFFFFFF if self.precision == "fp32" else 0xFFFF0000)

        def generate_values(rng: np.random.Generator) -> np.ndarray:
            bits = rng.standard_normal(shape, np.float32).view(np.uint32)
            return (bits & mantissa_mask).view(FLOAT32)

        return self.make_input(generate_values, dtype)

    def make_activation(self, *shape: int) -> Array:
        """Return a normal input in the device's `compute_dtype`."""
        return self.make_normal(*shape, dtype=self.ops.compute_dtype)

    def make_feature_map(self, channel_count: int | None = None) -> Array:
        """Return an (N, H, W, C) activation, by default with the size's channel count."""
        batch_size, height, width, default_channel_count = self.size[:4]
        return self.make_activation(
            batch_size, height, width, channel_count or default_channel_count
        )

    def make_weights(self, *shape: int) -> WeightCache:
        """Return normal weights, whose derived arrays become stale before each run."""
        cache = WeightCache(self.ops)
        cache.weights = self.make_normal(*shape)
        self._weight_caches.append(cache)
        return cache

    def make_count(self, max_count: int) -> Array:
        """Return a (1,) int32 input between three quarters of `max_count` and all of it."""
        min_count = max_count - max_count // 4
        return self.make_input(lambda rng: rng.integers(min_count, max_count + 1, 1), np.int32)

    def make_rng_key(self) -> Array:
        """Return a (1,) uint64 input."""
        return self.make_input(lambda rng: rng.integers(2**63, size=1), np.uint64)

    def make_output(self, *shape: int) -> Array:
        """Return an uninitialized array in the device's `compute_dtype`."""
        return self.ops.empty(shape, self.ops.compute_dtype)

    # Execution

    def run_eagerly(self) -> list[np.ndarray]:
        """Run the case and return its results on the host, as float32 or int64."""
        with self.ops.activate():
            compute = self._case(self)
            self._fill_inputs(_COMPARISON_SEED)
            return self._download_results(compute())

    def run_replayed(self) -> list[np.ndarray]:
        """Return the same as `run_eagerly`, from a graph that was captured on different inputs."""
        with self.ops.activate():
            compute = self._case(self)
            self._fill_inputs(_CAPTURE_SEED)
            compute()  # Allocate the workspaces and build the plans, which a capture cannot do.
            results: list[Array] = []
            self._fill_inputs(_CAPTURE_SEED)
            replay = self.ops.capture(lambda: results.extend(compute()))
            replay()
            self._fill_inputs(_COMPARISON_SEED)
            replay()
            return self._download_results(results)

    def describe_mismatch(self, expected: list[np.ndarray], replay: bool) -> str | None:
        """Run the case, and describe its error or its first wrong result. Return None if it passes.

        Raises:
            NotCapturableError: `replay` is set, and the case cannot be captured.
        """
        try:
            results = self.run_replayed() if replay else self.run_eagerly()
        except (NotCapturableError, MemoryError):
            raise
        except Exception as error:  # A GPU library may raise any type.
            return f"{type(error).__name__}: {error}".split("\n")[0]
        for index, (actual, reference) in enumerate(zip(results, expected, strict=True)):
            tolerance = self._get_tolerance(reference)
            is_wrong = ~np.isclose(actual, reference, rtol=0, atol=tolerance, equal_nan=True)
            if is_wrong.any():
                return (
                    f"result {index} has {is_wrong.sum()} wrong values of {is_wrong.size}, such as "
                    f"{actual[is_wrong][0]:g} instead of {reference[is_wrong][0]:g}"
                )
        return None

    def _get_tolerance(self, reference: np.ndarray) -> float:
        if reference.dtype != FLOAT32:
            return 0
        return TOLERANCES[self.precision] * np.abs(reference[np.isfinite(reference)]).max(initial=0)

    def _fill_inputs(self, seed: int) -> None:
        for index, (array, generate) in enumerate(self._inputs):
            self.ops.upload(np.asarray(generate(np.random.default_rng([seed, index]))), array)
        for cache in self._weight_caches:
            cache.set_weights(cache.weights, next(self._weight_versions))

    def _download_results(self, arrays: list[Array]) -> list[np.ndarray]:
        results = [self.ops.download(array) for array in arrays]
        return [
            result.astype(np.int64 if result.dtype.kind in "biu" else FLOAT32) for result in results
        ]
