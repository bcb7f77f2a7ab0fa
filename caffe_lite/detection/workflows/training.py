"""The `train` command as a function: from a solver file and options to a finished run."""

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset, Metric
from caffe_lite.datasets.opening import open_imdb, open_train_and_val
from caffe_lite.datasets.proposals import with_proposals
from caffe_lite.detection.architectures.outline import NetOutline
from caffe_lite.detection.architectures.spec import DetectorSpec
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training.checks.net_checks import analyze_training_net
from caffe_lite.detection.training.run_directory import lock_directory
from caffe_lite.detection.training.stages import PROPOSER_FILE
from caffe_lite.detection.validation import Validation
from caffe_lite.detection.workflows.training_common import (
    DEFAULT_IMDB,
    RunOptions,
    StartingPoint,
    load_checkpoint,
    load_initial_weights,
    run_training,
)
from caffe_lite.detection.workflows.user_settings import get_experiment_directory
from caffe_lite.errors import CaffeError
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import is_pretrained

log = logging.getLogger("caffe_lite")

DEFAULT_ITERATIONS = 40000
"""The default of py-faster-rcnn's train_net.py."""
DEFAULT_VALIDATION_INTERVAL = 1000


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """The options --val, --val-every, --val-proposals, --def and --metric, in that order."""

    imdb: str | None = None
    interval: int | None = None
    proposal_files: Sequence[str] = ()
    test_prototxt: str | None = None
    metric: Metric | None = None

    @property
    def is_empty(self) -> bool:
        return not (
            self.imdb or self.interval or self.proposal_files or self.test_prototxt or self.metric
        )


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The arguments of `caffe-lite train`. See docs/commands.md."""

    solver_path: str
    options: RunOptions
    iterations: int | None = None
    resume: str | None = None
    """A solver state or directory to resume from; "" for the run's output directory."""
    proposal_files: Sequence[str] = ()
    validation: ValidationOptions = ValidationOptions()
    use_random_seed: bool = False


def train_detector(
    job: TrainingJob,
    choose_device: Callable[[Config], Ops],
    on_start: Callable[[Trainer], None] | None = None,
) -> None:
    """Start or resume a run, and train it to its end.

    Args:
        job: What to train.
        choose_device: A function from the run's settings to its backend.
        on_start: A function that is called once the trainer has been built.

    Raises:
        TrainingInterrupted: A signal stopped the run, which has written a snapshot.
    """
    definition = SolverDefinition.read(job.solver_path)
    log.info("Training %s", definition.net.location.path)
    _check_cosine_schedule(definition, job.iterations)
    trainer, spec = _create_trainer(job, definition, choose_device)
    with lock_directory(trainer.output):
        if on_start:
            on_start(trainer)
        iterations = job.iterations
        if iterations is None:
            iterations = _get_default_iterations(definition, spec)
        run_training(trainer, iterations, write_report=not spec.has_custom_data_layer)
    log.info("done solving")


def _create_trainer(
    job: TrainingJob, definition: SolverDefinition, choose_device: Callable[[Config], Ops]
) -> tuple[Trainer, DetectorSpec]:
    """Return the trainer and its net's analysis. The weights files are released on return."""
    options = job.options
    start = _load_initial_weights(job, definition)
    device = choose_device(start.cfg)
    spec = analyze_training_net(definition, start.cfg)

    # A resumed run's settings may locate the data, and otherwise the data's name locates the run.
    run_location = job.resume or options.output
    if job.resume is not None and run_location:
        start = load_checkpoint(definition, options.settings, run_location)
    dataset, validation = _open_data(job, definition, spec, start.cfg)
    default_output = get_experiment_directory(start.cfg, dataset.name if dataset else "")
    if job.resume is not None and not run_location:
        start = load_checkpoint(definition, options.settings, default_output)
    if start.checkpoint:  # A file's content, such as a stored ROOT_DIR, must not choose the output.
        default_output = start.checkpoint.path.parent
    if dataset:
        dataset, validation = _attach_proposals(job, spec, start.cfg, dataset, validation)

    trainer = Trainer(
        definition,
        dataset,
        start.cfg,
        options.output or default_output,
        start.weights,
        init=options.init,
        device=device,
        seed=secrets.randbits(31) if job.use_random_seed else None,
        reinit=options.reinit,
        resume=start.checkpoint,
        validation=validation,
        classes=options.classes,
    )
    return trainer, spec


