"""Measure the CPU time and peak memory of opening generated datasets, from small to large.

Each figure is from a separate process, including its imports, with the files in the page cache.
Requires Linux.
"""

import argparse
import json
import tempfile
from pathlib import Path
from subprocess import CalledProcessError
from typing import NamedTuple

from benchmarks.processes import make_module_command, measure_process


class DatasetSpec(NamedTuple):
    """The dimensions of a generated dataset."""

    image_count: int
    boxes_per_image: int = 7
    class_count: int = 80
    height: int = 48
    width: int = 64
    proposals_per_image: int = 300


def _get_specs(max_image_count: int) -> dict[str, DatasetSpec]:
    return {
        "few": DatasetSpec(100),
        "many": DatasetSpec(max_image_count),
        "photos": DatasetSpec(max_image_count // 20, height=480, width=640),
        "crowded": DatasetSpec(max_image_count // 100, boxes_per_image=500),
        "classes": DatasetSpec(max_image_count // 10, boxes_per_image=35, class_count=1601),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(_get_specs(0)))
    parser.add_argument("--images", type=int, default=100_000, help="in the largest dataset")
    parser.add_argument("--directory", type=Path, help="keep the datasets here for the next run")


def run_command(args: argparse.Namespace) -> int:
    """Print a row for each dataset."""
    specs = _get_specs(args.images)
    print("Images | Boxes per image, classes | VOC | COCO | VOC + .pkl | VOC + .npz | check-data")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases or specs:
            spec = specs[name]
            directory = Path(args.directory or scratch, f"{name}_{spec.image_count}")
            if not directory.exists():
                writer = "benchmarks.scale.dataset_writer"
                measure_process(make_module_command(writer, directory, json.dumps(spec)))
            print(" | ".join(_measure_dataset(directory, spec)), flush=True)
    return 0


def _measure_dataset(directory: Path, spec: DatasetSpec) -> list[str]:
    reader = make_module_command("benchmarks.scale.dataset_reader", spec.image_count)
    voc_imdb = f"{directory}/voc:trainval"
    commands = [
        [*reader, voc_imdb],
        [*reader, f"{directory}/coco/all.json"],
        [*reader, voc_imdb, f"{directory}/proposals.pkl"],
        [*reader, voc_imdb, f"{directory}/proposals.npz"],
        make_module_command(
            "caffe_lite", "check-data", directory / "voc", "--output", directory / "checked"
        ),
    ]
    return [
        f"{spec.image_count:,} of {spec.width}x{spec.height}",
        f"{spec.boxes_per_image}, {spec.class_count}",
        *map(_measure_command, commands),
    ]


def _measure_command(command: list[str]) -> str:
    try:
        usage = measure_process(command)
    except CalledProcessError:
        return "failed"
    return f"{usage.cpu_seconds:.1f} s, {usage.peak_megabytes:.0f} MB"
