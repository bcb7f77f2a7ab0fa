"""The `caffe-lite time` command."""

import argparse
from functools import partial

from caffe_lite.cli import devices, options
from caffe_lite.cli.net_options import get_net_source
from caffe_lite.errors import CaffeError
from caffe_lite.inspection.profiler import profile_net
from caffe_lite.inspection.synthetic_inputs import build_synthetic_net
from caffe_lite.inspection.tables import format_profile_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    options.add_net_options(parser)
    parser.add_argument(
        "--weights", metavar="CAFFEMODEL", help="default: random; the time of NMS depends on them"
    )
    parser.add_argument(
        "--iterations",
        type=options.parse_nonnegative_int,
        default=10,
        help="passes to time (default: 10)",
    )
    parser.add_argument(
        "--backward", action="store_true", help="run every layer backward, as force_backward does"
    )
    devices.add_device_options(parser)
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Time each layer, forward and backward, on synthetic inputs."""
    if not args.iterations:
        raise CaffeError("--iterations must be at least 1")
    net = build_synthetic_net(
        get_net_source(args),
        choose_device=partial(devices.choose_device, args),
        weights_path=args.weights,
        force_backward=args.backward,
    )
    print(format_profile_table(net.graph, profile_net(net, args.iterations)))
