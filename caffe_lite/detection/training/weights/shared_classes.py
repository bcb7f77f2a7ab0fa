"""The transfer of a trained head's rows to a head for another set of classes."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from caffe_lite.detection.architectures.analysis.wiring import count_bins, get_num_output
from caffe_lite.detection.architectures.box_normalization import (
    get_box_statistics,
    rescale_rows,
    view_rows_by_output,
)
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.inference.default_classes import find_published_classes
from caffe_lite.errors import format_list
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import LayerWeights, Weights
from caffe_lite.runtime.graph import Graph, Node
from caffe_lite.runtime.net import Net
from caffe_lite.structures.class_matching import (
    find_missing_classes,
    match_classes,
    normalize_class_name,
)

log = logging.getLogger("caffe_lite")

_COCO_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
"""The VOC classes that have another name in COCO."""


class _HeadTransfer(NamedTuple):
    stored_layer: LayerWeights
    rows_per_class: int
    stored_ids: dict[int, int]
    """The stored class index for each of the net's class indices that has one, including 0."""
    is_regressor: bool


class SharedClasses:
    """The stored heads that have another class count than the net's, but some of its classes.

    `layer_name in shared_classes` tells whether that layer is such a head.

    Args:
        graph: The training net, with inferred shapes.
        weights: The initial weights.
        classes: The net's classes, without the background.
        user_classes: The classes of the stored heads, if `weights` do not name them.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        classes: Sequence[str],
        user_classes: Sequence[str] = (),
    ) -> None:
        spec = analyze_graph(graph)
        self._weights = weights
        self._classes = classes
        self._user_classes = user_classes
        self._regressors = list(spec.regressors)
        self._transfers: dict[str, _HeadTransfer] = {}
        for head in spec.classifiers:
            self._plan_transfer(head, outputs_per_class=1)
        if not graph.context.cfg.TRAIN.AGNOSTIC:  # Such a regressor has no rows for each class.
            for head in spec.regressors:
                self._plan_transfer(head, outputs_per_class=4)

    def __contains__(self, layer_name: str) -> bool:
        return layer_name in self._transfers

    def copy_into(self, net: Net, form: ModelInfo) -> None:
        """Copy the rows of the background and the shared classes, with regressors in `form`.

        The other rows keep the values of their fillers.
        """
        for head in net.graph.nodes:
            if head.layer.name in self and head.params:
                self._copy_rows(head, self._transfers[head.layer.name], form)

    def _plan_transfer(self, head: Node, *, outputs_per_class: int) -> None:
        name = head.layer.name
        stored_layer = {layer.name: layer for layer in self._weights.layers}.get(name)
        if stored_layer is None:
            return
        rows_per_class = outputs_per_class * count_bins(head)
        class_count = _infer_stored_class_count(head, stored_layer, rows_per_class)
        if class_count is None or class_count * rows_per_class == get_num_output(head):
            return
        if class_count == 2 and len(self._weights.info.classes) > 1:  # A class-agnostic regressor.
            return
        indices = _match_any_spelling(self._get_stored_classes(class_count), self._classes)
        stored_ids = {
            class_id: index + 1 for class_id, index in enumerate(indices, 1) if index >= 0
        }
        if stored_ids:
            self._transfers[name] = _HeadTransfer(
                stored_layer, rows_per_class, {0: 0} | stored_ids, head in self._regressors
            )

    def _get_stored_classes(self, class_count: int) -> Sequence[str]:
        """Return the foreground classes of a stored head that has `class_count` with background."""
        assumed_classes = self._user_classes
        if len(assumed_classes) < class_count - 1:
            assumed_classes = find_published_classes(self._weights, self._regressors, class_count)
        return (self._weights.info.classes or assumed_classes)[: class_count - 1]

    def _copy_rows(self, head: Node, transfer: _HeadTransfer, form: ModelInfo) -> None:
        net_indices = _get_row_indices(transfer.stored_ids.keys(), transfer.rows_per_class)
        stored_indices = _get_row_indices(transfer.stored_ids.values(), transfer.rows_per_class)
        stored_blobs = view_rows_by_output(transfer.stored_layer.blobs, head)
        net_blobs = view_rows_by_output([blob.data for blob in head.layer.blobs], head)
        copied_rows = [blob[stored_indices] for blob in stored_blobs]
        if transfer.is_regressor:
            bin_count = count_bins(head)
            stored_form = self._weights.info
            old = get_box_statistics(stored_form).expand_to_channels(
                len(stored_blobs[0]), bin_count
            )
            new = get_box_statistics(form).expand_to_channels(len(net_blobs[0]), bin_count)
            rescale_rows(copied_rows, head, old[:, stored_indices], new[:, net_indices])
        for blob, rows in zip(net_blobs, copied_rows):
            blob[net_indices] = rows
        names = [self._classes[class_id - 1] for class_id in transfer.stored_ids if class_id]
        log.info(
            "Layer '%s' keeps its rows for the background and: %s",
            head.layer.name,
            format_list(names, 20),
        )


def order_classes_like_head(head_classes: list[str], data_classes: list[str]) -> list[str]:
    """Return the names for the outputs of a loaded head that is trained on `data_classes`.

    A class that the head knows keeps its index, under the data's spelling. Each new class takes the
    index of a class that the data lacks, or else is appended.
    """
    new_spellings = {
        _get_canonical_key(name): name for name in find_missing_classes(head_classes, data_classes)
    }
    absent_names = set(find_missing_classes(data_classes, head_classes))
    head_classes = [
        new_spellings.pop(_get_canonical_key(name), name) if name in absent_names else name
        for name in head_classes
    ]
    new_names = find_missing_classes(head_classes, data_classes)
    unused_names = find_missing_classes(data_classes, head_classes)
    replacements = dict(zip(unused_names, new_names))
    classes = [replacements.get(name, name) for name in head_classes]
    classes += new_names[len(unused_names) :]
    unreplaced_names = set(unused_names[len(new_names) :])
    while new_names and classes[-1] in unreplaced_names:
        classes.pop()
    return classes


def find_new_classes(known_classes: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the `names` that are not among `known_classes`, in VOC's spelling or in COCO's."""
    unmatched_names = find_missing_classes(known_classes, names)
    indices = _match_any_spelling(known_classes, unmatched_names)
    return [name for name, index in zip(unmatched_names, indices) if index < 0]


def _infer_stored_class_count(
    head: Node, stored_layer: LayerWeights, rows_per_class: int
) -> int | None:
    """Return the class count at which `head` would have the stored sizes, if there is one."""
    # Only a bias distinguishes another class count from another number of inputs.
    if not len(stored_layer.blobs) == len(head.params) == 2:
        return None
    counts = {
        blob.size / (rows_per_class * math.prod(param.shape) // get_num_output(head))
        for blob, param in zip(stored_layer.blobs, head.params)
    }
    return int(counts.pop()) if len(counts) == 1 else None


def _get_row_indices(class_ids: Iterable[int], rows_per_class: int) -> np.ndarray:
    first_rows = rows_per_class * np.array(list(class_ids))
    return np.add.outer(first_rows, np.arange(rows_per_class)).ravel()


def _match_any_spelling(known_classes: Sequence[str], names: Sequence[str]) -> list[int]:
    return match_classes(map(_respell_as_coco, known_classes), map(_respell_as_coco, names))


def _respell_as_coco(name: str) -> str:
    return _COCO_SPELLINGS.get(normalize_class_name(name), name)


def _get_canonical_key(name: str) -> str:
    return normalize_class_name(_respell_as_coco(name))
