"""The `caffe-lite run` command."""

import argparse
import sys

from caffe_lite.cli import options
from caffe_lite.pycaffe.script_runner import ScriptError, run_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `run`."""
    options.add_user_modules_option(parser)
    parser.add_argument("script", metavar="SCRIPT", help="a Python 3 file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the arguments of the script")


def run_command(args: argparse.Namespace) -> int:
    """Run the script, and print its traceback if it fails."""
    try:
        run_script(args.script, args.arguments)
    except ScriptError as error:
        print(error, file=sys.stderr)
        return 1
    return 0
