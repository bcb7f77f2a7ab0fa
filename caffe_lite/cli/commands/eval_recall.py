"""The `caffe-lite eval-recall` command."""

import argparse

from caffe_lite.cli import options, scoring_options
from caffe_lite.detection.workflows.rescoring import evaluate_proposals
from caffe_lite.evaluation.recall import AREA_RANGES

_PRINTED_IOU_THRESHOLDS = 0.5, 0.6, 0.7, 0.8, 0.9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    scoring_options.add_dataset_options(parser)
    parser.add_argument(
        "--method", help="where to look if no file is given (default: TEST.PROPOSAL_METHOD)"
    )
    parser.add_argument(
        "--rpn-file",
        "--proposals",
        dest="proposals",
        nargs="+",
        default=[],
        metavar="FILE",
        help="a proposal file, or one for each part of a joined dataset",
    )
    parser.add_argument(
        "--limit",
        type=options.parse_nonnegative_int,
        default=0,
        metavar="N",
        help="use each image's first N proposals (default: 0, for all)",
    )
    parser.add_argument(
        "--area", choices=AREA_RANGES, default="all", help="count only objects of this size"
    )
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Print the proposals' recall in py-faster-rcnn's format."""
    method, recall = evaluate_proposals(
        args.proposals,
        scoring_options.get_dataset_selection(args),
        options.get_user_settings(args),
        method=args.method,
        limit=args.limit or None,
        area=args.area,
    )
    recalls = {"AverageRec": recall.average}
    recalls |= {f"Recall@{iou}": recall.compute_at_iou(iou) for iou in _PRINTED_IOU_THRESHOLDS}
    print(f"Method: {method}")
    for name, value in recalls.items():
        print(f"{name}: {value:.3f}")
    for value in recalls.values():  # again without names, for pasting into a spreadsheet
        print(f"{value:.3f}")
