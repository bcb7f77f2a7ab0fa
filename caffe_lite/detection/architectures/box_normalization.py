"""Conversion between the two forms of a box regressor, the RoI head's or the RPN's.

In training, a regressor predicts *normalized* deltas, (delta - mean) / std. In a snapshot, the
means and stds are *folded* into its weights, so that it predicts the deltas themselves. A
`ModelInfo` records the form.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from caffe_lite.detection.architectures.analysis.wiring import count_bins
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import LayerWeights, Weights
from caffe_lite.runtime.graph import Graph, Node

_FORM_FIELDS = ("box_form", "box_means", "box_stds", "rpn_means", "rpn_stds")


class DeltaStatistics(NamedTuple):
    """The affine map from a regressor's outputs to deltas: output * std + mean.

    Each tuple holds four values or four per class, and repeats along the outputs. The default is
    the identity, which describes a folded regressor.
    """

    means: tuple[float, ...] = (0, 0, 0, 0)
    stds: tuple[float, ...] = (1, 1, 1, 1)

    def expand_to_channels(self, channel_count: int, bin_count: int = 1) -> np.ndarray:
        """Return (2, `channel_count`) float64 means and stds, for `bin_count` bins per output."""
        output_count = channel_count // bin_count
        per_output = np.array([np.resize(values, output_count) for values in self], np.float64)
        return np.repeat(per_output, bin_count, axis=1)


def get_box_statistics(info: ModelInfo) -> DeltaStatistics:
    """Return the statistics of the RoI heads' regressors."""
    if info.box_form != "normalized":
        return DeltaStatistics()
    return DeltaStatistics(tuple(info.box_means), tuple(info.box_stds))


def _get_rpn_statistics(info: ModelInfo) -> DeltaStatistics:
    if not info.rpn_stds:
        return DeltaStatistics()
    return DeltaStatistics(tuple(info.rpn_means), tuple(info.rpn_stds))


def get_folded_form(info: ModelInfo) -> ModelInfo:
    """Return the form of a snapshot of the weights that `info` describes."""
    return ModelInfo(box_form="folded" if info.box_form else None)


def get_inference_form(info: ModelInfo) -> ModelInfo:
    """Return `info` with a folded RPN, as a test net's proposal layer requires.

    The RoI heads keep their form, since postprocessing applies their statistics.
    """
    return replace(info, rpn_means=[], rpn_stds=[])


def find_regressors_to_convert(
    graph: Graph, old_form: ModelInfo, new_form: ModelInfo
) -> dict[Node, tuple[DeltaStatistics, DeltaStatistics]]:
    """Return the regressors whose statistics differ between the forms, with the old and new ones.

    Raises:
        CaffeError: If the graph does not allow such a regressor to be converted.
    """
    spec = analyze_graph(graph)
    regressors: dict[Node, tuple[DeltaStatistics, DeltaStatistics]] = {}
    for find_regressors, get_statistics in (
        (spec.find_foldable_box_regressors, get_box_statistics),
        (spec.find_foldable_rpn_regressors, _get_rpn_statistics),
    ):
        old = get_statistics(old_form)
        new = get_statistics(new_form)
        if old != new:
            nodes = find_regressors(has_means=any(old.means + new.means))
            regressors |= dict.fromkeys(nodes, (old, new))
    return regressors


def convert_regressors(weights: Weights, graph: Graph, form: ModelInfo) -> Weights:
    """Return `weights` with the regressors in `form`. Weights that record no form are folded."""
    layers = list(weights.layers)
    for regressor, (old, new) in find_regressors_to_convert(graph, weights.info, form).items():
        expected_sizes = [math.prod(param.shape) for param in regressor.params]
        for index, layer in enumerate(layers):
            sizes = [blob.size for blob in layer.blobs]
            # A layer of another size stays as it is, and loading it reports the mismatch.
            if layer.name == regressor.layer.name and sizes == expected_sizes:
                layers[index] = _convert_layer(layer, regressor, old, new)
    info = replace(weights.info, **{name: getattr(form, name) for name in _FORM_FIELDS})
    return replace(weights, layers=layers, info=info)


def view_rows_by_output(blobs: list[np.ndarray], weight_layer: Node) -> list[np.ndarray]:
    """Return (outputs, inputs) and (outputs, 1) views of the weights and the optional bias.

    `blobs` have the layout and input size of `weight_layer`, but any number of outputs.
    """
    shape = weight_layer.params[0].shape
    if weight_layer.layer.spec.inner_product_param.transpose:
        matrix = blobs[0].reshape(shape[0], -1).T
    else:
        matrix = blobs[0].reshape(-1, math.prod(shape[1:]))
    return [matrix, *(bias.reshape(-1, 1) for bias in blobs[1:])]


def rescale_rows(rows: list[np.ndarray], regressor: Node, old: np.ndarray, new: np.ndarray) -> None:
    """Convert a regressor's weights and bias in place.

    Args:
        rows: The result of `view_rows_by_output`.
        regressor: The layer, for error messages.
        old: The present (2, outputs) means and stds, from `DeltaStatistics.expand_to_channels`.
        new: The means and stds to convert to.
    """
    matrix, *biases = rows
    old_means, old_stds = old
    new_means, new_stds = new
    scale = (old_stds / new_stds)[:, None]
    shift = ((old_means - new_means) / new_stds)[:, None]
    if len(scale) % 4 or (not biases and shift.any()):
        raise regressor.create_error(
            "to fold the means and stds of its targets, a box regressor needs a bias, and 4 "
            "outputs for each class"
        )
    matrix[...] = matrix * scale
    for bias in biases:
        bias[...] = bias * scale + shift


def _convert_layer(
    layer: LayerWeights, regressor: Node, old: DeltaStatistics, new: DeltaStatistics
) -> LayerWeights:
    blobs = [blob.astype(np.float32) for blob in layer.blobs]
    rows = view_rows_by_output(blobs, regressor)
    channel_count = len(rows[0])
    bin_count = count_bins(regressor)
    rescale_rows(
        rows,
        regressor,
        old.expand_to_channels(channel_count, bin_count),
        new.expand_to_channels(channel_count, bin_count),
    )
    return replace(layer, blobs=blobs)
