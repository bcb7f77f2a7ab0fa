"""The entry point of `caffe-lite`: command dispatch, logging and error reporting."""

import argparse
import importlib
import io
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from caffe_lite import __version__
from caffe_lite.cli.launching import launch_ranks
from caffe_lite.errors import CaffeError
from caffe_lite.opencv_errors import translate_memory_errors
from caffe_lite.ranks import world
from caffe_lite.runtime.python_import import use_own_modules

COMMAND_SUMMARIES = {
    "finetune": "Train and test a detector on a directory of labeled images.",
    "new": "Write the files of a model that is fitted to your data.",
    "train": "Train a Faster R-CNN, or its RPN or Fast R-CNN half, from a solver file.",
    "alt-opt": "Train a Faster R-CNN in four alternating steps.",
    "test": "Measure a trained detector's average precision on a dataset.",
    "reval": "Score the detections that an earlier test run saved.",
    "rpn-generate": "Write an RPN's proposals for a dataset, to train or test Fast R-CNN with.",
    "eval-recall": "Measure the recall of proposals on a dataset.",
    "compress": "Make a trained net smaller and faster by a truncated SVD of fc6 and fc7.",
    "check-data": "Report a dataset's classes, box sizes, anchor coverage and problems.",
    "inspect": "Show a net's shapes and costs, the weights it loads, and its values on an image.",
    "draw": "Draw a net's graph, with the shapes on its edges.",
    "detect": "Detect objects in images, and write annotated images and JSON.",
    "export": "Write a net, or a complete detector, as an ONNX model.",
    "run": "Run a pycaffe script unchanged, with `caffe` and py-faster-rcnn's modules provided.",
    "demo": "Train a tiny net on generated images, test it and draw its detections, offline.",
    "time": "Time each layer's forward and backward pass on synthetic inputs.",
    "doctor": "Show versions and devices, and check every GPU operation against the CPU.",
}
"""The help line of each command. The command `a-b` is the module `caffe_lite.cli.commands.a_b`."""

_INTERRUPTED_STATUS = 130


def main(argv: Sequence[str] | None = None, command: str | None = None) -> int:
    """Run one command, and print any user error without a traceback.

    Args:
        argv: The command line without the program's name. The default is `sys.argv[1:]`.
        command: The command to run, as in `scripts/`. `argv` then holds only its arguments.

    Returns:
        The exit status.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot encode must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = build_parser(argv, command).parse_args(argv)
        return _run_parsed_command(args, [command, *argv] if command else argv)
    except CaffeError as error:
        if world.is_main:
            print(f"error: {error}", file=sys.stderr)
    except MemoryError as error:
        print(f"error: out of memory. {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED_STATUS
    except BrokenPipeError:
        _discard_stdout()
    except OSError as error:  # for example, a full disk under stdout or a temporary file
        print(f"error: {error}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_stdout()
    return 1


def build_parser(argv: Sequence[str], command: str | None = None) -> argparse.ArgumentParser:
    """Build the parser for `argv`, importing no command except the one that `argv` selects.

    The arguments are those of `main`.
    """
    if command:
        parser = argparse.ArgumentParser(description=COMMAND_SUMMARIES[command])
        _add_command_arguments(parser, command)
        return parser
    parser = argparse.ArgumentParser(
        prog="caffe-lite", description="Train, test and inspect py-faster-rcnn models."
    )
    parser.add_argument("--version", action="version", version=f"caffe_lite {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    # No top-level option takes a value, so the first positional argument is the command.
    selected_name = next((argument for argument in argv if not argument.startswith("-")), None)
    for name, summary in COMMAND_SUMMARIES.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == selected_name:
            _add_command_arguments(subparser, name)
    return parser


def _add_command_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.set_defaults(start_time=time.monotonic())  # A time limit includes the command's imports.
    module = importlib.import_module(f"caffe_lite.cli.commands.{command.replace('-', '_')}")
    # `own` is the value of --own, which not every command has.
    parser.set_defaults(command=command, run_command=module.run_command, own=[])
    module.add_arguments(parser)


def _run_parsed_command(args: argparse.Namespace, command_line: Sequence[str]) -> int:
    use_own_modules(*args.own)
    with (
        _log_to_stdout(),
        launch_ranks(args.command, args, command_line),
        translate_memory_errors(),
    ):
        status = args.run_command(args) or 0
    sys.stdout.flush()  # so that a write error is reported here, not at exit
    return status


@contextmanager
def _log_to_stdout() -> Iterator[None]:
    log = logging.getLogger("caffe_lite")
    previous_level = log.level
    previous_handlers = log.handlers
    log.setLevel(logging.INFO)
    log.handlers = [_StdoutHandler()]
    try:
        yield
    finally:
        log.setLevel(previous_level)
        log.handlers = previous_handlers


class _StdoutHandler(logging.Handler):
    """A log handler that prints to standard output, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # No bar exists unless a command has imported tqdm, which `inspect` should not wait for.
        tqdm_module = sys.modules.get("tqdm")
        print_line = tqdm_module.tqdm.write if tqdm_module else print
        try:
            print_line(prefix + record.getMessage(), file=sys.stdout)
            sys.stdout.flush()
        except OSError:
            # Ctrl-C may end `tee` before this process. Losing the log must not lose the run.
            _discard_stdout()


def _discard_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
