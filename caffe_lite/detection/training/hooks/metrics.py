"""The hook that records losses and validation scores."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.evaluation.metrics_log import MetricsRow, format_metrics
from caffe_lite.fileio.writing import append_text, write_file
from caffe_lite.ranks import world
from caffe_lite.solver.solver import Solver

_LOSS_ROW_INTERVAL = 20


class MetricsHook(Hook):
    """A run's metrics, in `rows` and in the JSON lines file at `path`.

    Args:
        solver: The solver whose losses are recorded.
        path: The file, which is not touched before `start_file`.
        rows: The rows of a resumed run so far.
        elapsed_seconds: The training time of a resumed run so far.
    """

    def __init__(
        self, solver: Solver, path: Path, rows: Sequence[MetricsRow], elapsed_seconds: float
    ) -> None:
        self.path = path
        self.rows = list(rows)
        self._solver = solver
        self._start_time = time.monotonic() - elapsed_seconds
        self._pending_losses: list[list[float]] = []
        solver.loss_callback = self._pending_losses.append

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def after_step(self, loop: LoopState) -> None:
        if loop.solver.iter % _LOSS_ROW_INTERVAL == 0:
            self.add_loss_row()

    def start_file(self) -> None:
        """Replace the file's content with `rows`."""
        write_file(self.path, format_metrics(self.rows))

    def add_loss_row(self) -> None:
        """Add a row with the mean losses since the previous such row, if any pass has run."""
        solver = self._solver
        solver.check_losses()
        if not self._pending_losses:
            return
        mean_losses = np.mean(self._pending_losses, axis=0).tolist()
        self._pending_losses.clear()
        self.add_row(
            {
                "lr": solver.schedule.get_learning_rate(solver.iter - 1),
                "loss": sum(mean_losses),
                "losses": dict(zip(solver.net.loss_names, mean_losses)),
            }
        )

    def add_row(self, values: MetricsRow) -> None:
        """Add a row with `values`, the iteration and the elapsed time."""
        row = {"iteration": self._solver.iter, "seconds": round(self.elapsed_seconds, 2), **values}
        self.rows.append(row)
        world.run_on_main_rank(lambda: append_text(self.path, format_metrics([row])))
