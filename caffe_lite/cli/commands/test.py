"""The `caffe-lite test` command."""

import argparse

from caffe_lite.cli import devices, model_options, options, scoring_options
from caffe_lite.detection.workflows.testing import EvaluationOptions, evaluate_detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    model_options.add_detector_options(parser)
    scoring_options.add_average_precision_options(parser)
    parser.add_argument(
        "--proposals",
        nargs="+",
        default=[],
        metavar="FILE",
        help="proposals for a net without an RPN (default: those of TEST.PROPOSAL_METHOD)",
    )
    parser.add_argument("--vis", action="store_true", help="save each image with its detections")
    parser.add_argument(
        "--output",
        metavar="DIR",
        help="directory for results (default: output/EXP_DIR/IMDB/WEIGHTS)",
    )
    parser.add_argument("--resume", action="store_true", help="continue an interrupted run")
    options.add_batch_size_option(parser)
    devices.add_device_options(parser)
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Measure the detector's average precision."""
    evaluate_detector(
        model_options.create_detector_loader(args),
        scoring_options.get_dataset_selection(args),
        EvaluationOptions(
            proposal_files=args.proposals,
            output_directory=args.output,
            batch_size=args.batch_size,
            resume=args.resume,
            draw_images=args.vis,
            write_to_devkit=args.comp,
        ),
    )
