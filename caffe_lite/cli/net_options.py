"""The options that `inspect`, `draw` and `time` share."""

import argparse

from caffe_lite.cli import options
from caffe_lite.inspection.graph_loading import NetSource
from caffe_lite.proto.schema import PHASE_NAMES


def add_import_layers_option(parser: argparse.ArgumentParser) -> None:
    """Add --import-layers."""
    parser.add_argument(
        "--import-layers",
        action="store_true",
        help="import the net's custom Python layers, which runs their code",
    )


def get_net_source(args: argparse.Namespace) -> NetSource:
    """Return the choices made with the options of `add_net_options` and `add_settings_options`."""
    return NetSource(
        args.net,
        phase=PHASE_NAMES.index(args.phase) if args.phase else None,
        input_shapes=dict(args.shape),
        settings=options.get_user_settings(args),
    )
