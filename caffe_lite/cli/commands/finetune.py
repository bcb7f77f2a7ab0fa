"""The `caffe-lite finetune` command."""

import argparse
import logging
import math
from functools import partial

from caffe_lite.authoring.finetune import finetune_detector
from caffe_lite.authoring.model_files import DEFAULT_EPOCHS, MIN_ITERATIONS
from caffe_lite.cli import devices, options
from caffe_lite.cli.authoring_options import add_authoring_options, get_model_options
from caffe_lite.detection.training.hooks.stop_signals import TrainingInterrupted

log = logging.getLogger("caffe_lite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_authoring_options(parser)
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument(
        "--minutes", type=_parse_minutes, metavar="M", help="fit the entire command into this time"
    )
    duration.add_argument(
        "--iters",
        type=options.parse_positive_int,
        help=f"iterations (default: {DEFAULT_EPOCHS} epochs, at least {MIN_ITERATIONS})",
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --output")
    devices.add_device_options(parser)


def run_command(args: argparse.Namespace) -> int:
    """Train and test a detector on a dataset, and print the command that detects with it."""
    try:
        detect_command = finetune_detector(
            get_model_options(args),
            choose_device=partial(devices.choose_device, args),
            minutes=args.minutes,
            iterations=args.iters,
            resume=args.resume,
            start_time=args.start_time,
        )
    except TrainingInterrupted as interruption:
        return interruption.exit_status
    log.info("To detect, replace this image with your images or directories:\n  %s", detect_command)
    return 0


def _parse_minutes(text: str) -> float:
    minutes = float(text)
    if not 0 < minutes < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of minutes above 0, not '{text}'")
    return minutes