def _load_initial_weights(job: TrainingJob, definition: SolverDefinition) -> StartingPoint:
    source = job.options.weights or definition.weights
    # A resumed run downloads no backbone. It reads a caffemodel, whose EXP_DIR may locate the run.
    is_unused = job.resume is not None and source and is_pretrained(source)
    return load_initial_weights(definition, job.options.settings, None if is_unused else source)


def _check_cosine_schedule(definition: SolverDefinition, iterations: int | None) -> None:
    max_iter = definition.message.max_iter
    if definition.message.lr_policy == "cosine" and 0 < max_iter < (iterations or 0):
        raise definition.make_error(
            "max_iter",
            f"the learning rate is 0 from iteration {max_iter} on; raise max_iter to "
            f"--iters {iterations}",
        )


def _get_default_iterations(definition: SolverDefinition, spec: DetectorSpec) -> int:
    max_iter: int = definition.message.max_iter
    if definition.message.lr_policy == "cosine":
        return max_iter
    if max_iter and (spec.architecture.uses_solver_max_iter or spec.has_custom_data_layer):
        return max_iter
    return DEFAULT_ITERATIONS


def _open_data(
    job: TrainingJob, definition: SolverDefinition, spec: DetectorSpec, cfg: Config
) -> tuple[Dataset | None, Validation | None]:
    options = job.validation
    if spec.has_custom_data_layer:
        if job.options.imdb != DEFAULT_IMDB or job.proposal_files or not options.is_empty:
            raise CaffeError(
                f"{definition.net.location.path} is fed by a Python layer of your own, so leave "
                "out --imdb, --val and their options. To validate, give the solver a test net"
            )
        return None, None
    if options.imdb is None:
        if options.interval or options.test_prototxt:
            raise CaffeError("--val-every and --def need --val, the data to validate on")
        if options.proposal_files or options.metric:
            raise CaffeError("--val-proposals and --metric need --val, the data to validate on")
        return open_imdb(job.options.imdb, cfg.DATA_DIR), None

    if options.metric and not spec.roi_poolers:
        raise CaffeError("an RPN alone is validated by its recall, so leave out --metric")
    test_net_path = options.test_prototxt or _find_test_net(definition, spec)
    solver_interval = max(definition.message.test_interval, 0)
    interval = options.interval or solver_interval or DEFAULT_VALIDATION_INTERVAL
    dataset, held_out = open_train_and_val(job.options.imdb, options.imdb, cfg.DATA_DIR)
    held_out.metric = options.metric or held_out.metric
    return dataset, Validation(held_out, NetDefinition.read(test_net_path), interval)


def _find_test_net(definition: SolverDefinition, spec: DetectorSpec) -> Path:
    directory = Path(definition.net.location.path).parent
    if not spec.roi_poolers and (directory / PROPOSER_FILE).exists():
        return directory / PROPOSER_FILE
    path = directory / "test.prototxt"
    if not path.exists():
        raise CaffeError(f"--val needs a test net, and there is no {path}; name it with --def")
    return path


def _attach_proposals(
    job: TrainingJob,
    spec: DetectorSpec,
    cfg: Config,
    dataset: Dataset,
    validation: Validation | None,
) -> tuple[Dataset, Validation | None]:
    validation_files = job.validation.proposal_files
    if not spec.needs_proposals:
        if job.proposal_files or validation_files:
            net_path = spec.graph.definition.location.path
            raise CaffeError(f"{net_path} trains an RPN, so takes no proposals")
        return dataset, validation
    dataset = with_proposals(dataset, job.proposal_files, cfg.TRAIN.PROPOSAL_METHOD, cfg.DATA_DIR)
    if validation is None or NetOutline(validation.test_net, TEST).has_proposal_layer:
        return dataset, validation

    if not validation_files:  # An .npz file from `rpn-generate` may hold the images of both sets.
        validation_files = [path for path in job.proposal_files[:1] if path.endswith(".npz")]
    try:
        held_out = with_proposals(
            validation.dataset, validation_files, cfg.TEST.PROPOSAL_METHOD, cfg.DATA_DIR
        )
    except CaffeError as error:
        raise CaffeError(f"{error}\n  For --val, the option is --val-proposals") from None
    return dataset, replace(validation, dataset=held_out)
