"""The `caffe-lite demo` command, which runs `train`, `test` and `detect` as a user would."""

import argparse
import logging
import shlex
from pathlib import Path

from caffe_lite.cli import devices, options
from caffe_lite.cli.main import main
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.synthetic import write_shapes_dataset

log = logging.getLogger("caffe_lite")

_MODEL_DIRECTORY = "models/demo/tiny/faster_rcnn_end2end"
_ANNOTATED_IMAGE_COUNT = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument(
        "--output", type=Path, metavar="DIR", default="output/demo", help="default: output/demo"
    )
    parser.add_argument(
        "--iters",
        type=options.parse_nonnegative_int,
        default=3000,
        help="iterations (default: 3000)",
    )
    devices.add_device_options(parser)


def run_command(args: argparse.Namespace) -> int:
    """Generate a dataset, then print and run each command until one fails."""
    output = args.output
    data = output / "shapes"
    log.info("Generating a dataset in %s", data)
    write_shapes_dataset(data)
    test_examples = open_directory_split(data, "test").examples[:_ANNOTATED_IMAGE_COUNT]
    images = [example.image_path for example in test_examples]

    weights = output / f"tiny_faster_rcnn_iter_{args.iters}.caffemodel"
    model = ["--def", f"{_MODEL_DIRECTORY}/test.prototxt", "--net", weights]
    recipe = [
        "--solver",
        f"{_MODEL_DIRECTORY}/solver.prototxt",
        "--cfg",
        f"{_MODEL_DIRECTORY}/cfg.yml",
    ]
    shared_arguments = [*_list_device_arguments(args), "--set", "USE_CHECKOUT", "False"]
    for command in (
        ["train", *recipe, "--imdb", f"{data}:trainval", "--iters", args.iters, "--output", output],
        ["test", *model, "--imdb", f"{data}:test", "--output", output / "results"],
        ["detect", *model, "--output", output / "detections", *images],
    ):
        argv = [*map(str, command), *shared_arguments]
        log.info("\n$ caffe-lite %s", shlex.join(argv))
        if status := main(argv):
            return status
    return 0


def _list_device_arguments(args: argparse.Namespace) -> list[str]:
    arguments = []
    if args.cpu:
        arguments.append("--cpu")
    elif args.gpus:
        arguments += ["--gpu", str(args.gpus[0])]
    if args.precision != devices.DEFAULT_PRECISION:
        arguments += ["--precision", args.precision]
    return arguments
