"""The report's table of each class's AP and precision-recall curve."""

from typing import NamedTuple

import numpy as np

from caffe_lite.errors import format_list
from caffe_lite.evaluation.evaluator import Evaluation
from caffe_lite.evaluation.voc import PrecisionRecallCurve
from caffe_lite.visualization.report.charts import (
    COLOR_COUNT,
    UNIT_AXIS,
    LineChart,
    build_line_chart,
)

_MAX_ROWS = 2000
_CHART_SAMPLE_COUNT = 200
_THUMBNAIL_SAMPLE_COUNT = 21
_THUMBNAIL_WIDTH = 60
_THUMBNAIL_HEIGHT = 30


class ClassRow(NamedTuple):
    """One class of the table. `ap` is None if the dataset has no object of the class."""

    name: str
    is_unknown: bool
    ap: float | None
    gt_count: int
    max_recall: float
    thumbnail_points: str
    """The outline of the curve, as the `points` of an SVG polygon."""


class ClassTable(NamedTuple):
    """The rows by ascending AP, and the curves of the classes with the most objects."""

    rows: list[ClassRow]
    omitted_names: str
    """An abbreviated list of the classes that did not fit in `rows`."""
    chart: LineChart | None


def build_class_table(evaluation: Evaluation) -> ClassTable | None:
    """Return the table, or None if the dataset is not annotated."""
    curves = evaluation.curves
    if not curves:
        return None
    class_aps = evaluation.compute_class_aps()
    defined_aps = {name: ap for name, ap in class_aps.items() if ap is not None}
    names = sorted(defined_aps, key=lambda name: defined_aps[name])
    names += [name for name in curves if name not in defined_aps]
    unknown_classes = set(evaluation.unknown_classes)
    rows = [
        ClassRow(
            name=name,
            is_unknown=name in unknown_classes,
            ap=class_aps[name],
            gt_count=curves[name].gt_count,
            max_recall=curves[name].recall.max(initial=0),
            thumbnail_points=_format_thumbnail_points(curves[name]),
        )
        for name in names[:_MAX_ROWS]
    ]

    frequent_names = sorted(defined_aps, key=lambda name: -curves[name].gt_count)[:COLOR_COUNT]
    title = "Precision and recall"
    if len(defined_aps) > COLOR_COUNT:
        title += f", {COLOR_COUNT} most frequent classes"
    series = {name: _sample_envelope(curves[name], _CHART_SAMPLE_COUNT) for name in frequent_names}
    chart = build_line_chart(title, series, x_label="recall", x_axis=UNIT_AXIS, y_axis=UNIT_AXIS)
    return ClassTable(rows, format_list(names[_MAX_ROWS:], max_count=3), chart)


def _format_thumbnail_points(curve: PrecisionRecallCurve) -> str:
    points = [(0, 0), *_sample_envelope(curve, _THUMBNAIL_SAMPLE_COUNT).tolist(), (1, 0)]
    return " ".join(
        f"{_THUMBNAIL_WIDTH * recall:.0f},{_THUMBNAIL_HEIGHT * (1 - precision):.0f}"
        for recall, precision in points
    )


def _sample_envelope(curve: PrecisionRecallCurve, sample_count: int) -> np.ndarray:
    """Return (sample_count, 2) recalls and precisions. Precision is 0 beyond the last recall."""
    recalls = np.linspace(0, 1, sample_count)
    precisions = np.append(curve.envelope, 0)[np.searchsorted(curve.recall, recalls)]
    return np.stack([recalls, precisions], 1)
