"""The hooks that let SIGINT, SIGTERM and SIGHUP stop training at a snapshot."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.ranks import world
from caffe_lite.signals import catch_stop_signals, delay_stop_signals

log = logging.getLogger("caffe_lite")


class TrainingInterrupted(Exception):  # noqa: N818 (a request to stop, not an error)
    """A signal stopped training, and the snapshot has been written."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"training was stopped by signal {signal_number}")
        self.exit_status = 128 + signal_number
        """The status that a shell reports for a process that this signal killed."""


class DelaySignalsHook(Hook):
    """A hook that stops the loop on a signal, and delivers the signal after the last snapshot."""

    def __init__(self) -> None:
        self._received_signals: list[int] = []

    @contextmanager
    def wrap_loop(self, loop: LoopState) -> Iterator[None]:
        with delay_stop_signals() as self._received_signals:
            yield

    def should_stop(self) -> bool:
        return bool(self._received_signals)


class CatchSignalsHook(Hook):
    """A hook that turns a signal to any rank into `TrainingInterrupted` on all ranks.

    `resume_hint` tells the user how to continue, as in "add --resume".
    """

    def __init__(self, resume_hint: str) -> None:
        self._resume_hint = resume_hint
        self._received_signals: list[int] = []

    @contextmanager
    def wrap_loop(self, loop: LoopState) -> Iterator[None]:
        with catch_stop_signals() as self._received_signals:
            yield
        signal_number = max(world.gather(max(self._received_signals, default=0)))
        if signal_number:
            log.info(
                "Stopped at iteration %d of %d. To continue, %s",
                loop.solver.iter,
                loop.end_iteration,
                self._resume_hint,
            )
            raise TrainingInterrupted(signal_number)

    def should_stop(self) -> bool:
        return bool(self._received_signals)
