"""The entry point: python -m benchmarks COMMAND [OPTIONS].

A command is a module with `add_arguments(parser)` and `run_command(args)`. Only the selected one is
imported, since some need optional packages and others measure a child process's peak memory.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

PROGRAM = "python -m benchmarks"


class Command(NamedTuple):
    """A subcommand of one or two words."""

    name: str
    module: str
    summary: str


COMMANDS = [
    Command("cpu detector", "cpu.detector", "detection and training against other engines"),
    Command("cpu startup", "cpu.startup", "start-up time and peak memory against torchvision"),
    Command("cpu nets", "cpu.nets", "any net's forward pass against other engines"),
    Command("cpu ranks", "cpu.ranks", "training on several MPI ranks against one"),
    Command("gpu", "gpu.benchmark", "speed and memory on a GPU against torchvision"),
    Command("gpu-check", "gpu.check", "every correctness check on a GPU, and then the benchmark"),
    Command("accuracy finetune", "accuracy.finetune", "finetune against torchvision in equal time"),
    Command("accuracy recipes", "accuracy.recipes", "each training recipe against end-to-end"),
    Command("accuracy onnx", "accuracy.onnx_export", "exported detectors against Detector"),
    Command("accuracy forks", "accuracy.forks", "the nets of py-faster-rcnn's forks"),
    Command("scale datasets", "scale.datasets", "opening and checking large datasets"),
    Command("scale evaluation", "scale.evaluation", "evaluating many detections"),
    Command("robustness fuzz", "robustness.fuzz", "corrupted inputs for every reader and kernel"),
    Command("robustness limits", "robustness.limits", "files that exceed the size limits"),
    Command("robustness kills", "robustness.kills", "resuming after SIGKILL"),
    Command("robustness memory", "robustness.memory", "memory growth in a long training run"),
]


def find_command(arguments: Sequence[str]) -> Command | None:
    """Return the command with which `arguments` start, or None."""
    for command in COMMANDS:
        words = command.name.split()
        if list(arguments[: len(words)]) == words:
            return command
    return None


def format_usage() -> str:
    """Return the usage line and the list of commands."""
    lines = [f"  {command.name:19}{command.summary}" for command in COMMANDS]
    return "\n".join([f"usage: {PROGRAM} COMMAND [--help] [OPTIONS]", "", *lines])


def main(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, and return its exit status."""
    command = find_command(arguments)
    if command is None:
        print(format_usage())
        return 0 if set(arguments) <= {"-h", "--help"} else 2
    module = importlib.import_module(f"benchmarks.{command.module}")
    parser = argparse.ArgumentParser(
        prog=f"{PROGRAM} {command.name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_arguments(parser)
    return int(module.run_command(parser.parse_args(arguments[len(command.name.split()) :])))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
