"""Fine-tuning: from a directory of labeled images to a trained and tested detector."""

import logging
import math
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from caffe_lite.authoring.model_directory import check_no_earlier_run
from caffe_lite.authoring.model_files import ModelOptions, record_schedule, write_model
from caffe_lite.authoring.recipes import DEFAULT_RECIPE, RECIPES
from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.datasets.opening import Splits
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training.hooks.base import Hook
from caffe_lite.detection.training.hooks.time_budget import TimeBudgetHook
from caffe_lite.detection.training.run_directory import lock_directory
from caffe_lite.detection.validation import Validation
from caffe_lite.detection.workflows.training_common import (
    StartingPoint,
    load_checkpoint,
    load_initial_weights,
    run_training,
)
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.training_images import exclude_from_splits
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import read_weights
from caffe_lite.ranks import world

log = logging.getLogger("caffe_lite")

_SOLVER_FILE = "solver.prototxt"
_TEST_NET_FILE = "test.prototxt"
_MAX_VALIDATION_IMAGES = 300
_ITERATIONS_PER_TESTED_IMAGE = 0.7
"""The cost of detecting in one image, relative to a training iteration."""
_ITERATIONS_FOR_SAVING = 20
"""The cost of the last snapshot and the report."""
_ACTIONS_BY_ROLE = {"train": "train", "val": "validate", "test": "test"}


def finetune_detector(
    options: ModelOptions,
    *,
    choose_device: Callable[[Config], Ops],
    minutes: float | None = None,
    iterations: int | None = None,
    resume: bool = False,
    start_time: float | None = None,
) -> str:
    """Write a model that is fitted to the data, train it, test it and write the report.

    Args:
        options: The data, the output directory and the model.
        choose_device: Returns the device, given the run's settings.
        minutes: The time limit of the entire run, excluding the download of pretrained weights.
        iterations: The length of the schedule, in place of the solver's `max_iter`.
        resume: Whether to continue the run in the output directory, from its current files.
        start_time: The `time.monotonic()` from which `minutes` count. The default is this call.

    Returns:
        A shell command that detects with the tested weights in one of the test images.

    Raises:
        TrainingInterrupted: A signal stopped the training, after a snapshot was written.
    """
    if start_time is None:
        start_time = time.monotonic()
    directory = options.output_directory
    solver_path = directory / _SOLVER_FILE
    if resume:
        if not solver_path.exists():
            raise CaffeError(
                f"{directory}: there is no {_SOLVER_FILE} here to resume from. To start a new run, "
                "leave out --resume"
            )
        definition = SolverDefinition.read(solver_path)
        start = load_checkpoint(definition, options.settings, directory)
    splits = options.open_splits()
    with lock_directory(directory):
        if not resume:
            world.run_on_main_rank(partial(check_no_earlier_run, directory, options.weights))
        for role, dataset in splits.datasets_by_role.items():
            image_count = len(dataset.examples)
            log.info("To %s on: %s, %d images", _ACTIONS_BY_ROLE[role], dataset.imdb, image_count)

        # The clock is paused here, so that a slow download does not cost training time.
        elapsed_seconds = time.monotonic() - start_time
        if not resume:
            world.run_on_main_rank(partial(write_model, options, splits, RECIPES[DEFAULT_RECIPE]))
            definition = SolverDefinition.read(solver_path)
            log.info("Starting from %s", definition.weights or "random weights")
            start = load_initial_weights(definition, options.settings, definition.weights)
        elapsed_seconds += start.checkpoint.run.seconds if start.checkpoint else 0
        _exclude_trained_images(splits, start)
        deadline = time.monotonic() + 60 * minutes - elapsed_seconds if minutes else None

        if iterations:
            definition.message.max_iter = iterations
            definition.message.warmup_iter = min(definition.message.warmup_iter, iterations // 4)
        trainer = Trainer(
            definition,
            splits.train,
            start.cfg,
            directory,
            start.weights,
            device=choose_device(start.cfg),
            reinit=True,
            classes=options.classes,
            resume=start.checkpoint,
            validation=_create_validation(splits, directory),
        )
        del start  # The net holds its own copy of the weights.
        _train_detector(trainer, splits, deadline)
        return _test_detector(trainer, splits, directory)


def _exclude_trained_images(splits: Splits, start: StartingPoint) -> None:
    """Remove from the held-out sets the images that the initial weights were trained on."""
    if source := start.checkpoint or start.weights:
        exclude_from_splits(splits, source.info.training_images, run_once=world.run_on_main_rank)


def _create_validation(splits: Splits, directory: Path) -> Validation:
    """Validate often enough for a curve, in about a twentieth of the training time."""
    dataset = splits.val or splits.test
    step = math.ceil(len(dataset.examples) / _MAX_VALIDATION_IMAGES)
    if step > 1:
        dataset = replace(dataset, examples=dataset.examples[::step])
    interval = 100 * math.ceil(max(len(dataset.examples) / 10, len(splits.train.examples) / 200, 2))
    return Validation(dataset, NetDefinition.read(directory / _TEST_NET_FILE), interval)


def _train_detector(trainer: Trainer, splits: Splits, deadline: float | None) -> None:
    """Train until `max_iter` or `deadline`, and keep the solver file's schedule up to date."""
    solver = trainer.solver
    hooks: list[Hook] = []
    if deadline is not None and solver.iter < solver.param.max_iter:
        hooks.append(TimeBudgetHook(solver, deadline, _estimate_final_cost(trainer, splits)))
    hooks.append(trainer.create_recovery_hook(partial(record_schedule, solver.definition)))
    try:
        run_training(trainer, hooks=hooks, write_report=False)
    finally:
        if world.is_main:
            record_schedule(solver.definition)


def _estimate_final_cost(trainer: Trainer, splits: Splits) -> float:
    """Return the cost of the last validation, the test and the saving, in training iterations."""
    assert trainer.validator
    image_count = len(splits.test.examples)
    if trainer.validator.dataset is not splits.test:
        image_count += len(trainer.validator.dataset.examples)
    return _ITERATIONS_PER_TESTED_IMAGE * image_count / world.size + _ITERATIONS_FOR_SAVING


def _test_detector(trainer: Trainer, splits: Splits, directory: Path) -> str:
    """Evaluate on the test set, write the report, and return the command that detects."""
    assert trainer.validator
    # The best weights are tested only if another set selected them, or the score would be biased.
    weights_path = trainer.best_path if splits.val else trainer.snapshots[-1]
    if trainer.validator.dataset is splits.test:
        evaluation = trainer.evaluation
    else:
        evaluation = trainer.validator.evaluate(read_weights(weights_path), splits.test).evaluation
    assert evaluation

    argv = ["caffe-lite", "detect", "--def", directory / _TEST_NET_FILE, "--net", weights_path]
    argv.append(splits.test.examples[0].image_path)
    detect_command = shlex.join(map(str, argv))
    metadata = {
        "Tested on": f"{splits.test.imdb} ({len(splits.test.examples)} images)",
        "Weights": str(weights_path),
        "To detect": detect_command,
    }
    trainer.write_report(evaluation, metadata)
    log.info("Wrote the report to: %s", trainer.report_path)
    log.info("Tested %s on %s", weights_path, splits.test.imdb)
    evaluation.log_results()
    return detect_command
