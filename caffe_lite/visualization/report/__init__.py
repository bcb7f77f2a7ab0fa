"""A training run and its evaluation, as one HTML file that needs no network and no scripts.

The modules of this package compute plain values, and the Jinja2 templates in `templates/` turn
them into markup. Autoescaping is on, so users' class and file names always remain text.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jinja2

from caffe_lite.evaluation.detection_limits import describe_capped_detections
from caffe_lite.evaluation.evaluator import Evaluation, format_ap
from caffe_lite.evaluation.metrics_log import MetricsRow
from caffe_lite.evaluation.voc import IOU_THRESHOLD
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import write_file
from caffe_lite.visualization.report.class_table import build_class_table
from caffe_lite.visualization.report.error_analysis import SCORE_THRESHOLD
from caffe_lite.visualization.report.galleries import build_error_galleries, build_samples
from caffe_lite.visualization.report.training_curves import (
    build_training_charts,
    find_best_validation,
)


class _Headline(NamedTuple):
    mean_ap: float | None
    notes: list[str]


def write_report(
    path: PathLike,
    title: str,
    metadata: Mapping[str, str],
    metrics: Sequence[MetricsRow],
    evaluation: Evaluation | None,
) -> None:
    """Write the report. A section that has no data is omitted.

    Args:
        path: The HTML file to write.
        title: The page's heading.
        metadata: Names and values that describe the run, such as its dataset and its weights.
        metrics: The rows of metrics.jsonl, for the training curves.
        evaluation: The source of the class table, the samples and the errors.
    """
    page = _load_template().render(
        title=title,
        metadata=metadata,
        headline=_build_headline(metrics, evaluation),
        training_charts=build_training_charts(metrics),
        evaluation=evaluation,
        class_table=build_class_table(evaluation) if evaluation else None,
        samples=build_samples(evaluation) if evaluation else [],
        error_galleries=build_error_galleries(evaluation) if evaluation else [],
        iou_threshold=IOU_THRESHOLD,
        score_threshold=SCORE_THRESHOLD,
    )
    # A file name may hold bytes that are not UTF-8.
    write_file(path, page.encode(errors="backslashreplace"))


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        ap=functools.partial(format_ap, digits=3),
        coordinate="{:.1f}".format,
        percent="{:.0%}".format,
        thousands="{:,}".format,
    )
    return environment.get_template("report.html")


def _build_headline(metrics: Sequence[MetricsRow], evaluation: Evaluation | None) -> _Headline:
    if not evaluation:
        if best := find_best_validation(metrics):
            return _Headline(best.y, [f"The best in validation, at iteration {best.x:,}"])
        return _Headline(None, ["Nothing was evaluated."])

    dataset = evaluation.dataset
    if evaluation.is_annotated:
        gt_count = sum(curve.gt_count for curve in evaluation.curves.values())
        notes = [
            f"{dataset.name}: {len(dataset.examples):,} images, {gt_count:,} objects",
            evaluation.metric_description,
        ]
    else:
        notes = [f"{dataset.name} is not annotated."]
    mean_ap = evaluation.compute_mean_ap()
    if mean_ap is not None and dataset.metric == "area":
        eleven_point_mean = evaluation.compute_mean_ap(eleven_point=True)
        notes.append(f"{format_ap(eleven_point_mean, 3)} by VOC 2007's 11 points")
    elif mean_ap is not None and dataset.metric == "coco":
        notes.append(f"{format_ap(evaluation.coco_scores.mean_ap_at_iou_50, 3)} at IoU 0.50")
    if message := describe_capped_detections(dataset.examples, evaluation.detections):
        notes.append(message)
    return _Headline(mean_ap, notes)
