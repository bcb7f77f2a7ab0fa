"""The `caffe-lite inspect` command."""

import argparse
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from caffe_lite.cli import devices, options
from caffe_lite.cli.net_options import add_import_layers_option, get_net_source
from caffe_lite.errors import CaffeError
from caffe_lite.inspection.report import format_json, inspect_net


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    options.add_net_options(parser)
    parser.add_argument(
        "--weights", metavar="CAFFEMODEL", help="report which layers load, which do not and why"
    )
    parser.add_argument(
        "--image", type=Path, help="run the net on it, and show each blob's values and gradients"
    )
    parser.add_argument(
        "--imdb", help="the dataset with the image's boxes (default: search near the image)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    add_import_layers_option(parser)
    devices.add_device_options(parser)
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Print a net's shapes and costs, the weights that it loads, and its values on an image."""
    if args.imdb and not args.image:
        raise CaffeError("--imdb names the dataset of --image, so it requires --image")
    sections = inspect_net(
        get_net_source(args),
        choose_device=partial(devices.choose_device, args),
        weights_path=args.weights,
        image_path=args.image,
        imdb=args.imdb,
        import_layers=args.import_layers,
    )
    if not args.json:
        for section in sections:
            print(section.text, flush=True)
        return
    json_fields: dict[str, Any] = {}
    try:
        # The log and the output of Python layers must stay out of the JSON.
        with redirect_stdout(sys.stderr):
            for section in sections:
                json_fields |= section.json_fields
    finally:
        if json_fields:
            print(format_json(json_fields))
