"""The means and standard deviations of a training set's box targets, measured before training."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.device import Shape
from caffe_lite.detection.architectures.components import AnchorLevel, select_builtin
from caffe_lite.detection.architectures.protocols import RoIDataLayer
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.training.checks.net_checks import get_data_layer
from caffe_lite.detection.training.data_loader import DataLoader
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.graph import Graph

log = logging.getLogger("caffe_lite")

_MIN_STD = 1e-3
_ImageTargets = tuple[np.ndarray, np.ndarray]
"""The (R,) class indices and (R, 4) deltas of one image."""


def measure_target_statistics(graph: Graph, data_loader: DataLoader, known_info: ModelInfo) -> None:
    """Measure the statistics that the settings do not precompute, and pass them to the layers.

    Statistics in `known_info` are used instead, since a resumed run's regressors predict in their
    units. The anchors' statistics are stored in the graph's TRAIN.RPN_NORMALIZE_ settings.
    """
    train_cfg = graph.context.cfg.TRAIN
    if train_cfg.BBOX_NORMALIZE_TARGETS and not train_cfg.BBOX_NORMALIZE_TARGETS_PRECOMPUTED:
        _set_roi_statistics(graph, data_loader, known_info)
    if train_cfg.RPN_NORMALIZE_TARGETS and not train_cfg.RPN_NORMALIZE_TARGETS_PRECOMPUTED:
        _set_anchor_statistics(graph, data_loader, known_info)


def _set_roi_statistics(graph: Graph, data_loader: DataLoader, known_info: ModelInfo) -> None:
    data_layer = get_data_layer(graph)
    has_box_targets = len(data_layer.node.tops) > 3
    if not has_box_targets:
        return
    train_cfg = graph.context.cfg.TRAIN
    layer = data_layer.layer
    means, stds = np.reshape([known_info.box_means, known_info.box_stds], (2, -1, 4))
    if len(means) != layer.box_class_count:
        means, stds = _compute_statistics(
            _iterate_roi_targets(layer, data_loader),
            class_count=layer.box_class_count,
            default_means=train_cfg.BBOX_NORMALIZE_MEANS,
            default_stds=train_cfg.BBOX_NORMALIZE_STDS,
        )
        quoted_classes = [f"'{name}'" for name in data_loader.classes]
        subjects = ["all classes"] if train_cfg.AGNOSTIC else quoted_classes
        for subject, class_means, class_stds in zip(subjects, means[1:], stds[1:]):
            _log_statistics(subject, class_means, class_stds)
    layer.target_statistics = means, stds


def _set_anchor_statistics(graph: Graph, data_loader: DataLoader, known_info: ModelInfo) -> None:
    levels = select_builtin(analyze_graph(graph).anchor_levels)
    if not levels:
        return
    train_cfg = graph.context.cfg.TRAIN
    means, stds = np.array([known_info.rpn_means, known_info.rpn_stds])
    if not stds.size:
        statistics = _compute_statistics(
            _iterate_anchor_targets(graph, levels, data_loader),
            class_count=2,
            default_means=train_cfg.RPN_NORMALIZE_MEANS,
            default_stds=train_cfg.RPN_NORMALIZE_STDS,
        )
        means, stds = statistics[:, 1]
        _log_statistics("the anchors", means, stds)
    train_cfg.RPN_NORMALIZE_MEANS = tuple(means.tolist())
    train_cfg.RPN_NORMALIZE_STDS = tuple(stds.tolist())


def _iterate_roi_targets(layer: RoIDataLayer, data_loader: DataLoader) -> Iterator[_ImageTargets]:
    # These targets are computed in the image's pixels, so they are the same at every scale.
    for labels in data_loader.iterate_labels(data_loader.cfg.TRAIN.SCALES[:1]):
        boxes = np.concatenate([labels.gt_boxes[:, :4], labels.proposals])
        yield layer.compute_box_targets(get_cpu_ops(), boxes, labels.gt_boxes)


def _iterate_anchor_targets(
    graph: Graph, levels: Sequence[AnchorLevel], data_loader: DataLoader
) -> Iterator[_ImageTargets]:
    data = get_data_layer(graph).node.tops[0]
    batch_size = graph.infer_shapes()[data][0]

    @functools.cache
    def infer_map_sizes(height: int, width: int) -> list[Shape]:
        shapes = graph.infer_shapes({data.name: (batch_size, 3, height, width)})
        return [shapes[level.scores][2:] for level in levels]

    for labels in data_loader.iterate_labels(data_loader.cfg.TRAIN.SCALES):
        im_info = labels.im_info[0]
        gt_boxes = labels.gt_boxes[:, :4]
        for level, map_size in zip(levels, infer_map_sizes(int(im_info[0]), int(im_info[1]))):
            deltas = level.layer.compute_foreground_deltas(
                get_cpu_ops(), map_size, im_info, gt_boxes
            )
            yield np.ones(len(deltas), int), deltas


def _compute_statistics(
    targets: Iterable[_ImageTargets],
    *,
    class_count: int,
    default_means: Sequence[float],
    default_stds: Sequence[float],
) -> np.ndarray:
    """Return each class's means and stds, with shape (2, class_count, 4).

    The background, and any delta that does not vary, get the defaults.
    """
    log.info("Measuring the box targets")
    power_sums = np.zeros((3, class_count, 4))
    with get_cpu_ops().activate():
        for labels, deltas in targets:
            is_foreground = labels > 0
            foreground_deltas = deltas[is_foreground].astype(np.float64)
            for power, power_sum in enumerate(power_sums):
                np.add.at(power_sum, labels[is_foreground], foreground_deltas**power)
    means, mean_squares = power_sums[1:] / np.maximum(power_sums[0], 1)
    stds = np.sqrt(np.maximum(mean_squares - means**2, 0))
    defaults = np.array([default_means, default_stds])[:, None]
    return np.where(stds < _MIN_STD, defaults, [means, stds])


def _log_statistics(subject: str, means: np.ndarray, stds: np.ndarray) -> None:
    log.info("  of %s: means %s, deviations %s", subject, _format_row(means), _format_row(stds))


def _format_row(values: np.ndarray) -> str:
    return " ".join(f"{value:.4f}" for value in values)
