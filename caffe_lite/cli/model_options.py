"""The options that name a trained model."""

import argparse
from dataclasses import replace
from functools import partial

from caffe_lite.cli import devices, options
from caffe_lite.detection.workflows.model_loading import ModelFiles, ModelLoader
from caffe_lite.errors import CaffeError


def add_trained_net_options(parser: argparse.ArgumentParser) -> None:
    """Add --def, --net and --wait, which `create_net_loader` reads."""
    parser.add_argument(
        "--def", dest="prototxt", required=True, metavar="PROTOTXT", help="the test net"
    )
    parser.add_argument("--net", required=True, metavar="CAFFEMODEL", help="its trained weights")
    parser.add_argument(
        "--wait",
        nargs="?",
        const=True,
        default=False,
        type=_parse_bool,
        metavar="BOOL",
        help="wait until the weights exist",
    )


def add_detector_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `create_detector_loader` reads."""
    add_trained_net_options(parser)
    parser.add_argument(
        "--rpn-def", metavar="PROTOTXT", help="an RPN's test net, to propose for a Fast R-CNN net"
    )
    parser.add_argument("--rpn-net", metavar="CAFFEMODEL", help="that RPN's weights")
    options.add_output_classes_option(parser, default_source="weights")
    parser.add_argument(
        "--num_dets",
        type=int,
        help="the maximum number of detections per image, or 0 for no limit (default: the model's "
        "TEST.MAX_DETECTIONS)",
    )


def create_net_loader(args: argparse.Namespace) -> ModelLoader:
    """Create a loader from the options of a trained net, of the settings and of the device."""
    return ModelLoader(
        files=ModelFiles(args.prototxt, args.net),
        settings=options.get_user_settings(args),
        choose_device=partial(devices.choose_device, args),
        wait=args.wait,
    )


def create_detector_loader(args: argparse.Namespace) -> ModelLoader:
    """Create a loader as `create_net_loader` does, with the options of a detector as well."""
    if bool(args.rpn_def) != bool(args.rpn_net):
        raise CaffeError("--rpn-def and --rpn-net go together: an RPN's test net, and its weights")
    return replace(
        create_net_loader(args),
        rpn_files=ModelFiles(args.rpn_def, args.rpn_net) if args.rpn_def else None,
        classes=args.classes,
        max_detections=args.num_dets,
    )


def _parse_bool(text: str) -> bool:
    return text.lower() not in ("", "0", "false", "no")
