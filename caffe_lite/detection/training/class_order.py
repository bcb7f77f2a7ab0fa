"""The assignment of class names to the outputs of a net that is about to be trained."""

import logging
from collections.abc import Sequence
from pathlib import Path

from caffe_lite.datasets.dataset import Dataset
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.inference.default_classes import find_published_classes
from caffe_lite.detection.training.weights.shared_classes import (
    find_new_classes,
    order_classes_like_head,
)
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.parameters import describe_shape_mismatch
from caffe_lite.structures.class_matching import (
    build_class_list,
    find_case_variants,
    find_missing_classes,
    match_classes,
)

log = logging.getLogger("caffe_lite")

_BACKGROUND_NAME = "__background__"
_MAX_LISTED_CLASSES = 100


def check_user_classes(user_classes: Sequence[str], data_classes: Sequence[str]) -> None:
    """Raise unless `user_classes` are distinct names, without the background."""
    if isinstance(user_classes, str):
        raise CaffeError(f"classes must be a list of names, not the string '{user_classes}'")
    names = _format_classes(user_classes)
    if not all(user_classes) or _BACKGROUND_NAME in user_classes:
        raise CaffeError(f"--classes must hold no empty name and no background, but is: {names}")
    if len(build_class_list(user_classes, find_case_variants(data_classes))) < len(user_classes):
        raise CaffeError(f"--classes names a class twice: {names}")


def check_resumed_classes(
    state_path: Path,
    run_classes: Sequence[str],
    data_classes: Sequence[str],
    user_classes: Sequence[str],
) -> None:
    """Raise if the data or --classes contradict the classes of the run that is being resumed."""
    if new_classes := find_missing_classes(run_classes, data_classes):
        raise CaffeError(
            f"{state_path}: that run did not have the classes {format_list(new_classes)}. To train "
            "its weights on other data, use --weights"
        )
    indices = [index for index in match_classes(run_classes, user_classes) if index >= 0]
    if indices != sorted(indices):
        raise CaffeError(
            f"{state_path}: that run's classes are {_format_classes(run_classes)}, but --classes "
            "has another order. Leave out --classes"
        )


def choose_classes(
    graph: Graph,
    output_count: int | None,
    data_classes: list[str],
    weights: Weights | None,
    user_classes: Sequence[str],
) -> list[str]:
    """Return the names of the net's outputs after the background.

    Args:
        graph: The training net, with its shapes inferred.
        output_count: The number of classes that it scores, with the background; None for an RPN.
        data_classes: The dataset's classes, each of which gets an output.
        weights: The initial weights. If their head is loaded, its class order is preserved.
        user_classes: The order that the user gave, or an empty sequence.

    Raises:
        CaffeError: The order of a loaded head is unknown, or `user_classes` contradict the rest.
    """
    head_matches = _match_stored_heads(graph, weights) if weights else []
    head_weights = weights if any(head_matches) else None
    if user_classes:
        # They may describe a stored head of another size, whose rows are copied by name.
        may_name_stored_head = not head_weights and (head_matches or not output_count)
        is_too_long = output_count and len(user_classes) >= output_count
        if may_name_stored_head and (is_too_long or find_new_classes(user_classes, data_classes)):
            unused_classes = find_new_classes(data_classes, user_classes)
            used_classes = [name for name in user_classes if name not in unused_classes]
            return order_classes_like_head(used_classes, data_classes)
        _check_user_order(user_classes, output_count, data_classes, head_weights)
        return order_classes_like_head(list(user_classes), data_classes)
    if head_weights and output_count:
        return _infer_order_of_head(graph, output_count, data_classes, head_weights)
    return data_classes


def log_classes(dataset: Dataset, classes: Sequence[str], output_count: int | None) -> None:
    """Log the training set's size and classes, and whether some of the net's outputs are unused."""
    image_count = len(dataset.examples)
    log.info("%s: %d images; classes: %s", dataset.name, image_count, _format_classes(classes))
    if output_count and output_count > len(classes) + 1:
        log.info(
            "Note: the net scores %d classes and the data has %d, each counting the "
            "background. The other outputs stay unused.",
            output_count,
            len(classes) + 1,
        )


def _match_stored_heads(graph: Graph, weights: Weights) -> list[bool]:
    """Return whether each per-class layer in `weights` has the shapes that the net needs."""
    spec = analyze_graph(graph)
    heads = spec.classifiers
    if not graph.context.cfg.TRAIN.AGNOSTIC:
        heads += spec.regressors
    stored_layers = {layer.name: layer for layer in weights.layers if layer.blobs}
    matches = []
    for head in heads:
        if stored_layer := stored_layers.get(head.layer.name):
            shapes = [param.shape for param in head.params]
            matches.append(describe_shape_mismatch(shapes, stored_layer, weights.origin) is None)
    return matches


def _infer_order_of_head(
    graph: Graph, output_count: int, data_classes: list[str], weights: Weights
) -> list[str]:
    if 0 < len(weights.info.classes) < output_count:
        return order_classes_like_head(weights.info.classes, data_classes)
    if output_count == 2:
        return data_classes
    regressors = list(analyze_graph(graph).regressors)
    published_classes = find_published_classes(weights, regressors, output_count)
    if published_classes and not find_new_classes(published_classes, data_classes):
        return order_classes_like_head(list(published_classes), data_classes)
    raise CaffeError(
        f"{weights.origin or 'the initial weights'}: the head for {output_count - 1} classes "
        "would be kept, but the file holds no class names. Give them in the order of the head's "
        "outputs, without the background: --classes A,B,... The data has "
        f"{_format_classes(data_classes)}; if the head learned none of those, list them in any "
        "order"
    )


def _check_user_order(
    user_classes: Sequence[str],
    output_count: int | None,
    data_classes: Sequence[str],
    head_weights: Weights | None,
) -> None:
    if output_count and len(user_classes) >= output_count:
        raise CaffeError(
            f"--classes names {len(user_classes)} classes, but the net scores {output_count - 1} "
            "and the background"
        )
    if new_classes := find_new_classes(user_classes, data_classes):
        raise CaffeError(
            f"--classes lacks these classes of the data: {_format_classes(new_classes)}. Add each "
            "at the index of the output that is to learn it"
        )
    if head_weights:
        stored_classes = head_weights.info.classes
        stored_indices = match_classes(stored_classes, user_classes)
        if any(stored not in (-1, index) for index, stored in enumerate(stored_indices)):
            raise CaffeError(
                f"{head_weights.origin}: the head is kept, and its classes are "
                f"{_format_classes(stored_classes)}, but --classes has another order. Leave out "
                "--classes"
            )


def _format_classes(classes: Sequence[str]) -> str:
    return format_list(classes, _MAX_LISTED_CLASSES)
