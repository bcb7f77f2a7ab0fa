"""The progress bars that commands show on a terminal."""

from contextlib import AbstractContextManager

from tqdm import tqdm

from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.ranks import world


def create_progress_bar(total: int | None, unit: str, initial: int = 0) -> tqdm:
    """Create a bar that is shown only by the main rank, and only on a terminal.

    Args:
        total: The number of steps in the loop, or None if it is unknown.
        unit: The name of one step, such as "image".
        initial: The number of steps that an earlier run completed.
    """
    return tqdm(
        total=total,
        initial=initial,
        unit=unit,
        disable=None if world.is_main else True,  # None: disabled unless stderr is a terminal
        leave=False,
        dynamic_ncols=True,
        smoothing=0.05,
    )


class ProgressBarHook(Hook):
    """A hook that shows training's progress and the smoothed loss."""

    def wrap_loop(self, loop: LoopState) -> AbstractContextManager[object]:
        self._bar = create_progress_bar(loop.end_iteration, "iter", loop.solver.iter)
        return self._bar

    def after_step(self, loop: LoopState) -> None:
        if not self._bar.disable:
            self._bar.total = loop.end_iteration  # A time budget moves the end.
            self._bar.set_postfix_str(f"loss {loop.solver.smoothed_loss:.3f}", refresh=False)
            self._bar.update()
