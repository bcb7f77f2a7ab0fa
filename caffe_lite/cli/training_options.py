"""The options that `train` and `alt-opt` share."""

import argparse

from caffe_lite.cli import devices, options
from caffe_lite.detection.workflows.training_common import DEFAULT_IMDB, RunOptions


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for the data, the initial weights, the output, the device and settings."""
    parser.add_argument(
        "--imdb",
        default=DEFAULT_IMDB,
        help="DIR, DIR:SPLIT or a name like voc_2007_trainval (the default); + joins several",
    )
    parser.add_argument(
        "--weights", help="start from a .caffemodel, a .safetensors file or hf:timm/vgg16.tv_in1k"
    )
    parser.add_argument("--init", choices=["msra"], help="fill all-zero layers at random")
    parser.add_argument(
        "--reinit",
        action="store_true",
        help="reinitialize the layers whose shapes differ from those in --weights",
    )
    parser.add_argument(
        "--output", metavar="DIR", help="directory for snapshots (default: output/EXP_DIR/IMDB)"
    )
    devices.add_device_options(parser)
    options.add_settings_options(parser)
    options.add_training_classes_option(parser)


def get_run_options(args: argparse.Namespace) -> RunOptions:
    """Return the values of the options that `add_run_options` added, except the device."""
    return RunOptions(
        imdb=args.imdb,
        weights=args.weights,
        init=args.init,
        reinit=args.reinit,
        classes=args.classes,
        output=args.output,
        settings=options.get_user_settings(args),
    )
