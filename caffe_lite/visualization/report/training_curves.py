"""The report's charts of a training run."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from caffe_lite.evaluation.metrics_log import MetricsRow, find_best_row, get_validation_score
from caffe_lite.visualization.report.charts import (
    UNIT_AXIS,
    Axis,
    LineChart,
    Marker,
    build_line_chart,
)


def find_best_validation(metrics: Sequence[MetricsRow]) -> Marker | None:
    """Return the iteration and the score of the best validation, or None if there was none."""
    best_row = find_best_row(metrics)
    if not best_row:
        return None
    iteration = best_row["iteration"]
    score = get_validation_score(best_row) or 0
    return Marker(iteration, score, f"Best: {score:.3f} at iteration {iteration:,}")


def build_training_charts(metrics: Sequence[MetricsRow]) -> list[LineChart]:
    """Chart the validation score, the losses and the learning rate, where `metrics` has them."""
    if not metrics:
        return []
    x_axis = Axis.from_values(np.array([row["iteration"] for row in metrics]))
    build_chart = functools.partial(build_line_chart, x_label="iteration", x_axis=x_axis)

    def get_points(key: str) -> list[tuple[int, float]]:
        return [(row["iteration"], row.get(key, np.nan)) for row in metrics]

    loss_terms = defaultdict(list)
    for row in metrics:
        for name, loss in row.get("losses", {}).items():
            loss_terms[name].append((row["iteration"], loss))
    best_validation = find_best_validation(metrics)
    charts = [
        build_chart(title, {title: get_points(key)}, y_axis=UNIT_AXIS, marker=best_validation)
        for title, key in (("Validation mAP", "mAP"), ("Validation recall", "recall"))
    ]
    charts += [
        build_chart("Loss", {"Loss": get_points("loss")}, prefer_logarithmic=True),
        build_chart("Loss terms", loss_terms, prefer_logarithmic=True),
        build_chart("Learning rate", {"Learning rate": get_points("lr")}),
    ]
    return [chart for chart in charts if chart]
