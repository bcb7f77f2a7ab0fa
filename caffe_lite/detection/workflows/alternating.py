"""Four-step alternating training of Faster R-CNN.

An RPN is trained, then Fast R-CNN on its proposals, and then both again on a shared backbone.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.datasets.proposals import with_proposals
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.proposer import TRAINING_PROPOSAL_SETTINGS, Proposer
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training.checks.net_checks import build_training_graph
from caffe_lite.detection.training.data_loader import select_usable_examples
from caffe_lite.detection.training.data_settings import DataDefaults
from caffe_lite.detection.training.run_directory import lock_directory
from caffe_lite.detection.training.run_record import compute_data_checksum, compute_weights_checksum
from caffe_lite.detection.training.snapshot_files import delete_snapshot, get_folded_weights
from caffe_lite.detection.training.stage_plans import (
    StagePlan,
    check_stage_nets,
    update_stage_record,
)
from caffe_lite.detection.training.stages import DETECTOR_FILE, PROPOSER_FILE, STAGES, Stage
from caffe_lite.detection.workflows.proposing import generate_proposals
from caffe_lite.detection.workflows.training_common import (
    RunOptions,
    load_initial_weights,
    run_training,
)
from caffe_lite.detection.workflows.user_settings import get_experiment_directory
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.backups import rename_to_backups
from caffe_lite.fileio.package_data import find_model_file
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights, read_weights, write_weights
from caffe_lite.ranks import world

log = logging.getLogger("caffe_lite")

_RECIPE_NAME = "faster_rcnn_alt_opt"
_RECIPE_SETTINGS = {"EXP_DIR": _RECIPE_NAME, "TRAIN.BG_THRESH_LO": 0.0, "TEST.HAS_RPN": True}
"""The settings of py-faster-rcnn's faster_rcnn_alt_opt.yml."""
_DRY_RUN_IMAGE_COUNT = 2


class FinalModel(NamedTuple):
    """The files of the detector that alternating training produced."""

    prototxt_path: str
    weights_path: Path


def train_alternating(
    net_name: str,
    iterations: Sequence[int],
    options: RunOptions,
    choose_device: Callable[[Config], Ops],
) -> FinalModel:
    """Check and run all four stages, as the `alt-opt` command does.

    Args:
        net_name: A net under MODELS_DIR, or a directory with the stages' files.
        iterations: The length of each stage.
        options: The data, initial weights, settings and output directory.
        choose_device: A function from the run's settings to its backend.

    Raises:
        TrainingInterrupted: A signal stopped a stage. The same call continues the run.
    """
    settings = options.settings
    directory = _find_model_directory(net_name, settings.read_over_checkout().MODELS_DIR)
    first_solver = SolverDefinition.read(directory / STAGES[0].solver_file)
    source = options.weights or first_solver.weights
    start = load_initial_weights(first_solver, settings, source, _RECIPE_SETTINGS)
    device = choose_device(start.cfg)
    dataset = open_imdb(options.imdb, start.cfg.DATA_DIR)
    trainer = AlternatingTrainer(
        directory,
        dataset,
        settings.read(),
        iterations,
        weights=start.weights,
        init=options.init,
        device=device,
        reinit=options.reinit,
        classes=options.classes,
    )
    log.info("Checking every stage in %s", directory)
    trainer.check_stages()
    output = Path(options.output or get_experiment_directory(start.cfg, dataset.name))
    weights_path = trainer.run_stages(output, _get_model_name(directory))
    return FinalModel(trainer.test_net.location.path, weights_path)


