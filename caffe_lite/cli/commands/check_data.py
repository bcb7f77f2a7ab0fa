"""The `caffe-lite check-data` command."""

import argparse
import logging
import textwrap

import numpy as np

from caffe_lite.authoring.dataset_report import DatasetReport, ScaleCoverage, build_dataset_report
from caffe_lite.cli import options
from caffe_lite.datasets.issues import summarize_issues
from caffe_lite.datasets.statistics import ALL_CLASSES, Count, group_by_class
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.evaluation.anchor_coverage import COVERAGE_IOU_THRESHOLDS
from caffe_lite.fileio.writing import make_output_directory
from caffe_lite.inspection.text_table import format_table

log = logging.getLogger("caffe_lite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "data",
        metavar="DATA",
        help="a directory, DIRECTORY:SPLIT, a COCO .json file, or a name like voc_2007_trainval",
    )
    parser.add_argument(
        "--solver",
        metavar="PROTOTXT",
        help="measure this solver's anchors (default: py-faster-rcnn's)",
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        default="output/check_data",
        help="directory for the contact sheet (default: output/check_data)",
    )
    options.add_settings_options(parser)


def run_command(args: argparse.Namespace) -> None:
    """Print the report on a dataset, and write its contact sheet."""
    output_directory = make_output_directory(args.output)
    report = build_dataset_report(args.data, options.get_user_settings(args), args.solver)
    if report.has_boxes:
        log.info("\n%s\n\n%s", _format_counts(report), _format_sizes(report))
    for scale in report.coverages:
        log.info("\n%s", _format_coverage(scale, report.dataset.classes))
    log.info("\n%s", _format_issues(report))
    if report.dataset.examples:
        log.info("\nWrote a contact sheet to: %s", report.write_contact_sheet(output_directory))
    if not report.has_boxes:
        raise CaffeError(f"{args.data}: no image has a box that can be used")


def _format_counts(report: DatasetReport) -> str:
    headers = ["#", "class"]
    rows = [[str(class_id), name] for class_id, name in enumerate(report.dataset.classes, 1)]
    rows += [["", "(no objects)"], ["", ALL_CLASSES]]
    notes = []
    for role, counts in report.counts_by_role.items():
        headers += [f"{role} images", "boxes"]
        column = [*counts.by_class.values(), Count(counts.empty_image_count, 0), counts.total]
        for row, count in zip(rows, column):
            row += [str(count.image_count), str(count.box_count)]
        if absent := [name for name, count in counts.by_class.items() if not count.box_count]:
            notes.append(f"{role} has no box of: {format_list(absent)}")
        if counts.difficult_count:
            marking = "difficult or as crowds" if counts.has_crowds else "difficult"
            notes.append(
                f"{role} has {counts.difficult_count} boxes marked {marking}, neither trained on "
                "nor scored"
            )
    return "\n".join([format_table(headers, rows, right_aligned=range(2, len(headers))), *notes])


def _format_sizes(report: DatasetReport) -> str:
    image_sizes = (f"{width}x{height} ({count})" for (height, width), count in report.image_sizes)
    headers = ["class", "min", "5%", "median", "95%", "max", "width/height"]
    rows = [
        [name, *(f"{size:.0f}" for size in sizes.percentiles), f"{sizes.median_aspect_ratio:.2f}"]
        for name, sizes in report.box_sizes.items()
    ]
    lines = [
        f"Image sizes: {format_list(image_sizes, max_count=4)}",
        "Box sizes, as the square root of the area in pixels:",
        format_table(headers, rows, right_aligned=range(1, len(headers))),
    ]
    return "\n".join(lines)


def _format_coverage(scale: ScaleCoverage, classes: list[str]) -> str:
    coverage = scale.coverage
    headers = ["class", *(f"IoU >= {iou}" for iou in COVERAGE_IOU_THRESHOLDS), "median IoU"]
    rows = []
    for name, ious in group_by_class(coverage.best_ious, coverage.class_ids, classes).items():
        fractions = [f"{np.mean(ious >= threshold):.1%}" for threshold in COVERAGE_IOU_THRESHOLDS]
        rows.append([name, *fractions, f"{np.median(ious):.2f}"])
    lines = [
        f"Anchor coverage: {scale.anchors_name}, at scale {scale.short_side} and at most "
        f"{scale.max_size} pixels",
        format_table(headers, rows, right_aligned=range(1, len(headers))),
    ]
    if coverage.examples_without_anchors:
        lines.append("No anchor fits inside these images, so they give the RPN no training signal:")
        lines += [f"    {example.image_path}" for example in coverage.examples_without_anchors]
    return "\n".join(lines)


def _format_issues(report: DatasetReport) -> str:
    sections = [textwrap.indent(warning, "  ") for warning in report.warnings]
    if report.dataset.issues:
        sections.append(summarize_issues(report.dataset.issues))
    return "\n".join(["Problems:", *sections]) if sections else "No problems found."
