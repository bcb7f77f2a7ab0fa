"""py-faster-rcnn's `utils.timer`."""

import time


class Timer:
    """A stopwatch that also keeps the total and the average of its intervals, in seconds."""

    def __init__(self) -> None:
        self.calls = 0
        self.start_time = 0.0
        self.diff = 0.0
        self.total_time = 0.0
        self.average_time = 0.0

    def tic(self) -> None:
        """Start an interval."""
        self.start_time = time.time()

    def toc(self, average: bool = True) -> float:
        """End the interval, and return the average duration, or without `average` this one."""
        self.diff = time.time() - self.start_time
        self.calls += 1
        self.total_time += self.diff
        self.average_time = self.total_time / self.calls
        return self.average_time if average else self.diff
