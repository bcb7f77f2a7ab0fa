"""The steps that `train`, `alt-opt` and `finetune` share: where a run starts, and how it runs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from caffe_lite.config import Config
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training.hooks.base import Hook, LoopState
from caffe_lite.detection.training.hooks.stop_signals import CatchSignalsHook
from caffe_lite.detection.training.weights.pretrained import read_pretrained
from caffe_lite.detection.workflows.progress import ProgressBarHook
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights, is_pretrained, read_weights

log = logging.getLogger("caffe_lite")

DEFAULT_IMDB = "voc_2007_trainval"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that `train` and `alt-opt` share, named after their flags."""

    imdb: str = DEFAULT_IMDB
    weights: str | None = None
    init: str | None = None
    reinit: bool = False
    classes: Sequence[str] | None = None
    output: str | None = None
    settings: UserSettings = field(default_factory=UserSettings)


class StartingPoint(NamedTuple):
    """A run's settings, with its initial weights or the checkpoint that it continues."""

    cfg: Config
    weights: Weights | None = None
    checkpoint: Checkpoint | None = None


def load_initial_weights(
    definition: SolverDefinition,
    settings: UserSettings,
    source: str | None,
    recipe: Mapping[str, Any] | None = None,
) -> StartingPoint:
    """Return the settings and weights of a new run.

    Either may depend on the other: a pretrained backbone is converted for PIXEL_MEANS, whereas a
    caffemodel contributes the settings that it was trained with.

    Args:
        definition: The solver file.
        settings: The user's settings.
        source: A caffemodel, a safetensors file or hf:NAME; or None for the net's fillers.
        recipe: Settings that the command implies.
    """
    if source and is_pretrained(source):
        cfg = settings.configure(definition, TRAIN, recipe=recipe)
        return StartingPoint(cfg, read_pretrained(source, cfg.PIXEL_MEANS))
    weights = read_weights(source) if source else None
    return StartingPoint(settings.configure(definition, TRAIN, weights, recipe=recipe), weights)


def load_checkpoint(
    definition: SolverDefinition, settings: UserSettings, location: PathLike
) -> StartingPoint:
    """Return the checkpoint at `location`, and its run's settings with the user's on top.

    `location` is a solver state, the caffemodel beside one, or a run's output directory.
    """
    checkpoint = Checkpoint.read(location, definition, settings.read())
    cfg = settings.configure(definition, TRAIN, base=checkpoint.get_settings())
    return StartingPoint(cfg, checkpoint=checkpoint)


def run_training(
    trainer: Trainer,
    iterations: int | None = None,
    *,
    hooks: Sequence[Hook] = (),
    resume_hint: str = "add --resume",
    write_report: bool = True,
) -> None:
    """Train as a command does: with a progress bar, a report, and a clean stop on a signal.

    Args:
        trainer: The trainer to run.
        iterations: The iteration to stop at. The default is the solver's `max_iter`.
        hooks: More hooks for `Trainer.train`.
        resume_hint: What the user must do in order to continue after a signal.
        write_report: Whether to write the HTML report, which requires a dataset.

    Raises:
        TrainingInterrupted: A signal arrived. The snapshot and the report have been written.
    """
    log.info("Solving with seed %d; %s", trainer.solver.net.context.seed, trainer.describe_run())
    report_hooks = [_ReportHook(trainer)] if write_report else []
    trainer.train(
        iterations, hooks=[*hooks, ProgressBarHook(), *report_hooks, CatchSignalsHook(resume_hint)]
    )


class _ReportHook(Hook):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def after_training(self, loop: LoopState) -> None:
        # The latest evaluation of a stopped run is not that of its last snapshot.
        self._trainer.write_report(self._trainer.evaluation if loop.is_complete else None)
