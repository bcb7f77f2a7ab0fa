"""The `caffe-lite export` command."""

import argparse
from pathlib import Path

from caffe_lite.cli import options
from caffe_lite.cli.model_options import (
    add_detector_options,
    create_detector_loader,
    create_net_loader,
)
from caffe_lite.detection.detector import Detector
from caffe_lite.errors import CaffeError
from caffe_lite.export import DEFAULT_THRESHOLD
from caffe_lite.export.saving import check_output_path, save_onnx_model
from caffe_lite.export.validation import build_exportable_net, should_export_detector
from caffe_lite.runtime.net import Net


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_detector_options(parser)
    parser.add_argument(
        "--threshold", type=float, help=f"minimum score (default: {DEFAULT_THRESHOLD})"
    )
    parser.add_argument(
        "--bare",
        action="store_true",
        help="export only a detector's net, with the prototxt's inputs and outputs",
    )
    parser.add_argument(
        "--blobs",
        type=options.parse_name_list,
        action="extend",
        default=[],
        metavar="BLOB,...",
        help="add these blobs as outputs, such as fc7; may be repeated",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: --net with the suffix .onnx"
    )
    options.add_settings_options(parser)
    parser.set_defaults(cpu=True, precision="fp32")


def run_command(args: argparse.Namespace) -> None:
    """Write a net, or a complete detector, as an ONNX model."""
    path = args.output or Path(args.net).with_suffix(".onnx")
    input_paths = (args.prototxt, args.net, args.rpn_def, args.rpn_net, args.cfg)
    check_output_path(path, filter(None, input_paths))
    save_onnx_model(
        _open_source(args),
        path,
        blobs=args.blobs,
        threshold=DEFAULT_THRESHOLD if args.threshold is None else args.threshold,
        max_detections=args.num_dets,
    )


def _open_source(args: argparse.Namespace) -> Net | Detector:
    if should_export_detector(args.prototxt, options.get_user_settings(args), bare=args.bare):
        return create_detector_loader(args).load_detector()
    detector_options = {
        "--rpn-def": args.rpn_def,
        "--rpn-net": args.rpn_net,
        "--classes": args.classes,
        "--threshold": args.threshold,
        "--num_dets": args.num_dets,
    }
    for option, value in detector_options.items():
        if value is not None:
            reason = "--bare is given" if args.bare else f"{args.prototxt} is not a detector"
            raise CaffeError(f"{option} applies only to a complete detector, but {reason}")
    return build_exportable_net(create_net_loader(args).read_model())
