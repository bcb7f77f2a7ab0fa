"""The hooks that write snapshots: at intervals, at the end, after an error and against a crash."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.detection.training.hooks.metrics import MetricsHook
from caffe_lite.detection.training.run_record import RunRecord, get_solver_fields
from caffe_lite.detection.training.snapshot_files import delete_snapshot, write_snapshot
from caffe_lite.errors import CaffeError, NonFiniteLossError
from caffe_lite.ranks import world
from caffe_lite.solver.solver import Solver

log = logging.getLogger("caffe_lite")

RECOVERY_INTERVAL_SECONDS = 180
_FLOAT32_BYTES = 4


class SnapshotHook(Hook):
    """A hook that writes snapshots at intervals, when the loop ends, and after most errors.

    The intervals are TRAIN.SNAPSHOT_ITERS and the solver's `snapshot`.

    Args:
        solver: The solver to save.
        directory: The run's output directory.
        run: The record for the solver states, which gets the current `metrics` each time.
        metrics: The run's metrics.
        resumed_path: The weights in `directory` that the solver was just restored from.
    """

    def __init__(
        self,
        solver: Solver,
        directory: Path,
        run: RunRecord,
        metrics: MetricsHook,
        resumed_path: Path | None = None,
    ) -> None:
        self.paths = [resumed_path] if resumed_path else []
        """The weights files of the snapshots that exist, in order."""
        self._solver = solver
        self._directory = directory
        self._run = run
        self._metrics = metrics
        self._first_iteration = solver.iter
        self._saved_iteration = solver.iter if resumed_path else None
        self._temporary_path: Path | None = None
        self._intervals: list[int] = []
        self._needs_space_check = False

    @contextmanager
    def wrap_loop(self, loop: LoopState) -> Iterator[None]:
        intervals = self._solver.net.cfg.TRAIN.SNAPSHOT_ITERS, self._solver.param.snapshot
        self._intervals = [interval for interval in intervals if interval]
        self._needs_space_check = False
        try:
            if not loop.is_complete:
                interval = min(self._intervals, default=loop.remaining_iterations)
                self.check_free_space(math.ceil(loop.remaining_iterations / interval))
            yield
        except NonFiniteLossError:
            raise
        except CaffeError as error:
            raise self._save_after_error(world.share_error(error)) from error.__cause__

    def before_step(self, loop: LoopState) -> None:
        if self._needs_space_check:  # Otherwise the next interval's work could not be saved.
            self._needs_space_check = False
            self.check_free_space(1)

    def after_step(self, loop: LoopState) -> None:
        if any(loop.solver.iter % interval == 0 for interval in self._intervals):
            self.save_snapshot()
            self._needs_space_check = True

    def after_training(self, loop: LoopState) -> None:
        self.save_snapshot()

    def save_snapshot(self, *, is_temporary: bool = False) -> None:
        """Write a snapshot unless this iteration has one. The next deletes a temporary one."""
        solver = self._solver
        if self._saved_iteration == solver.iter:
            return
        self._metrics.add_loss_row()
        run = replace(
            self._run,
            seconds=self._metrics.elapsed_seconds,
            metrics=self._metrics.rows,
            solver=get_solver_fields(solver.definition),
        )
        self._saved_iteration = solver.iter
        path = write_snapshot(solver, self._directory, run)
        self.paths.append(path)
        if self._temporary_path:
            self.paths.remove(self._temporary_path)
            delete_snapshot(self._temporary_path)
        self._temporary_path = path if is_temporary else None

    def check_free_space(self, snapshot_count: int) -> None:
        """Raise if no snapshot fits on the disk, and warn if fewer than `snapshot_count` do.

        The latter is no error, since the user may stop the run or delete snapshots in time.
        """
        parameter_count = sum(parameter.blob.count for parameter in self._solver.net.parameters)
        copy_count = 1 + self._solver.optimizer.history_length
        snapshot_bytes = _FLOAT32_BYTES * parameter_count * copy_count
        world.run_on_main_rank(lambda: _check_disk(self._directory, snapshot_bytes, snapshot_count))

    def _save_after_error(self, error: CaffeError) -> CaffeError:
        """Save the weights, which an error such as an unreadable image leaves valid.

        Nothing is saved before the first update has finished on all ranks. That update allocates
        memory, so it alone can fail partway.

        Returns:
            The error to raise.
        """
        try:
            if min(world.gather(self._solver.iter)) > self._first_iteration:
                self.save_snapshot()
        except CaffeError as save_error:
            shared_error = world.share_error(save_error)
            return type(shared_error)(f"{error}\n  No snapshot was written either: {shared_error}")
        return error


class RecoverySnapshotHook(Hook):
    """A hook that renews a temporary snapshot every few minutes, to resume from after a crash.

    The main rank calls `on_snapshot` after each of them.
    """

    def __init__(
        self, snapshot_hook: SnapshotHook, on_snapshot: Callable[[], None] | None = None
    ) -> None:
        self._snapshot_hook = snapshot_hook
        self._on_snapshot = on_snapshot
        self._saved_time = time.monotonic()

    def after_step(self, loop: LoopState) -> None:
        is_due = time.monotonic() - self._saved_time > RECOVERY_INTERVAL_SECONDS
        if world.gather(is_due)[0]:  # The main rank's clock decides for all.
            self._snapshot_hook.save_snapshot(is_temporary=True)
            self._saved_time = time.monotonic()
            if self._on_snapshot:
                world.run_on_main_rank(self._on_snapshot)


def _check_disk(directory: Path, snapshot_bytes: int, snapshot_count: int) -> None:
    total_bytes, _, free_bytes = shutil.disk_usage(directory)
    if not total_bytes:  # Some mounted buckets and network shares report no size.
        return
    shortage = (
        f"{directory}: the disk has {free_bytes / 1e6:,.0f} MB free, and a snapshot takes "
        f"{snapshot_bytes / 1e6:,.1f} MB"
    )
    if free_bytes < snapshot_bytes:
        raise CaffeError(f"{shortage}. Free disk space, or pass another --output")
    if free_bytes < snapshot_bytes * snapshot_count:
        log.warning(
            "%s, so training will stop after %d of its %d snapshots. Free disk space, or raise "
            "TRAIN.SNAPSHOT_ITERS",
            shortage,
            free_bytes // snapshot_bytes,
            snapshot_count,
        )
