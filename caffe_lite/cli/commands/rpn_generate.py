"""The `caffe-lite rpn-generate` command."""

import argparse

from caffe_lite.cli import devices, model_options, options
from caffe_lite.detection.workflows.proposing import write_rpn_proposals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    model_options.add_trained_net_options(parser)
    parser.add_argument(
        "--imdb",
        default="voc_2007_test",
        help="DIR, DIR:SPLIT or a name like voc_2007_test (the default); + joins several",
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        help="directory for the file (default: output/EXP_DIR/IMDB/WEIGHTS)",
    )
    parser.add_argument("--resume", action="store_true", help="continue an interrupted run")
    options.add_batch_size_option(parser)
    devices.add_device_options(parser)
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Write the RPN's proposals."""
    write_rpn_proposals(
        model_options.create_net_loader(args),
        args.imdb,
        output_directory=args.output,
        batch_size=args.batch_size,
        resume=args.resume,
    )