class AlternatingTrainer:
    """The four stages of alternating training, each of which is run by a `Trainer`.

    Args:
        directory: The stages' solvers and nets, under py-faster-rcnn's names.
        dataset: The training set.
        user_cfg: The settings that override those of the recipe and the nets.
        iterations: The length of each stage.
        weights: The weights that the first two stages start from.
        init: As for `Trainer`, like `device`, `reinit` and `classes`.
    """

    def __init__(
        self,
        directory: Path,
        dataset: Dataset,
        user_cfg: Config,
        iterations: Sequence[int],
        *,
        weights: Weights | None = None,
        init: str | None = None,
        device: Ops | None = None,
        reinit: bool = False,
        classes: Sequence[str] | None = None,
    ) -> None:
        self._dataset = dataset
        self._data_defaults = DataDefaults(dataset)
        self._weights = weights
        self._init = init
        self._device = device
        self._reinit = reinit
        self._classes = classes
        self._plans = [
            _plan_stage(stage, length, directory, user_cfg, weights)
            for stage, length in zip(STAGES, iterations, strict=True)
        ]
        self._rpn_test_net = NetDefinition.read(directory / PROPOSER_FILE)
        self.test_net = NetDefinition.read(directory / DETECTOR_FILE)

    def check_stages(self) -> None:
        """Run every stage and test net once on two images, so that none fails after hours."""
        check_stage_nets(self._plans, self._dataset.classes, self._rpn_test_net)
        # Each stage will log the same messages for the complete dataset.
        with _suppress_logging(), tempfile.TemporaryDirectory() as scratch_directory:
            self._dry_run(Path(scratch_directory))

    def run_stages(self, output: Path, model_name: str) -> Path:
        """Run the stages that `output` lacks, and return the path of the final weights.

        Raises:
            TrainingInterrupted: A signal stopped a stage.
            CaffeError: `output` holds a stage of another run.
        """
        final_path = output / f"{model_name}_faster_rcnn_final.caffemodel"
        with lock_directory(output):
            world.run_on_main_rank(lambda: self._check_record(output))
            finished_count = world.run_on_main_rank(lambda: self._count_finished_stages(output))
            for index, plan in enumerate(self._plans):
                if index < finished_count:
                    log.info("%s is done already", plan.stage.name)
                else:
                    self._run_stage(index, output)
            world.run_on_main_rank(lambda: self._write_final_weights(output, final_path))
        return final_path

    def _dry_run(self, output: Path) -> None:
        examples = select_usable_examples(self._dataset, include_empty=False)
        examples = examples[:_DRY_RUN_IMAGE_COUNT]
        dataset = replace(self._dataset, examples=examples)
        data_defaults = DataDefaults(dataset)
        weights = None
        for plan in self._plans:
            solver = self._create_trainer(plan, dataset, data_defaults, output, weights).solver
            solver.run_iteration()
            weights = get_folded_weights(solver.net)
            weights.origin = plan.solver.net.location.path
            if plan.stage.trains_rpn:
                proposals = self._create_proposer(plan, weights).propose_examples(examples)
                examples = [
                    replace(example, proposals=boxes)
                    for example, (boxes, _) in zip(examples, proposals)
                ]
                dataset = replace(dataset, examples=examples)
        assert weights is not None
        weights = self._add_anchor_geometry(weights)
        detector = Detector(self.test_net, weights, self._plans[-1].cfg, device=self._device)
        detector.detect(examples[0].image_path)

    def _check_record(self, output: Path) -> None:
        inputs = {
            "the data's checksum": compute_data_checksum(self._dataset.examples),
            "--init": self._init,
            "--classes": ",".join(self._classes) if self._classes else None,
            "the weights' checksum": self._weights and compute_weights_checksum(self._weights),
        }
        update_stage_record(self._plans, output, inputs)

    def _count_finished_stages(self, output: Path) -> int:
        """Count up to the last stage that has its weights; earlier ones may have been deleted."""
        finished_count = 0
        for count, plan in enumerate(self._plans, start=1):
            if (output / plan.weights_name).exists():
                finished_count = count
        return finished_count

    def _run_stage(self, index: int, output: Path) -> None:
        plan = self._plans[index]
        net_path = plan.solver.net.location.path
        log.info("%s: %d iterations of %s", plan.stage.name, plan.iterations, net_path)
        trainer = self._start_or_resume_stage(index, output)
        run_training(
            trainer,
            plan.iterations,
            hooks=[trainer.create_recovery_hook()],
            resume_hint="repeat the command",
        )
        # py-faster-rcnn deletes these too, to save disk space.
        for path in world.run_on_main_rank(lambda: plan.find_intermediate_snapshots(output)):
            delete_snapshot(path)

    def _start_or_resume_stage(self, index: int, output: Path) -> Trainer:
        plan = self._plans[index]
        if plan.stage.trains_rpn:
            dataset = self._dataset
            outdated_path = output / plan.proposals_name
            world.run_on_main_rank(partial(rename_to_backups, outdated_path))
        else:
            dataset = self._attach_proposals(self._plans[index - 1], output)

        snapshots = world.run_on_main_rank(lambda: plan.find_intermediate_snapshots(output))
        resumable = [path for path in snapshots if path.with_suffix(".solverstate").exists()]
        checkpoint = Checkpoint.read(resumable[-1]) if resumable else None
        previous_weights = None
        if plan.stage.shares_backbone and not checkpoint:
            previous_weights = read_weights(output / self._plans[index - 1].weights_name)
        return self._create_trainer(
            plan, dataset, self._data_defaults, output, previous_weights, checkpoint
        )

    def _create_trainer(
        self,
        plan: StagePlan,
        dataset: Dataset,
        data_defaults: DataDefaults,
        output: Path,
        previous_weights: Weights | None,
        checkpoint: Checkpoint | None = None,
    ) -> Trainer:
        weights = self._weights
        classes = self._classes
        if plan.stage.shares_backbone:
            weights = previous_weights
            classes = previous_weights.info.classes if previous_weights else None
        return Trainer(
            plan.solver,
            dataset,
            plan.cfg,
            output,
            weights,
            init=self._init,
            device=self._device,
            reinit=self._reinit and not plan.stage.shares_backbone,
            resume=checkpoint,
            stage=plan.stage.name,
            classes=classes,
            data_defaults=data_defaults,
        )

    def _create_proposer(self, plan: StagePlan, weights: Weights) -> Proposer:
        cfg = plan.cfg.copy()
        cfg.update(TRAINING_PROPOSAL_SETTINGS)
        cfg.update({"TEST.RPN_POST_NMS_TOP_N": cfg.TRAIN.RPN_POST_NMS_TOP_N})
        # The plan may hold the initial weights' range, which the stage has refitted to this data.
        cfg.PIXEL_RANGE = tuple(weights.info.settings.get("PIXEL_RANGE", cfg.PIXEL_RANGE))
        return Proposer(self._rpn_test_net, weights, cfg, self._device)

    def _attach_proposals(self, rpn_plan: StagePlan, output: Path) -> Dataset:
        path = output / rpn_plan.proposals_name
        if not world.run_on_main_rank(path.exists):
            proposer = self._create_proposer(rpn_plan, read_weights(output / rpn_plan.weights_name))
            generate_proposals(proposer, self._dataset.examples, path, resume=None)
        return with_proposals(self._dataset, [path], "rpn", "")

    def _write_final_weights(self, output: Path, path: Path) -> None:
        weights = self._add_anchor_geometry(read_weights(output / self._plans[-1].weights_name))
        checksum = compute_weights_checksum(weights)
        if path.exists() and compute_weights_checksum(read_weights(path)) != checksum:
            rename_to_backups(path)
        write_weights(path, weights)

    def _add_anchor_geometry(self, weights: Weights) -> Weights:
        """Complete the last stage's record, whose net holds the RPN's weights but no anchors."""
        rpn_plan = self._plans[-2]
        rpn_info = ModelInfo()
        for node in build_training_graph(rpn_plan.solver, rpn_plan.cfg).nodes:
            node.layer.record_training_info(rpn_info)
        geometry = rpn_info.geometry | weights.info.geometry
        return replace(weights, info=replace(weights.info, geometry=geometry))


