"""The `caffe-lite compress` command."""

import argparse
import logging

from caffe_lite.authoring.svd_compression import compress_net
from caffe_lite.errors import CaffeError

log = logging.getLogger("caffe_lite")

_DEFAULT_RANKS = {"fc6": 1024, "fc7": 256}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("--def", dest="prototxt", required=True, help="the uncompressed test net")
    parser.add_argument("--net", dest="caffemodel", required=True, help="the weights to compress")
    parser.add_argument(
        "--def-svd",
        dest="prototxt_svd",
        help="a compressed test net, whose fc6_L and fc7_L give the ranks; default: write one",
    )
    for name, rank in _DEFAULT_RANKS.items():
        parser.add_argument(
            f"--{name}",
            type=int,
            metavar="N",
            help=f"the rank of {name}, or 0 to leave it uncompressed; default: {rank}",
        )
    parser.add_argument("--output", metavar="DIR", help="default: the directory of --net")


def run_command(args: argparse.Namespace) -> None:
    """Make a trained net smaller and faster by a truncated SVD of fc6 and fc7."""
    rank_options = {"fc6": args.fc6, "fc7": args.fc7}
    user_ranks = {name: rank for name, rank in rank_options.items() if rank is not None}
    if user_ranks and args.prototxt_svd:
        raise CaffeError("--def-svd gives the ranks, so leave out --fc6 and --fc7")
    ranks = {name: rank for name, rank in (_DEFAULT_RANKS | user_ranks).items() if rank}
    if not ranks:
        raise CaffeError("--fc6 and --fc7 are both 0, which leaves nothing to compress")
    prototxt_path, weights_path = compress_net(
        args.prototxt, args.caffemodel, args.prototxt_svd or ranks, args.output
    )
    log.info("Wrote %s, for the net %s", weights_path, prototxt_path)
