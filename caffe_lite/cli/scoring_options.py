"""The options of the commands that compute a score."""

import argparse
from typing import get_args

from caffe_lite.datasets.dataset import Metric
from caffe_lite.evaluation.scored_dataset import DatasetSelection


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that select the images to score, which `get_dataset_selection` reads."""
    parser.set_defaults(metric=None)
    parser.add_argument(
        "--imdb",
        default="voc_2007_test",
        help="DIR, DIR:SPLIT or a name like voc_2007_test (the default) or coco_2014_minival",
    )
    parser.add_argument(
        "--skip-unusable",
        action="store_true",
        help="score the other images if some, or their annotations, are missing or unreadable",
    )
    parser.add_argument(
        "--include-trained",
        action="store_true",
        help="also score the images that the weights were trained on",
    )


def add_metric_option(parser: argparse.ArgumentParser) -> None:
    """Add --metric, which overrides a dataset's definition of AP."""
    parser.add_argument(
        "--metric",
        type=_parse_metric,
        choices=get_args(Metric),
        help="VOC 2007's 11 points, the later area under the curve (or voc12), or COCO's AP "
        "(default: the dataset's metric)",
    )


def _parse_metric(text: str) -> str:
    return text.lower().replace("voc12", "area")


def add_average_precision_options(parser: argparse.ArgumentParser) -> None:
    """Add the dataset's options, --metric and --comp."""
    add_dataset_options(parser)
    add_metric_option(parser)
    parser.add_argument(
        "--comp", action="store_true", help="also write the result files into the VOC devkit"
    )


def get_dataset_selection(args: argparse.Namespace) -> DatasetSelection:
    """Return the images and the metric that the options select."""
    return DatasetSelection(
        args.imdb,
        metric=args.metric,
        skip_unusable=args.skip_unusable,
        include_trained=args.include_trained,
    )
