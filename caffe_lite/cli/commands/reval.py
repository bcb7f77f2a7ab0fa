"""The `caffe-lite reval` command."""

import argparse
import logging
from pathlib import Path

from caffe_lite.cli import options, scoring_options
from caffe_lite.detection.workflows.rescoring import rescore_detections

log = logging.getLogger("caffe_lite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument(
        "output_dir",
        type=Path,
        help="test's detections.npz or py-faster-rcnn's detections.pkl, or its directory",
    )
    scoring_options.add_average_precision_options(parser)
    parser.add_argument("--nms", action="store_true", help="first apply NMS at TEST.NMS")
    options.add_output_classes_option(parser, default_source="file")
    parser.add_argument(
        "--matlab", action="store_true", help="MATLAB is not run: this is the same as --comp"
    )
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Score the saved detections."""
    if args.matlab:
        log.warning(
            "--matlab: MATLAB is not run, and the scores below are computed here. For the "
            "devkit's scores, run its VOCevaldet on the VOC result files"
        )
    rescore_detections(
        args.output_dir,
        scoring_options.get_dataset_selection(args),
        options.get_user_settings(args),
        classes=args.classes,
        apply_nms=args.nms,
        write_to_devkit=args.comp or args.matlab,
    )
