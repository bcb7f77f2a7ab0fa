"""The `caffe-lite draw` command."""

import argparse

from caffe_lite.cli import options
from caffe_lite.cli.net_options import add_import_layers_option, get_net_source
from caffe_lite.inspection.diagram import DIRECTIONS, write_diagram


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    options.add_net_options(parser)
    parser.add_argument("output", metavar="OUTPUT", help="a .svg, .png, .pdf, .jpg or .dot file")
    parser.add_argument(
        "--rankdir",
        "--direction",
        type=str.upper,
        choices=DIRECTIONS,
        default="TB",
        help="the direction in which data flows (default: TB, from top to bottom)",
    )
    add_import_layers_option(parser)
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Draw a net's graph, with the blobs' shapes on its edges."""
    write_diagram(
        get_net_source(args), args.output, direction=args.rankdir, import_layers=args.import_layers
    )
