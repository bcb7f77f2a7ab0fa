"""The MPI processes that share one job. Outside `joined`, each process is a world of one rank.

Every rank must make the same calls on `world`, in the same order. A rank that fails answers the
others' next call with its error, so that all ranks stop at the same point.
"""

import itertools
import logging
import math
import os
import platform
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar, cast

from caffe_lite.errors import CaffeError

INSTALL_HINT = "install caffe_lite with its mpi extra"

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_FAILURE_TIMEOUT_SECONDS = 20
"""The time that a failed rank waits to report to the others, before it aborts the job."""
_ITEMS_PER_ROUND = 8
"""The number of items that each rank processes between two gathers of `map_sharded`."""
_SPIN_SECONDS = 1e-4
"""The time that `wait_at_barrier` polls without sleeping."""


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


T = TypeVar("T")
Item = TypeVar("Item", bound=_HasId)


class RanksError(CaffeError):
    """An error of one or more ranks, of which every rank has been notified."""


class _Failure(NamedTuple):
    """What a failed rank contributes to a gather."""

    message: str
    host: str
    is_final: bool = False
    """Whether the rank has already reported the error, and is only waiting for the others."""


class World:
    """The collective operations of all ranks. With a single rank, none of them loads MPI."""

    rank = 0
    size = 1
    communicator: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only one that logs and writes files."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value` in rank order, or raise a RanksError if a rank has failed."""
        if self.size == 1:
            return [value]
        wait_at_barrier(self.communicator)
        values: list[T] = self.communicator.allgather(value)
        if error := _combine_failures(values):
            raise error
        return values

    def run_on_main_rank(self, function: Callable[[], T]) -> T:
        """Call `function`, which must not use `world`, on rank 0. All ranks get its result."""
        results = self.gather(function() if self.is_main else None)
        return cast(T, results[0])

    def map_sharded(
        self, function: Callable[[Sequence[Item]], Iterable[T]], items: Sequence[Item]
    ) -> Iterator[T]:
        """Yield what `function(items)` would, while each rank processes every `size`-th item.

        `function` must yield exactly one result for each item, in order.
        """
        results = iter(function(items[self.rank :: self.size]))
        if self.size == 1:
            yield from results
            return
        self.check_same_data(zlib.crc32(ascii([item.id for item in items]).encode()))
        for _ in range(0, len(items), _ITEMS_PER_ROUND * self.size):
            shards = self.gather(list(itertools.islice(results, _ITEMS_PER_ROUND)))
            for index in range(sum(map(len, shards))):
                position, rank = divmod(index, self.size)
                yield shards[rank][position]

    def check_same_data(self, checksum: int) -> None:
        """Raise a CaffeError if the ranks' checksums of their datasets differ.

        Each rank opens the dataset itself, and skips the files that its host cannot read.
        """
        checksums = self.gather(checksum)
        for rank, rank_checksum in enumerate(checksums):
            if rank_checksum != checksums[0]:
                raise CaffeError(
                    f"ranks 0 and {rank} do not see the same images and boxes. Run check-data on "
                    "the host of each"
                )

    def find_local_ranks(self, resource: object) -> list[int]:
        """Return the ranks on this host that pass an equal `resource`, including this rank."""
        key = (platform.node(), resource)
        return [rank for rank, rank_key in enumerate(self.gather(key)) if rank_key == key]

    def share_error(self, error: CaffeError) -> CaffeError:
        """Report this rank's error to the others, and return the error that all ranks raise."""
        if self.size == 1 or isinstance(error, RanksError):
            return error
        return _combine_failures(self._gather_failure(error)) or error

    def wait_for_all_to_fail(self, error: CaffeError) -> None:
        """Answer the other ranks' calls with `error` until all have failed, so that none hangs."""
        while True:
            values = self._gather_failure(error, is_final=True)
            if all(isinstance(value, _Failure) and value.is_final for value in values):
                return

    def abort(self, message: str, status: int = 1) -> NoReturn:
        """Print `message` and terminate all ranks immediately."""
        print(f"rank {self.rank} on {platform.node()}: {message}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # Otherwise mpiexec may exit before it has forwarded the message.
        self.communicator.Abort(status)
        os._exit(status)

    def _gather_failure(self, error: CaffeError, is_final: bool = False) -> list[Any]:
        if not wait_at_barrier(self.communicator, _FAILURE_TIMEOUT_SECONDS):
            self.abort(f"error: {error}")
        failure = _Failure(str(error), platform.node(), is_final)
        return list(self.communicator.allgather(failure))


world = World()


def get_launched_rank_count() -> int:
    """Return how many processes the launcher started, or 1 without one. MPI is not loaded."""
    names = list(_SIZE_VARIABLES)
    if "PMIX_RANK" in os.environ:
        names.append("SLURM_STEP_NUM_TASKS")
    sizes = [os.environ.get(name, "") for name in names]
    return next((int(size) for size in sizes if size.isdecimal()), 1)


@contextmanager
def joined() -> Iterator[None]:
    """Connect the ranks that mpiexec has started, and make an exception in one stop them all."""
    if world.size == 1 and get_launched_rank_count() > 1:
        _initialize_world()
    if world.size == 1:
        yield
        return
    try:
        yield
        world.gather(None)
    except CaffeError as error:
        shared_error = world.share_error(error)
        world.wait_for_all_to_fail(shared_error)
        raise shared_error from None
    except KeyboardInterrupt:
        world.abort("interrupted", 130)
    except BaseException:
        world.abort(traceback.format_exc())


def wait_at_barrier(communicator: Any, timeout: float = math.inf) -> bool:
    """Return whether all ranks reach this call within `timeout` seconds.

    MPI's blocking barrier would keep a core busy and ignore Ctrl-C.
    """
    request = communicator.Ibarrier()
    start_time = time.monotonic()
    while not request.Test():
        elapsed = time.monotonic() - start_time
        if elapsed > timeout:
            return False
        if elapsed > _SPIN_SECONDS:
            time.sleep(min(elapsed / 50, 0.01))
    return True


def _initialize_world() -> None:
    rank_count = get_launched_rank_count()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError: mpi4py found no MPI library.
        reason = str(error).splitlines()[0]
        raise CaffeError(f"{rank_count} ranks need MPI ({reason}): {INSTALL_HINT}") from None
    if MPI.COMM_WORLD.size != rank_count:
        raise CaffeError(
            f"{rank_count} ranks were started, but mpi4py's {MPI.get_vendor()[0]} sees "
            f"{MPI.COMM_WORLD.size}. Start them with that library's own mpiexec"
        )
    world.communicator = MPI.COMM_WORLD.Dup()
    world.rank = world.communicator.rank
    world.size = world.communicator.size
    if not world.is_main:
        logging.getLogger("caffe_lite").disabled = True
    _divide_cores()


def _divide_cores() -> None:
    """Divide BLAS's threads among the ranks that share cores. The CPU backend copies that count."""
    from threadpoolctl import ThreadpoolController

    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    local_rank_count = len(world.find_local_ranks(cores))
    if "OMP_NUM_THREADS" not in os.environ:
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            library.set_num_threads(max(library.num_threads // local_rank_count, 1))


def _combine_failures(values: Sequence[Any]) -> RanksError | None:
    """Return an error with each distinct failure among gathered `values`, or None if none failed.

    A message names the lowest rank that has it, unless all ranks failed identically.
    """
    failures = {rank: value for rank, value in enumerate(values) if isinstance(value, _Failure)}
    if not failures:
        return None
    messages = {failure.message for failure in failures.values()}
    is_unanimous = len(failures) == len(values) and len(messages) == 1
    lines: dict[str, str] = {}
    for rank, failure in failures.items():
        prefix = "" if is_unanimous or failure.is_final else f"rank {rank} on {failure.host}: "
        lines.setdefault(failure.message, prefix + failure.message)
    return RanksError("\n".join(lines.values()))
