"""The check that users' target layers normalize their box targets as the settings say.

Statistics are (2, 4) arrays: the means and the standard deviations of dx, dy, dw and dh.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.config import Config, get_default_values
from caffe_lite.detection.architectures.analysis.target_flow import BoxTargets
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.training.checks.target_probe import measure_normalization
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.net import Net

_UNNORMALIZED = np.array([[0.0] * 4, [1.0] * 4])
_MEAN_ABSOLUTE_TOLERANCE = 0.01
_STD_RELATIVE_TOLERANCE = 0.05


class _SettingKeys(NamedTuple):
    enabled: str
    means: str
    stds: str


_ROI_KEYS = _SettingKeys(
    "TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED",
    "TRAIN.BBOX_NORMALIZE_MEANS",
    "TRAIN.BBOX_NORMALIZE_STDS",
)
_ANCHOR_KEYS = _SettingKeys(
    "TRAIN.RPN_NORMALIZE_TARGETS", "TRAIN.RPN_NORMALIZE_MEANS", "TRAIN.RPN_NORMALIZE_STDS"
)


def check_custom_targets(net: Net, is_resumed: bool) -> None:
    """Raise if snapshots would fold another normalization than a custom layer applies.

    A layer of RoI targets that cannot be measured passes only if the user has stated the setting,
    or if `is_resumed`. TRAIN.ALLOW_TARGET_MISMATCH disables the check.
    """
    cfg = net.cfg
    if cfg.TRAIN.ALLOW_TARGET_MISMATCH:
        return
    proposal_layers = analyze_graph(net.graph).proposal_layers
    has_custom_proposals = not all(proposals.is_builtin for proposals in proposal_layers)
    for targets in _find_custom_targets(net.graph):
        keys = _get_setting_keys(targets)
        configured = _get_configured_statistics(targets, cfg)
        if targets.are_for_anchors and has_custom_proposals and configured is None:
            continue  # Nothing is folded, and the user's proposal layer decodes the deltas.
        measured = measure_normalization(net.graph, targets, net.plan.shapes, cfg)
        if measured is None:
            is_stated = keys.enabled in cfg.get_explicit_keys()
            if not (targets.are_for_anchors or is_resumed or is_stated):
                raise targets.node.create_error(
                    "whether this layer normalizes its box targets could not be measured. If it "
                    f"does not, --set {keys.enabled} False. If it does, set that to True, and "
                    f"{keys.means} and {keys.stds} to its values",
                    "python_param",
                )
        elif not _are_close(measured, _UNNORMALIZED if configured is None else configured):
            message = _describe_mismatch(measured, configured, keys)
            raise targets.node.create_error(message, "python_param")


def record_custom_target_encoding(graph: Graph, info: ModelInfo) -> None:
    """Record in `info` the normalization that the settings prescribe for custom target layers."""
    for targets in _find_custom_targets(graph):
        _record_statistics(targets, graph.context.cfg, info)


def infer_trained_form(
    net: Net, run_info: ModelInfo, run_settings: Mapping[str, Any], current_info: ModelInfo
) -> ModelInfo:
    """Return `run_info`, a solver state's record, with the normalization that its run applied.

    The record holds only what that run assumed of custom layers. A layer that behaves under
    `run_settings` as it does now has trained its regressor in the form of `current_info`.
    """
    info = replace(run_info)
    run_values = get_default_values() | dict(run_settings)
    for targets in _find_custom_targets(net.graph):
        run_cfg = net.cfg.copy()
        run_cfg.update({key: run_values[key] for key in _get_setting_keys(targets)})
        earlier = measure_normalization(net.graph, targets, net.plan.shapes, run_cfg)
        current = measure_normalization(net.graph, targets, net.plan.shapes, net.cfg)
        if earlier is None or current is None or not _are_close(earlier, current):
            _record_statistics(targets, run_cfg, info)
        elif targets.are_for_anchors:
            info.rpn_means = current_info.rpn_means
            info.rpn_stds = current_info.rpn_stds
        else:
            info.box_form = current_info.box_form
            info.box_means = current_info.box_means
            info.box_stds = current_info.box_stds
    return info


def _find_custom_targets(graph: Graph) -> list[BoxTargets]:
    return [
        targets
        for targets in analyze_graph(graph).box_targets
        if targets.node.layer.is_user_defined and targets.node.bottoms
    ]


def _get_setting_keys(targets: BoxTargets) -> _SettingKeys:
    return _ANCHOR_KEYS if targets.are_for_anchors else _ROI_KEYS


def _get_configured_statistics(targets: BoxTargets, cfg: Config) -> np.ndarray | None:
    """Return the statistics that `cfg` prescribes, or None if normalization is off."""
    keys = _get_setting_keys(targets)
    settings = cfg.to_flat_dict()
    return np.array([settings[keys.means], settings[keys.stds]]) if settings[keys.enabled] else None


def _record_statistics(targets: BoxTargets, cfg: Config, info: ModelInfo) -> None:
    statistics = _get_configured_statistics(targets, cfg)
    if statistics is None:
        return
    if targets.are_for_anchors:
        info.rpn_means, info.rpn_stds = statistics.tolist()
    else:
        info.set_box_form((statistics[0], statistics[1]))


def _are_close(measured: np.ndarray, expected: np.ndarray) -> bool:
    """Compare two sets of statistics, except where either is NaN."""
    tolerances = [np.full(4, _MEAN_ABSOLUTE_TOLERANCE), _STD_RELATIVE_TOLERANCE * expected[1]]
    return not (abs(measured - expected) > tolerances).any()


def _describe_mismatch(
    measured: np.ndarray, configured: np.ndarray | None, keys: _SettingKeys
) -> str:
    if _are_close(measured, _UNNORMALIZED):
        finding = f"this layer does not normalize its box targets, but {keys.enabled} is True"
        remedy = f"--set {keys.enabled} False"
    else:
        finding = f"this layer normalizes its box targets by {_format_statistics(measured)}, but "
        if configured is None:
            finding += f"{keys.enabled} is False"
        else:
            finding += f"the settings have {_format_statistics(configured)}"
        remedy = f"--set {keys.enabled} True, with {keys.means} and {keys.stds} as in the layer"
    return (
        f"{finding}, so snapshots would predict wrong boxes. To correct that, {remedy}. All such "
        "layers of a net must normalize alike. If your test net undoes the difference, "
        "--set TRAIN.ALLOW_TARGET_MISMATCH True"
    )


def _format_statistics(statistics: np.ndarray) -> str:
    means, stds = statistics.round(3) + 0.0  # Adding 0 removes the sign of -0.
    return f"means [{_format_row(means)}] and stds [{_format_row(stds)}]"


def _format_row(values: np.ndarray) -> str:
    return ", ".join("?" if np.isnan(value) else f"{value:g}" for value in values)
