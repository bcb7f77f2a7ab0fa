"""One thread pool for both BLAS calls and Numba kernels.

BLAS's own threads spin between calls and would starve the kernels. BLAS is therefore limited to one
thread while a net runs, and GEMMs are divided among the pool's threads instead.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

BlockFunction = Callable[[int, int], None]
"""A function that processes the items from `start` up to `stop`."""

MIN_ELEMENTS_PER_THREAD = 150_000
"""The work, in elements of an elementwise kernel, that amortizes waking a thread."""


class _ThreadState(threading.local):
    has_reserved_cores = False
    is_in_parallel_region = False


class _Job:
    """Blocks that threads claim one at a time. The caller does not wait for a late worker."""

    def __init__(self, blocks: list[tuple[int, int]], process_block: BlockFunction) -> None:
        self._unclaimed_blocks = iter(blocks)
        self._process_block = process_block
        self._worker_locks: list[threading.Lock] = []
        self._errors: list[BaseException] = []

    def run_as_worker(self) -> None:
        lock = threading.Lock()
        with lock:
            self._worker_locks.append(lock)
            try:
                for start, stop in self._unclaimed_blocks:
                    self._process_block(start, stop)
            except BaseException as error:
                self._errors.append(error)

    def run_as_caller(self, queue: "SimpleQueue[_Job]", worker_count: int) -> None:
        """Wake the workers and process blocks with them. Re-raise a worker's first error.

        Wherever a KeyboardInterrupt occurs, no worker is left writing to the next pass's arrays.
        """
        try:
            for _ in range(worker_count):
                queue.put(self)
            for start, stop in self._unclaimed_blocks:
                self._process_block(start, stop)
            self._join_workers()
        except BaseException:
            self._join_workers()  # The first call may be the one that was interrupted.
            raise
        finally:
            del self._process_block  # An idle worker would otherwise keep its arrays alive.
        if self._errors:
            raise self._errors[0]

    def _join_workers(self) -> None:
        list(self._unclaimed_blocks)  # Exhaust the iterator, so that no further block starts.
        for lock in self._worker_locks:
            with lock:
                pass


def choose_thread_count(blas_libraries: list[dict[str, Any]]) -> int:
    """Return the thread limit of NumPy's BLAS, given threadpoolctl's list of loaded libraries.

    That limit reflects the user's environment variables and threadpoolctl calls. A BLAS that
    another wheel bundles says nothing about them: OpenCV 4.12's is built without threads.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    limits_by_package: dict[str | None, list[int]] = {}
    for library in blas_libraries:
        package = _get_bundling_package(Path(library["filepath"]))
        limits_by_package.setdefault(package, []).append(library["num_threads"])
    limits = limits_by_package.get("numpy") or limits_by_package.get(None) or _read_thread_limits()
    return min([core_count, *limits])


def _get_bundling_package(library_path: Path) -> str | None:
    """Return PACKAGE for a library in a wheel's PACKAGE.libs or PACKAGE/.dylibs, otherwise None."""
    directory = library_path.parent
    if directory.name in (".dylibs", ".libs"):
        return directory.parent.name
    return directory.stem if directory.suffix == ".libs" else None


def _read_thread_limits() -> list[int]:
    """Read the environment, for a BLAS that threadpoolctl does not list, such as Accelerate."""
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
    values = (os.environ.get(name, "") for name in names)
    return [int(value) for value in values if value.isdecimal() and int(value) > 0]


class ThreadPool:
    """A fork-join pool. The calling thread takes part, and workers are started on demand."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        self.thread_count = choose_thread_count(self._blas.info())
        self._reset_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_workers)

    def _reset_workers(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._worker_count = 0
        self._reservation_lock = threading.Lock()
        self._state = _ThreadState()

    @contextmanager
    def reserve_cores(self) -> Iterator[None]:
        """Limit BLAS to one thread for a pass. The limit is process-wide, so callers serialize."""
        with np.errstate(all="ignore"):  # The solver reports NaN when it reaches the loss.
            if self.thread_count == 1 or self._state.has_reserved_cores:
                yield
                return
            # In the ExitStack, a KeyboardInterrupt could leave the lock held permanently.
            with self._reservation_lock, ExitStack() as stack:
                for library in self._blas.lib_controllers:
                    stack.callback(library.set_num_threads, library.num_threads)
                    library.set_num_threads(1)
                try:
                    self._state.has_reserved_cores = True
                    yield
                finally:
                    self._state.has_reserved_cores = False

    @property
    def available_thread_count(self) -> int:
        """The threads that this caller may use. A nested parallel region runs serially."""
        return 1 if self._state.is_in_parallel_region else self.thread_count

    def run_parallel(
        self, function: Callable[..., None], item_count: int, cost: int, *arguments: Any
    ) -> None:
        """Call function(start, stop, *arguments) over range(item_count), at most once per thread.

        `cost` estimates the total work, in the unit of MIN_ELEMENTS_PER_THREAD.
        """
        if not item_count:
            return
        if cost < 2 * MIN_ELEMENTS_PER_THREAD:
            function(0, item_count, *arguments)
            return
        thread_count = min(self.available_thread_count, cost // MIN_ELEMENTS_PER_THREAD)
        block_size = -(-item_count // thread_count)
        self.run_in_blocks(item_count, block_size, lambda *block: function(*block, *arguments))

    def run_in_blocks(
        self, item_count: int, max_block_size: int, process_block: BlockFunction
    ) -> None:
        """Call process_block(start, stop) over range(item_count), in blocks of near-equal size."""
        block_count = -(-item_count // max_block_size)
        if block_count < 2 or self.available_thread_count == 1:
            for i in range(block_count):
                process_block(item_count * i // block_count, item_count * (i + 1) // block_count)
            return
        thread_count = min(self.thread_count, block_count)
        # A multiple of the thread count balances the load.
        block_count = min(-(-block_count // thread_count) * thread_count, item_count)
        boundaries = [item_count * i // block_count for i in range(block_count + 1)]
        job = _Job(list(pairwise(boundaries)), process_block)
        while self._worker_count < thread_count - 1:
            self._start_worker()
        self._state.is_in_parallel_region = True
        try:
            job.run_as_caller(self._jobs, thread_count - 1)
        finally:
            self._state.is_in_parallel_region = False

    def _start_worker(self) -> None:
        is_ready = threading.Event()
        is_blas_limited = self._state.has_reserved_cores

        def serve_jobs() -> None:
            if is_blas_limited:  # MKL, and OpenBLAS built with OpenMP, keep a limit per thread.
                self._blas.limit(limits=1)
            self._state.is_in_parallel_region = True
            is_ready.set()
            with np.errstate(all="ignore"):
                while True:
                    self._jobs.get().run_as_worker()

        threading.Thread(target=serve_jobs, name="caffe_lite", daemon=True).start()
        is_ready.wait()
        self._worker_count += 1
