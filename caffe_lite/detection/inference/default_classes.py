"""Class names for weights that record none."""

import logging
from collections.abc import Iterable, Sequence

from caffe_lite.detection.architectures.analysis.wiring import find_producer
from caffe_lite.errors import format_list
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.graph import Node, Value
from caffe_lite.structures.class_names import get_standard_classes

log = logging.getLogger("caffe_lite")


def choose_default_classes(weights: Weights, deltas: Value | None, class_count: int) -> list[str]:
    """Return VOC's or COCO's names if the weights fit that dataset, or else class1, class2....

    `class_count` includes the background. `deltas` is the test net's blob of box deltas.
    """
    regressor = find_producer(deltas) if deltas else None
    names = find_published_classes(weights, [regressor] if regressor else [], class_count)
    if not names:
        return [f"class{index}" for index in range(1, class_count)]
    log.info(
        "%s records no class names, so they default to %s. If it was trained on other classes, "
        "give them with --classes",
        weights.origin,
        format_list(names, 3),
    )
    return list(names)


def find_published_classes(
    weights: Weights, regressors: Iterable[Node], class_count: int
) -> Sequence[str]:
    """Return VOC's or COCO's names for a stored head of `class_count` outputs, or else ().

    A box regressor's bias starts at zero, and changes only for classes that have objects. If only
    some have changed, a net for that dataset was trained on fewer, other classes.
    """
    regressor_names = {regressor.layer.name for regressor in regressors}
    for layer in weights.layers:
        has_bias = layer.name in regressor_names and len(layer.blobs) == 2
        if has_bias and layer.blobs[1].size == 4 * class_count:
            is_trained = layer.blobs[1].reshape(class_count, 4)[1:].any(axis=1)
            if is_trained.any() and not is_trained.all():
                return ()
    return get_standard_classes(class_count)
