"""The options that `new` and `finetune` share."""

import argparse
from pathlib import Path

from caffe_lite.authoring.model_files import ModelOptions
from caffe_lite.authoring.presets import DEFAULT_BACKBONE, PRESETS
from caffe_lite.cli import options


def add_authoring_options(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name the data, the output directory and the backbone."""
    parser.add_argument(
        "data", metavar="DATA", help="a directory of labeled images, or DIRECTORY:SPLIT"
    )
    parser.add_argument(
        "--output", required=True, type=Path, metavar="DIR", help="directory for the model's files"
    )
    parser.add_argument("--val", metavar="DATA", help="images to hold out from training")
    parser.add_argument(
        "--backbone",
        type=_normalize_backbone_name,
        choices=PRESETS,
        help=f"default: that of --weights, or {DEFAULT_BACKBONE}; tiny needs no download",
    )
    parser.add_argument(
        "--weights", help="start from this .safetensors, .caffemodel or hf:NAME, not the backbone's"
    )
    options.add_training_classes_option(parser)
    options.add_settings_options(parser)


def get_model_options(args: argparse.Namespace) -> ModelOptions:
    """Return the values of the arguments of `add_authoring_options`."""
    return ModelOptions(
        imdb=args.data,
        output_directory=args.output,
        val_imdb=args.val,
        backbone=args.backbone,
        weights=args.weights,
        classes=args.classes,
        settings=options.get_user_settings(args),
    )


def _normalize_backbone_name(text: str) -> str:
    return text.lower().replace("-", "").replace("_", "")
