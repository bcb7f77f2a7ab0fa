"""Train with every recipe on one dataset, with the same backbone and the same number of images.

Each run goes through the commands, from the files of `caffe-lite new`, and is scored on the test
split by VOC 2007's mAP. Times are CPU seconds, so set OMP_NUM_THREADS=1 to exclude waiting threads.
Exits with 1 if a recipe is more than 0.05 below end-to-end training.
"""

import argparse
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import run_caffe_lite
from benchmarks.results import NOT_JUDGED, Row, get_status, print_progress, report_results
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.datasets.opening import open_splits

MEAN_AP_TOLERANCE = 0.05

Options = list[object]
"""Command-line arguments."""


class _ModelFiles(NamedTuple):
    prototxt: Path
    weights: Path

    def to_options(self, prefix: str = "") -> Options:
        return [f"--{prefix}def", self.prototxt, f"--{prefix}net", self.weights]


class _Experiment:
    """The steps that the recipes share. A run's directory is named after it."""

    def __init__(
        self, data: str, output_directory: Path, image_count: int, new_options: list[str]
    ) -> None:
        self.data = data
        self.output_directory = output_directory
        self.image_count = image_count
        self.splits = open_splits(data, None, "")
        self._new_options = new_options

    def run_logged(self, *arguments: object) -> str:
        log = run_caffe_lite(*arguments)
        with (self.output_directory / "log.txt").open("a") as file:
            file.write(f"$ {' '.join(map(str, arguments))}\n{log}")
        return log

    def create_model(self, recipe: str, run_name: str) -> Path:
        directory = self.output_directory / run_name
        shutil.rmtree(directory, ignore_errors=True)
        self.run_logged(
            "new", self.data, "--recipe", recipe, "--output", directory, *self._new_options
        )
        return directory

    def train_model(
        self, recipe: str, iteration_count: int, *options: object, run_name: str | None = None
    ) -> _ModelFiles:
        directory = self.create_model(recipe, run_name or recipe)
        (solver,) = directory.glob("solver*.prototxt")
        solver.write_text(
            re.sub(r"max_iter: \d+", f"max_iter: {iteration_count}", solver.read_text())
        )
        imdb = self.splits.train.imdb
        self.run_logged(
            "train", "--solver", solver, "--imdb", imdb, "--output", directory, *options
        )
        return self.find_model(directory.name)

    def find_model(self, run_name: str) -> _ModelFiles:
        directory = self.output_directory / run_name
        (weights,) = directory.glob("*[0-9].caffemodel")
        return _ModelFiles(directory / "test.prototxt", weights)

    def generate_proposals(self, rpn: _ModelFiles, imdb: str, run_name: str) -> Path:
        directory = self.output_directory / run_name
        limit = "--set", "TEST.RPN_POST_NMS_TOP_N", 300  # as `new` sets it for end-to-end training
        self.run_logged(
            "rpn-generate", *rpn.to_options(), "--imdb", imdb, "--output", directory, *limit
        )
        return self.find_proposals(run_name)

    def find_proposals(self, run_name: str) -> Path:
        return max((self.output_directory / run_name).glob("*_proposals.npz"))

    def compute_mean_ap(self, test_options: Options) -> float:
        options = ["--imdb", self.splits.test.imdb, "--metric", "voc07"]
        log = self.run_logged(
            "test", *options, "--output", self.output_directory / "test", *test_options
        )
        return float(re.findall(r"Mean AP = (\S+)", log)[-1])


def _train_end_to_end(recipe: str, experiment: _Experiment) -> Options:
    return experiment.train_model(recipe, experiment.image_count).to_options()


