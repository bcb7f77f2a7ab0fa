"""The `caffe-lite alt-opt` command."""

import argparse
import logging
import shlex
from functools import partial

from caffe_lite.cli import devices, options
from caffe_lite.cli.training_options import add_run_options, get_run_options
from caffe_lite.detection.training.hooks.stop_signals import TrainingInterrupted
from caffe_lite.detection.training.stages import STAGES
from caffe_lite.detection.workflows.alternating import train_alternating

log = logging.getLogger("caffe_lite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--net_name",
        required=True,
        metavar="NAME",
        help="ZF, VGG16 or another net under MODELS_DIR; or a directory with the stages' files",
    )
    add_run_options(parser)
    default_lengths = ",".join(str(stage.iterations) for stage in STAGES)
    parser.add_argument(
        "--iters",
        type=_parse_stage_lengths,
        default=default_lengths,
        metavar="A,B,C,D",
        help=f"iterations of each stage (default: {default_lengths})",
    )


def run_command(args: argparse.Namespace) -> int:
    """Train a detector in four alternating stages, and return the exit status."""
    choose_device = partial(devices.choose_device, args)
    try:
        model = train_alternating(args.net_name, args.iters, get_run_options(args), choose_device)
    except TrainingInterrupted as interruption:
        return interruption.exit_status
    model_options = shlex.join(["--def", model.prototxt_path, "--net", str(model.weights_path)])
    log.info("Final model: %s", model.weights_path)
    log.info("To test it, add --imdb to:\n  caffe-lite test %s", model_options)
    return 0


def _parse_stage_lengths(text: str) -> list[int]:
    lengths = options.parse_name_list(text)
    if len(lengths) != len(STAGES):
        raise argparse.ArgumentTypeError(
            f"expected four numbers above 0, as in 800,400,800,400, not '{text}'"
        )
    return list(map(options.parse_positive_int, lengths))
