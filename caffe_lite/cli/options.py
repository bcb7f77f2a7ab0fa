"""The argument types and options that several commands share.

Every command imports this module, so it must not import OpenCV, SciPy or Numba.
"""

import argparse

from caffe_lite.backends.device import Shape
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.proto.schema import PHASE_NAMES


def parse_nonnegative_int(text: str) -> int:
    """Parse a decimal integer without a sign."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a nonnegative integer, not '{text}'")
    return int(text)


def parse_positive_int(text: str) -> int:
    """Parse a positive integer that fits Caffe's int32 fields."""
    number = parse_nonnegative_int(text)
    if not 0 < number < 2**31:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and below 2^31, not '{text}'")
    return number


def parse_name_list(text: str) -> list[str]:
    """Split comma-separated names, dropping the spaces around each."""
    return [name.strip() for name in text.split(",")]


def _parse_named_shape(text: str) -> tuple[str, Shape]:
    name, _, shape_text = text.rpartition("=")
    dimensions = shape_text.replace("x", ",").replace(",", " ").split()
    if not name or not dimensions or not all(dimension.isdecimal() for dimension in dimensions):
        raise argparse.ArgumentTypeError(f"expected a form like data=1,3,600,1000, not '{text}'")
    return name, tuple(map(int, dimensions))


def add_net_options(parser: argparse.ArgumentParser) -> None:
    """Add NET, --phase and --shape, for a command that analyzes any net."""
    parser.add_argument("net", metavar="NET", help="the prototxt of a net or of a solver")
    parser.add_argument(
        "--phase",
        type=str.upper,
        choices=PHASE_NAMES,
        help="default: TRAIN for a solver or a net with a loss, else TEST",
    )
    parser.add_argument(
        "--shape",
        type=_parse_named_shape,
        action="append",
        default=[],
        metavar="BLOB=N,C,H,W",
        help="an input's shape, such as data=1,3,600,1000; may be repeated",
    )


def add_settings_options(parser: argparse.ArgumentParser) -> None:
    """Add --cfg and --set, which `get_user_settings` reads, and --own."""
    parser.add_argument(
        "--cfg", metavar="FILE", help="YAML settings; by default the net implies them"
    )
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY VALUE",
        help="settings that override --cfg, such as TRAIN.SCALES [400]",
    )
    add_user_modules_option(parser)


def get_user_settings(args: argparse.Namespace) -> UserSettings:
    """Return the values of --cfg and --set."""
    return UserSettings(args.cfg, args.set)


def add_user_modules_option(parser: argparse.ArgumentParser) -> None:
    """Add --own, which `main` applies before the command runs."""
    parser.add_argument(
        "--own",
        type=parse_name_list,
        action="extend",
        default=[],
        metavar="MODULE",
        help="use your module or package of this name, such as rpn.proposal_layer, instead of "
        "the built-in one",
    )


def add_batch_size_option(parser: argparse.ArgumentParser) -> None:
    """Add --batch-size, for a command that runs a test net on many images."""
    parser.add_argument(
        "--batch-size",
        type=parse_positive_int,
        metavar="N",
        help="the maximum number of equally sized images in one forward pass (default: chosen "
        "from the device and the image size)",
    )


def add_output_classes_option(parser: argparse.ArgumentParser, default_source: str) -> None:
    """Add --classes, which replaces the names that `default_source`, such as "weights", stores."""
    parser.add_argument(
        "--classes",
        type=parse_name_list,
        metavar="A,B,...",
        help="class names in the order of the net's outputs, without the background (default: "
        f"those in the {default_source})",
    )


def add_training_classes_option(parser: argparse.ArgumentParser) -> None:
    """Add --classes, for a command that trains a detector."""
    parser.add_argument(
        "--classes",
        type=parse_name_list,
        metavar="A,B,...",
        help="class names in the order of the net's outputs, without the background; required to "
        "keep the head of --weights that hold no names (default: the weights', or alphabetical)",
    )
