"""The hook that names the images on which training failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from caffe_lite.detection.training.data_loader import DataLoader, Sample
from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.errors import CaffeError, NonFiniteLossError
from caffe_lite.ranks import RanksError
from caffe_lite.solver.solver import Solver


class ErrorContextHook(Hook):
    """A hook that adds the current images to the errors of an iteration.

    It must be the first hook, so that no other hook's error is attributed to an image.
    """

    def __init__(self, data_loader: DataLoader) -> None:
        self._data_loader = data_loader
        self._is_in_step = False

    @contextmanager
    def wrap_loop(self, loop: LoopState) -> Iterator[None]:
        self._is_in_step = False
        try:
            yield
        except NonFiniteLossError as error:
            raise self._explain_non_finite_loss(error, loop.solver) from None
        except CaffeError as error:
            if not self._is_in_step or isinstance(error, RanksError):
                raise
            raise self._add_image_paths(error, loop.solver) from None

    def before_step(self, loop: LoopState) -> None:
        self._is_in_step = True

    def after_step(self, loop: LoopState) -> None:
        self._is_in_step = False

    def _add_image_paths(self, error: CaffeError, solver: Solver) -> CaffeError:
        samples = self._data_loader.get_pass_samples(solver.net.context.pass_index)
        paths = [str(sample.example.image_path) for sample in samples]
        if any(path in str(error) for path in paths):
            return CaffeError(str(error))
        return CaffeError(f"{error}\n  while training on {' and '.join(paths)}")

    def _explain_non_finite_loss(
        self, error: NonFiniteLossError, solver: Solver
    ) -> NonFiniteLossError:
        pass_index = max(error.pass_index, 0)
        images = " and ".join(map(_format_sample, self._data_loader.get_pass_samples(pass_index)))
        sentences = [f"{error}, on image {images}."]
        value = solver.net.find_non_finite_blob(pass_index)
        if value and value.producer:
            location = value.producer.location
            sentences.append(f"The first bad blob is '{value.name}', from the layer at {location}.")
        sentences.append(
            "Training has stopped without a snapshot of this iteration. Lower base_lr or set "
            f"clip_gradients in {solver.definition.location.path}, or check that image's boxes"
        )
        return NonFiniteLossError(" ".join(sentences), error.iteration, error.pass_index)


def _format_sample(sample: Sample) -> str:
    suffix = " (flipped)" if sample.flipped else ""
    return f"{sample.example.image_path}{suffix}"
