"""Grouping of a stream of images into batches of equal input size, in bounded memory."""

import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeVar

from caffe_lite.detection.inference.preprocess import PreprocessedImage
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.prefetch import prefetch
from caffe_lite.runtime.graph import Node
from caffe_lite.runtime.net import Net

log = logging.getLogger("caffe_lite")

ResultT = TypeVar("ResultT")

# The default batch. A CPU gains little from a larger one; see docs/performance.md#batches.
_MAX_CPU_BATCH_PIXELS = 1 << 19
_MAX_CPU_BATCH_SIZE = 8
_GPU_BATCH_SIZE = 4

# The limits on the search for images of the same size.
_MAX_LOOKAHEAD_BATCHES = 4
_MAX_LOOKAHEAD_BYTES = 1 << 28


class BatchSizePolicy:
    """The largest batch that one stream of a test net may form.

    Args:
        net: The test net.
        requested_size: The caller's batch size, or None to choose it by device and image size.
        mixing_node: The layer that prevents the net from taking batches, if there is one.
    """

    def __init__(self, net: Net, requested_size: int | None, mixing_node: Node | None) -> None:
        is_valid = isinstance(requested_size, Integral) and requested_size > 0
        if requested_size is not None and not is_valid:
            raise CaffeError(f"the batch size must be an integer above 0, not {requested_size!r}")
        self._net = net
        self._fixed_size = 1 if mixing_node else requested_size
        if mixing_node and requested_size not in (None, 1):
            reason = "this layer would mix the images of a batch"
            if mixing_node.layer.is_user_defined:
                reason = "the layer's class does not set takes_batches = True"
            log.warning(
                "%s", mixing_node.create_error(f"{reason}, so images are run one at a time")
            )

    def get_batch_size(self, image: PreprocessedImage) -> int:
        """Return the maximum size of a batch that contains `image`."""
        if self._fixed_size:
            return self._fixed_size
        if not self._net.context.ops.on_host:
            return _GPU_BATCH_SIZE
        pixel_count = sum(map(math.prod, image.input_sizes))
        return min(max(_MAX_CPU_BATCH_PIXELS // pixel_count, 1), _MAX_CPU_BATCH_SIZE)


@dataclass(eq=False)
class Job(Generic[ResultT]):
    """One item of a stream, with its preprocessed image and its result or error."""

    item: Any
    image: PreprocessedImage | None = None
    """None if preprocessing failed."""
    result: ResultT | None = None
    error: CaffeError | None = None

    @property
    def is_done(self) -> bool:
        return self.result is not None or self.error is not None

    def get_result(self) -> ResultT:
        """Return the result of a finished job, or raise its error."""
        if self.error:
            raise self.error
        assert self.result is not None
        return self.result


def run_in_batches(
    items: Iterable[Any],
    preprocess: Callable[[Any], PreprocessedImage],
    run_batch: Callable[[list[PreprocessedImage]], list[ResultT]],
    policy: BatchSizePolicy,
) -> Iterator[Job[ResultT]]:
    """Yield a finished job for each of the `items`, in order.

    A CaffeError from `preprocess` or `run_batch` fails only the job that causes it. An exception
    from iterating over `items` is raised after the jobs of all earlier items.

    Args:
        items: Any number of items, which may be endless.
        preprocess: Converts one item. It runs ahead, on worker threads.
        run_batch: Returns a result for each of some images of equal `input_sizes`.
        policy: The limit on the number of those images.
    """
    iteration_errors: list[Exception] = []

    def iterate_until_error() -> Iterator[Any]:
        try:
            yield from items
        except Exception as error:
            iteration_errors.append(error)

    def create_job(item: Any) -> Job[ResultT]:
        try:
            return Job(item, preprocess(item))
        except CaffeError as error:
            return Job(item, error=error)
        except MemoryError as error:  # A single image is too large.
            return Job(item, error=CaffeError(f"out of memory. {error}"))

    incoming = map(Future.result, prefetch(iterate_until_error(), create_job))
    queue: deque[Job[ResultT]] = deque()
    size_limit = sys.maxsize
    while job := queue.popleft() if queue else next(incoming, None):
        if job.image and not job.is_done:
            batch_size = min(policy.get_batch_size(job.image), size_limit)
            batch = _collect_batch(job, queue, incoming, batch_size)
            if not _run_jobs(batch, run_batch) and len(batch) > 1:
                successes = [_run_jobs([member], run_batch) for member in batch]
                if all(successes):  # No image is at fault, so the batch was too large.
                    size_limit = len(batch) // 2
        yield job
    if iteration_errors:
        raise iteration_errors[0]


def _collect_batch(
    first_job: Job[ResultT],
    queue: deque[Job[ResultT]],
    incoming: Iterator[Job[ResultT]],
    batch_size: int,
) -> list[Job[ResultT]]:
    """Return `first_job` and later jobs of its size. Jobs taken from `incoming` join `queue`."""
    assert first_job.image
    input_sizes = first_job.image.input_sizes
    batch = [first_job]
    skipped_bytes = 0
    for index in range(_MAX_LOOKAHEAD_BATCHES * batch_size):
        if len(batch) == batch_size:
            break
        if index == len(queue):
            if skipped_bytes > _MAX_LOOKAHEAD_BYTES or not (job := next(incoming, None)):
                break
            queue.append(job)
        job = queue[index]
        if job.image and not job.is_done and job.image.input_sizes == input_sizes:
            batch.append(job)
        elif job.image:
            skipped_bytes += job.image.pixels.nbytes
    return batch


def _run_jobs(
    jobs: list[Job[ResultT]], run_batch: Callable[[list[PreprocessedImage]], list[ResultT]]
) -> bool:
    """Run `jobs` as one batch and return whether that succeeded. A single job keeps its error."""
    try:
        results = run_batch([job.image for job in jobs if job.image])
    except CaffeError as error:
        if len(jobs) == 1:
            jobs[0].error = error
        return False
    for job, result in zip(jobs, results, strict=True):
        job.result = result
    return True
