"""Asynchronous summation of arrays over the MPI ranks."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, Protocol

from caffe_lite.backends.device import Array, Device
from caffe_lite.ranks import wait_at_barrier, world


class AllReduce(Protocol):
    """An in-place sum over all ranks that overlaps with other work."""

    def start_sum(self, arrays: list[Array]) -> None:
        """Start replacing each contiguous float32 array by its sum over the ranks.

        The arrays must not be read or written until `wait_for_sums` has returned.
        """

    def wait_for_sums(self) -> None:
        """Ensure that all work enqueued from now on sees the sums."""


@cache
def open_allreduce(device: Device) -> AllReduce:
    """Return the all-reduce for `device`: MPI on the CPU, and NCCL on a GPU."""
    if device.on_host:
        return _MpiAllReduce()
    from caffe_lite.backends.cuda.nccl import NcclAllReduce

    return NcclAllReduce(device)


class _MpiAllReduce:
    """Blocking calls on a thread, as non-blocking ones progress only while MPI is being called."""

    def __init__(self) -> None:
        self._communicator: Any = world.communicator.Dup()
        self._executor = ThreadPoolExecutor(1, "caffe_lite_allreduce")
        self._pending: list[Future[None]] = []

    def start_sum(self, arrays: list[Array]) -> None:
        self._pending.append(self._executor.submit(self._sum_arrays, arrays))

    def wait_for_sums(self) -> None:
        while self._pending:
            self._pending.pop().result()

    def _sum_arrays(self, arrays: list[Array]) -> None:
        from mpi4py import MPI

        wait_at_barrier(self._communicator)
        for array in arrays:
            self._communicator.Allreduce(MPI.IN_PLACE, array)
