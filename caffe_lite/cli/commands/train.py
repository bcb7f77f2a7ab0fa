"""The `caffe-lite train` command."""

import argparse
import logging
from functools import partial

from caffe_lite.cli import devices, options
from caffe_lite.cli.scoring_options import add_metric_option
from caffe_lite.cli.training_options import add_run_options, get_run_options
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training.hooks.stop_signals import TrainingInterrupted
from caffe_lite.detection.workflows.training import (
    DEFAULT_ITERATIONS,
    DEFAULT_VALIDATION_INTERVAL,
    TrainingJob,
    ValidationOptions,
    train_detector,
)
from caffe_lite.inspection.tables import format_shape_table

log = logging.getLogger("caffe_lite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument("--solver", required=True, metavar="PROTOTXT", help="the solver")
    add_run_options(parser)
    parser.add_argument(
        "--proposals",
        nargs="+",
        default=[],
        metavar="FILE",
        help="for a Fast R-CNN net: .npz, .mat or .pkl (default: by TRAIN.PROPOSAL_METHOD)",
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const="",
        metavar="STATE",
        help="continue from a .solverstate (default: the run's last in the output directory)",
    )
    parser.add_argument(
        "--iters",
        type=options.parse_nonnegative_int,
        help=f"iterations (default: {DEFAULT_ITERATIONS}, or a cosine or MATLAB solver's max_iter)",
    )
    parser.add_argument("--rand", action="store_true", help="use a random seed, not RNG_SEED")
    _add_validation_options(parser)


def run_command(args: argparse.Namespace) -> int:
    """Train a detector, and return the exit status."""
    job = TrainingJob(
        solver_path=args.solver,
        options=get_run_options(args),
        iterations=args.iters,
        resume=args.resume,
        proposal_files=args.proposals,
        use_random_seed=args.rand,
        validation=ValidationOptions(
            imdb=args.val,
            interval=args.val_every,
            proposal_files=args.val_proposals,
            test_prototxt=args.prototxt,
            metric=args.metric,
        ),
    )
    try:
        train_detector(job, partial(devices.choose_device, args), on_start=_log_shape_table)
    except TrainingInterrupted as interruption:
        return interruption.exit_status
    return 0


def _add_validation_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--val", metavar="IMDB", help="validate on this, and keep the best weights")
    parser.add_argument(
        "--val-every",
        type=options.parse_nonnegative_int,
        metavar="N",
        help=f"iterations (default: the solver's test_interval, or {DEFAULT_VALIDATION_INTERVAL})",
    )
    parser.add_argument(
        "--val-proposals", nargs="+", default=[], metavar="FILE", help="as --proposals, for --val"
    )
    parser.add_argument(
        "--def",
        dest="prototxt",
        metavar="PROTOTXT",
        help="the test net for --val (default: test.prototxt beside the training net)",
    )
    add_metric_option(parser)


def _log_shape_table(trainer: Trainer) -> None:
    log.info("%s", format_shape_table(trainer.solver.net.graph))