def _plan_stage(
    stage: Stage, iterations: int, directory: Path, user_cfg: Config, weights: Weights | None
) -> StagePlan:
    solver = SolverDefinition.read(directory / stage.solver_file)
    if solver.message.lr_policy == "cosine":
        solver.message.max_iter = iterations
    cfg = configure(solver, TRAIN, weights, user_cfg, recipe=_RECIPE_SETTINGS)
    cfg.TRAIN.SNAPSHOT_INFIX = "_".join(filter(None, [cfg.TRAIN.SNAPSHOT_INFIX, stage.infix]))
    if stage.trains_rpn:
        cfg.TRAIN.IMS_PER_BATCH = cfg.TRAIN.RPN_IMS_PER_BATCH
    return StagePlan(stage, solver, cfg, iterations)


def _find_model_directory(net_name: str, models_directory: str) -> Path:
    solver_file = STAGES[0].solver_file
    default_directory = Path(models_directory, net_name, _RECIPE_NAME)
    for directory in (default_directory, Path(net_name, _RECIPE_NAME), Path(net_name)):
        solver_path = find_model_file(directory / solver_file)
        if solver_path.is_file():
            return solver_path.parent
    raise CaffeError(
        f"--net_name {net_name}: there is no {solver_file} in {default_directory} or in "
        f"{Path(net_name)}. Name ZF, VGG_CNN_M_1024, VGG16 or a directory, or use "
        "--set MODELS_DIR PATH"
    )


def _get_model_name(directory: Path) -> str:
    directory = Path(os.path.abspath(directory))
    return directory.parent.name if directory.name == _RECIPE_NAME else directory.name


@contextmanager
def _suppress_logging() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
