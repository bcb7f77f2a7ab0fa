"""The `caffe-lite detect` command."""

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

from caffe_lite.cli import devices, model_options, options
from caffe_lite.detection.workflows.detecting import DetectionOptions, detect_in_images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE", help="images, or directories of them"
    )
    model_options.add_detector_options(parser)
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="the minimum score (default: 0.5)"
    )
    parser.add_argument(
        "--features",
        type=options.parse_name_list,
        action="extend",
        default=[],
        metavar="BLOB,...",
        help="save each detection's row of these blobs, such as fc7; may be repeated",
    )
    parser.add_argument(
        "--output", metavar="DIR", default="output/detections", help="default: output/detections"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace earlier results (default: keep them)"
    )
    options.add_batch_size_option(parser)
    devices.add_device_options(parser)
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> int:
    """Annotate the images. The status is 1 if any of them failed."""
    outcome = detect_in_images(
        model_options.create_detector_loader(args),
        args.images,
        DetectionOptions(
            output_directory=args.output,
            threshold=args.threshold,
            features=args.features,
            batch_size=args.batch_size,
            overwrite=args.overwrite,
        ),
        report_error=_print_error,
    )
    if outcome.stop_signal:
        return 128 + outcome.stop_signal
    return 1 if outcome.error_count else 0


def _print_error(message: str) -> None:
    tqdm.write(f"error: {message}", file=sys.stderr)  # above the progress bar