def _train_alternating(experiment: _Experiment) -> Options:
    """Give each stage a quarter of the images. Fast R-CNN takes two per iteration."""
    directory = experiment.create_model("alt_opt", "alt_opt")
    iteration_counts = [experiment.image_count // 4, experiment.image_count // 8] * 2
    options = "--net_name", directory, "--imdb", experiment.splits.train.imdb, "--output", directory
    experiment.run_logged("alt-opt", *options, "--iters", ",".join(map(str, iteration_counts)))
    weights = directory / "alt_opt_faster_rcnn_final.caffemodel"
    return _ModelFiles(directory / "faster_rcnn_test.pt", weights).to_options()


def _train_fast_rcnn(experiment: _Experiment) -> Options:
    """Train on the proposals of the end-to-end run's RPN."""
    rpn = experiment.find_model("end2end")
    proposals = "--proposals", experiment.generate_proposals(rpn, experiment.data, "proposals")
    model = experiment.train_model("fast_rcnn", experiment.image_count // 2, *proposals)
    return [*model.to_options(), *proposals]


def _configure_pyramid(experiment: _Experiment) -> Options:
    """Test the Fast R-CNN run's weights at its smallest, middle and largest training scales."""
    settings = (experiment.output_directory / "fast_rcnn/cfg.yml").read_text()
    scales, max_size = (
        re.findall(rf"  {key}: (.*)", settings)[0] for key in ("SCALES", "MAX_SIZE")
    )
    return [
        *experiment.find_model("fast_rcnn").to_options(),
        *("--proposals", experiment.find_proposals("proposals")),
        *("--set", "TEST.SCALES", json.loads(scales)[::2], "TEST.MAX_SIZE", max_size),
    ]


def _train_matlab_pair(experiment: _Experiment) -> Options:
    """Give a third of the images to the RPN, and two thirds to Fast R-CNN."""
    iteration_count = experiment.image_count // 3
    rpn = experiment.train_model("matlab_rpn", iteration_count)
    proposals = experiment.generate_proposals(rpn, experiment.splits.train.imdb, "matlab_rpn")
    detector = experiment.train_model("matlab_fast_rcnn", iteration_count, "--proposals", proposals)
    return [*detector.to_options(), *rpn.to_options("rpn-")]


def _train_from_coco_layout(experiment: _Experiment) -> Options:
    """Train end to end on a copy of the data in py-faster-rcnn's layout for COCO."""
    data_directory = experiment.output_directory / "data"
    _write_coco_split(data_directory / "coco", "train2014", experiment.splits.train)
    _write_coco_split(data_directory / "coco", "val2014", experiment.splits.test)
    settings = "--set", "DATA_DIR", data_directory
    model = experiment.train_model(
        "end2end", experiment.image_count, "--imdb", "coco_2014_train", *settings, run_name="coco"
    )
    return [*model.to_options(), "--imdb", "coco_2014_val", *settings]


def _write_coco_split(root: Path, split: str, dataset: Dataset) -> None:
    image_directory = root / "images" / split
    image_directory.mkdir(parents=True, exist_ok=True)
    images = []
    annotations = []
    for image_id, example in enumerate(dataset.examples, 1):
        file_name = f"COCO_{split}_{image_id:012}.jpg"
        shutil.copyfile(example.image_path, image_directory / file_name)
        height, width = example.size
        images.append({"id": image_id, "file_name": file_name, "height": height, "width": width})
        assert example.objects
        class_ids = example.objects.get_class_ids(dataset.classes).tolist()
        for class_id, (x1, y1, x2, y2) in zip(class_ids, example.objects.boxes.tolist()):
            bbox = [x1, y1, x2 - x1 + 1, y2 - y1 + 1]
            annotations.append({"image_id": image_id, "category_id": class_id, "bbox": bbox})
    categories = [
        {"id": class_id, "name": name} for class_id, name in enumerate(dataset.classes, 1)
    ]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "annotations").mkdir(exist_ok=True)
    (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def _compress_model(experiment: _Experiment) -> Options:
    """Reduce fc6 and fc7 of the end-to-end run's weights to a quarter of their rank."""
    directory = experiment.output_directory / "compressed"
    shutil.rmtree(directory, ignore_errors=True)
    model = experiment.find_model("end2end")
    svd_ranks = "--fc6", 128, "--fc7", 128
    experiment.run_logged("compress", *model.to_options(), *svd_ranks, "--output", directory)
    return _ModelFiles(*directory.glob("*.prototxt"), *directory.glob("*.caffemodel")).to_options()


_RUNS: dict[str, Callable[[_Experiment], Options]] = {
    "end2end": partial(_train_end_to_end, "end2end"),
    "alt_opt": _train_alternating,
    "fast_rcnn": _train_fast_rcnn,
    "pyramid": _configure_pyramid,
    "matlab": _train_matlab_pair,
    "crop": partial(_train_end_to_end, "crop"),
    "logistic": partial(_train_end_to_end, "logistic"),
    "exact": partial(_train_end_to_end, "exact"),
    "coco": _train_from_coco_layout,
    "compressed": _compress_model,
}
"""Each produces a model, possibly from an earlier run's, and returns the options to test it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("data", help="a dataset directory")
    parser.add_argument("--images", type=int, default=2400, help="the images that each run sees")
    parser.add_argument("--only", nargs="+", choices=_RUNS, default=list(_RUNS))
    parser.add_argument("--output", type=Path, default="output/recipes")
    parser.add_argument(
        "--new-options", type=shlex.split, default=[], metavar="TEXT", help="passed to `new`"
    )


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    args.output.mkdir(parents=True, exist_ok=True)
    experiment = _Experiment(args.data, args.output, args.images, args.new_options)
    rows = []
    target = None
    for name in args.only:
        start_seconds = os.times().children_user
        test_options = _RUNS[name](experiment)
        note = f"{os.times().children_user - start_seconds:.0f} s to train"
        mean_ap = experiment.compute_mean_ap(test_options)
        row = Row(name, NOT_JUDGED, f"{mean_ap:.3f}", note=note)
        if target is not None:
            row = row._replace(status=get_status(mean_ap >= target), target=f"{target:.3f}")
        rows.append(print_progress(row))
        if name == "end2end":
            target = mean_ap - MEAN_AP_TOLERANCE
    return report_results(rows, args.output)
