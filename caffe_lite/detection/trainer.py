"""`Trainer`: the training loop for detectors, in the role of py-faster-rcnn's SolverWrapper."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.detection.recipe import get_settings_to_store
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.training.checks.custom_targets import check_custom_targets
from caffe_lite.detection.training.class_order import (
    check_resumed_classes,
    check_user_classes,
    choose_classes,
    log_classes,
)
from caffe_lite.detection.training.data_loader import DataLoader
from caffe_lite.detection.training.data_settings import DataDefaults
from caffe_lite.detection.training.hooks.base import Hook, LoopState, StopConditionHook
from caffe_lite.detection.training.hooks.best_weights import BestWeights
from caffe_lite.detection.training.hooks.error_context import ErrorContextHook
from caffe_lite.detection.training.hooks.metrics import MetricsHook
from caffe_lite.detection.training.hooks.snapshot import RecoverySnapshotHook, SnapshotHook
from caffe_lite.detection.training.hooks.solver_tests import SolverTestHook
from caffe_lite.detection.training.hooks.stop_signals import DelaySignalsHook
from caffe_lite.detection.training.hooks.validation import ValidationHook
from caffe_lite.detection.training.output_files import (
    is_live_state,
    resume_output_files,
    start_output_files,
)
from caffe_lite.detection.training.run_directory import lock_directory
from caffe_lite.detection.training.run_record import (
    RunRecord,
    compute_data_checksum,
    create_run_record,
)
from caffe_lite.detection.training.snapshot_files import get_folded_weights, get_snapshot_name
from caffe_lite.detection.training.solver_setup import build_solver, create_data_loader
from caffe_lite.detection.training.target_statistics import measure_target_statistics
from caffe_lite.detection.training.weights.shared_classes import SharedClasses
from caffe_lite.detection.training.weights.weight_init import (
    fill_zero_layers,
    load_for_training,
    record_target_encoding,
    select_compatible_weights,
)
from caffe_lite.detection.validation import Validation, Validator
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.evaluator import Evaluation
from caffe_lite.evaluation.training_images import add_training_images, exclude_training_images
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.ranks import world
from caffe_lite.visualization.report import write_report


class Trainer:
    """A solver, its data, and the hooks that validate it and write its files.

    The constructor checks the net against the data, and leaves `output` unchanged if it raises.

    Args:
        definition: The solver file. Its `weights` field is not loaded.
        dataset: The training set, or None if a user's Python layer reads the data. Such a net is
            validated by the solver's test nets.
        cfg: The settings, from `recipe.configure`. The trainer works on a copy.
        output: The directory for snapshots, metrics and the report.
        weights: The weights to start from.
        init: The filler, "msra", for layers whose weights are all zero.
        device: The backend. The default is the process-wide one.
        seed: A seed that overrides RNG_SEED and the solver's `random_seed`.
        reinit: Whether to skip, instead of rejecting, stored layers of another shape.
        resume: The run to continue. It overrides `weights`, `init`, `seed` and `reinit`.
        validation: The held-out data on which the best weights are selected.
        stage: A suffix for the metrics' and the report's names, for runs that share `output`.
        classes: The names of the outputs after the background, in order. They are required in
            order to keep the head of `weights` that hold no class names.
        data_defaults: Measurements of `dataset` to share with other trainers.
    """

    def __init__(
        self,
        definition: SolverDefinition,
        dataset: Dataset | None,
        cfg: Config,
        output: PathLike,
        weights: Weights | None = None,
        init: str | None = None,
        device: Ops | None = None,
        seed: int | None = None,
        *,
        reinit: bool = False,
        resume: Checkpoint | None = None,
        validation: Validation | None = None,
        stage: str = "",
        classes: Sequence[str] | None = None,
        data_defaults: DataDefaults | None = None,
    ) -> None:
        if definition.weights and not (weights or resume or init):
            raise definition.make_error(
                "weights",
                "Trainer does not load this field. Pass weights=read_weights(path), or "
                "init='msra' to start from random values",
            )
        if validation and dataset is None:
            raise CaffeError(
                "validation requires a dataset; without one, use the solver's test net"
            )
        self.output = Path(output)
        self._dataset = dataset
        self._user_classes = classes or ()
        check_user_classes(self._user_classes, dataset.classes if dataset else ())

        if resume:
            cfg = resume.restore_defaults(cfg)
            weights = None
            seed = resume.state.seed
        if dataset:
            cfg = (data_defaults or DataDefaults(dataset)).adapt_settings(
                cfg,
                validation_examples=validation.dataset.examples if validation else (),
                resumed_settings=resume.run.settings if resume else None,
            )
        self.solver, output_count = build_solver(definition, dataset, cfg, device, seed)
        self.classes = self._choose_classes(output_count, weights, resume)
        """The names of the net's outputs after the background."""
        net = self.solver.net
        if weights:  # Mismatches are reported before the measurement below, which may take minutes.
            # Without a dataset, the class order is unknown, so no head's rows are matched by name.
            known_classes = self.classes if dataset else ()
            shared_classes = SharedClasses(net.graph, weights, known_classes, self._user_classes)
            weights = select_compatible_weights(net.graph, weights, shared_classes, reinit)
        check_custom_targets(net, is_resumed=bool(resume))

        self._data_loader = None
        if dataset:
            self._data_loader = create_data_loader(self.solver, dataset, self.classes)
        examples = self._data_loader.examples if self._data_loader else []
        # The record precedes the measurement, which adds its results to the settings.
        run = create_run_record(self.solver, examples)
        world.check_same_data(run.data_checksum)
        if self._data_loader:
            known_info = resume.info if resume else ModelInfo()
            measure_target_statistics(net.graph, self._data_loader, known_info)

        info = ModelInfo(self.classes, settings=get_settings_to_store(net.cfg))
        record_target_encoding(net.graph, info)
        if resume:
            resume.restore(self.solver, run, info)
        else:
            if weights:
                load_for_training(net, weights, shared_classes, info)
            # A net with a custom data layer need not be a detector, so its zeros may be intended.
            if dataset or init or not weights:
                fill_zero_layers(net, init)
        self._set_model_info(info)
        self.validator = self._create_validator(validation) if validation else None
        self._open_output(run, resume, stage)

    @property
    def data_loader(self) -> DataLoader:
        """The source of the training images."""
        if self._data_loader is None:
            raise CaffeError("this Trainer has dataset=None, so it has no data loader")
        return self._data_loader

    @property
    def snapshots(self) -> list[Path]:
        """The weights files of the snapshots so far, in order."""
        return self._snapshot_hook.paths

    @property
    def evaluation(self) -> Evaluation | None:
        """The result of a detector's latest validation."""
        return self._validation_hook.evaluation if self._validation_hook else None

    def train(
        self,
        iterations: int | None = None,
        should_continue: Callable[[], bool] | None = None,
        *,
        hooks: Sequence[Hook] = (),
    ) -> list[Path]:
        """Train, and end with a snapshot. Ctrl-C, SIGTERM and SIGHUP take effect after it.

        Args:
            iterations: The value of `solver.iter` to stop at. The default is its `max_iter`.
            should_continue: A function that is called after each iteration. False stops training.
            hooks: More hooks, which follow the trainer's own.

        Returns:
            The weights files of all snapshots so far.
        """
        loop = LoopState(self.solver, iterations)
        stop_conditions = [StopConditionHook(should_continue)] if should_continue else []
        hooks = [*self._hooks, *stop_conditions, DelaySignalsHook(), *hooks]
        with lock_directory(self.output), ExitStack() as stack:
            for hook in reversed(hooks):
                stack.enter_context(hook.wrap_loop(loop))
            while not loop.is_complete:
                for hook in reversed(hooks):
                    hook.before_step(loop)
                self.solver.run_iteration()
                for hook in hooks:
                    hook.after_step(loop)
                if any(world.gather(any(hook.should_stop() for hook in hooks))):
                    break
            for hook in hooks:
                hook.after_training(loop)
        return self.snapshots

    def snapshot(self) -> None:
        """Write a snapshot, unless the current iteration has one."""
        self._snapshot_hook.save_snapshot()

    def create_recovery_hook(self, on_snapshot: Callable[[], None] | None = None) -> Hook:
        """Return a hook that renews a temporary snapshot every few minutes, in case of a crash.

        The main rank calls `on_snapshot` after each of them.
        """
        return RecoverySnapshotHook(self._snapshot_hook, on_snapshot)

    def write_report(
        self, evaluation: Evaluation | None, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Write the HTML report of a run that has a dataset and a snapshot, to `report_path`.

        `metadata` extends or overrides the report's description of the run. All ranks must call
        this.
        """
        assert self._dataset is not None
        title = self._dataset.name
        rank_suffix = f", {world.size} ranks" if world.size > 1 else ""
        description = {
            "Trained on": f"{self._dataset.imdb} ({len(self.data_loader.examples)} images)",
            "Solver": self.solver.definition.location.path,
            "Iterations": str(self.solver.iter),
            "Training time": str(timedelta(seconds=round(self.metrics.elapsed_seconds))),
            "Device": self.solver.net.context.ops.name + rank_suffix,
            "Weights": str(self.snapshots[-1]),
            **(metadata or {}),
        }
        world.run_on_main_rank(
            lambda: write_report(
                self.report_path, title, description, self.metrics.rows, evaluation
            )
        )

    def describe_run(self) -> str:
        """Return where the run's files go and, with a dataset, its effective batch size."""
        if self._data_loader is None:
            return f"snapshots and {self.metrics.path.name} go to {self.output}"
        images_per_pass = self._data_loader.images_per_pass
        batch_size = images_per_pass * self.solver.passes_per_iteration
        ranks = f"{world.size} ranks" if world.size > 1 else "1 rank"
        return (
            f"snapshots, {self.metrics.path.name} and {self.report_path.name} go to {self.output}\n"
            f"Effective batch size: {batch_size} ({images_per_pass} per pass x iter_size "
            f"{self.solver.param.iter_size} x {ranks})"
        )

    def _choose_classes(
        self, output_count: int | None, weights: Weights | None, resume: Checkpoint | None
    ) -> list[str]:
        data_classes = self._dataset.classes if self._dataset else []
        if resume:
            check_resumed_classes(
                resume.path, resume.info.classes, data_classes, self._user_classes
            )
        if self._dataset is None:
            return (resume.info.classes if resume else []) or list(self._user_classes)
        if resume:
            classes = resume.info.classes
        else:
            graph = self.solver.net.graph
            classes = choose_classes(graph, output_count, data_classes, weights, self._user_classes)
        log_classes(self._dataset, classes, output_count)
        return classes

    def _set_model_info(self, info: ModelInfo) -> None:
        net = self.solver.net
        info.training_images = net.info.training_images  # Inherited from the loaded weights.
        net.info = info
        get_folded_weights(net)  # A head that cannot be folded should fail before training.
        if self._dataset:
            info.training_images = add_training_images(
                info.training_images,
                self.data_loader.examples,
                self._dataset.split,
                run_once=world.run_on_main_rank,
            )

    def _create_validator(self, validation: Validation) -> Validator:
        net = self.solver.net
        held_out = exclude_training_images(
            validation.dataset, net.info.training_images, run_once=world.run_on_main_rank
        )
        world.check_same_data(compute_data_checksum(held_out.examples))
        return Validator(replace(validation, dataset=held_out), net, get_folded_weights(net))

    def _open_output(self, run: RunRecord, resume: Checkpoint | None, stage: str) -> None:
        """Create the hooks that write files, and prepare those files."""
        solver = self.solver
        suffix = f"_{stage}" if stage else ""
        self.report_path = self.output / f"report{suffix}.html"
        self.best_path = self.output / get_snapshot_name(solver.definition, solver.net.cfg, "best")
        best_weights = BestWeights(self.best_path)
        progress = resume.run if resume else run
        metrics_path = self.output / f"metrics{suffix}.jsonl"
        self.metrics = MetricsHook(solver, metrics_path, progress.metrics, progress.seconds)

        with lock_directory(self.output):
            resumed_path = None
            if resume and is_live_state(resume.path, self.output):
                resumed_path = self.output / resume.state.learned_net
            self._snapshot_hook = SnapshotHook(solver, self.output, run, self.metrics, resumed_path)
            files = self.metrics, best_weights, self.report_path
            if resume:
                world.run_on_main_rank(
                    lambda: resume_output_files(
                        *files, state_path=resume.path, iteration=solver.iter
                    )
                )
            else:
                self._snapshot_hook.check_free_space(1)
                world.run_on_main_rank(lambda: start_output_files(*files))

        self._validation_hook = None
        if self.validator:
            self._validation_hook = ValidationHook(self.validator, self.metrics, best_weights)
        # A snapshot comes last, so that its state records the metrics of its own iteration.
        hooks = [
            ErrorContextHook(self._data_loader) if self._data_loader else None,
            self.metrics,
            self._validation_hook if self._data_loader else SolverTestHook(),
            self._snapshot_hook,
        ]
        self._hooks = [hook for hook in hooks if hook]
