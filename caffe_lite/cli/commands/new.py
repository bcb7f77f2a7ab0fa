"""The `caffe-lite new` command."""

import argparse
import logging

from caffe_lite.authoring.model_files import create_model
from caffe_lite.authoring.recipes import DEFAULT_RECIPE, RECIPES
from caffe_lite.cli.authoring_options import add_authoring_options, get_model_options

log = logging.getLogger("caffe_lite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_authoring_options(parser)
    parser.add_argument(
        "--recipe",
        choices=RECIPES,
        default=DEFAULT_RECIPE,
        help=f"the training recipe (default: {DEFAULT_RECIPE})",
    )


def run_command(args: argparse.Namespace) -> None:
    """Write the files of a model that is fitted to a dataset, and print the training command."""
    train_command = create_model(get_model_options(args), RECIPES[args.recipe])
    log.info("To train:\n  %s", train_command)
