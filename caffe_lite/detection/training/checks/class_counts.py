"""The check that a training net scores enough classes, which lists the lines to change if not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe_lite.config import Config
from caffe_lite.detection.architectures.analysis.wiring import count_bins, get_num_output
from caffe_lite.detection.architectures.components import Component, select_builtin
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.training.stages import DETECTOR_FILE
from caffe_lite.errors import CaffeError
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph, Node

_AGNOSTIC_CLASS_COUNT = 2


@dataclass(frozen=True)
class _CountField:
    """A prototxt field whose value is a multiple of the class count, background included."""

    node: Node
    field: str
    label: str
    value: int
    multiplier: int = 1

    @classmethod
    def for_num_classes(cls, component: Component[Any]) -> "_CountField":
        return cls(component.node, "param_str", "'num_classes'", component.layer.num_classes)

    @classmethod
    def for_num_output(cls, node: Node, outputs_per_class: int) -> "_CountField":
        multiplier = outputs_per_class * count_bins(node)
        return cls(node, "num_output", "num_output", get_num_output(node), multiplier)

    @property
    def class_count(self) -> float:
        return self.value / self.multiplier

    def format_edits(self, class_count: int) -> list[str]:
        """Return a line for each edit of the prototxt that `class_count` requires here."""
        required = class_count * self.multiplier
        if self.value == required:
            return []
        edits = [_format_edit(self.node, self.field, f"{self.label}: {self.value} -> {required}")]
        bin_count = count_bins(self.node)
        if bin_count > 1:  # Position-sensitive pooling states the count too.
            edit = f"output_dim: {self.value // bin_count} -> {required // bin_count}"
            edits += [
                _format_edit(node, "output_dim", edit) for node in self.node.tops[0].consumers
            ]
        return edits


def check_class_counts(graph: Graph, classes: list[str]) -> int | None:
    """Return the number of classes that a training net scores, or None for an RPN alone.

    The number includes the background, which `classes` does not.

    Raises:
        CaffeError: The net's counts disagree or are too low. The message lists the lines to change,
            including those of the test nets in the same directory.
    """
    spec = analyze_graph(graph)
    is_agnostic = graph.context.cfg.TRAIN.AGNOSTIC
    head_fields = [_CountField.for_num_output(node, 1) for node in spec.classifiers]
    box_fields = [_CountField.for_num_output(node, 4) for node in spec.regressors]
    label_sources: list[Component[Any]] = [*spec.data_layers, *spec.ohem_samplers]
    if is_agnostic:
        box_fields += map(_CountField.for_num_classes, select_builtin(spec.roi_samplers))
        _check_agnostic_counts(box_fields)
    else:
        head_fields += box_fields
        label_sources += spec.roi_samplers
    if not head_fields:
        return None

    label_sources.sort(key=lambda source: graph.nodes.index(source.node))
    written_sources = [source for source in select_builtin(label_sources) if not source.is_implicit]
    fields = [*map(_CountField.for_num_classes, written_sources), *head_fields]
    counts = {field.class_count for field in fields}
    required_count = len(classes) + 1
    if len(counts) > 1:
        mismatch = "the net's class counts disagree"
    elif min(counts) < required_count:
        mismatch = f"the net scores only {min(counts):g}"
    else:
        return int(min(counts))

    directory = Path(graph.definition.location.path).parent
    for name in ("test.prototxt", DETECTOR_FILE):
        fields += _find_test_net_fields(directory / name, is_agnostic)
    raise CaffeError(
        f"the data has {required_count} classes counting the background, but {mismatch}. "
        f"Change these lines:\n{_format_all_edits(fields, required_count)}"
    )


def _check_agnostic_counts(box_fields: list[_CountField]) -> None:
    if any(field.class_count != _AGNOSTIC_CLASS_COUNT for field in box_fields):
        raise CaffeError(
            "with TRAIN.AGNOSTIC, boxes have 2 classes. Unset it, or change these lines:\n"
            + _format_all_edits(box_fields, _AGNOSTIC_CLASS_COUNT)
        )


def _find_test_net_fields(path: Path, is_agnostic: bool) -> list[_CountField]:
    try:
        graph = Graph(NetDefinition.read(path), Context(TEST, Config(), imports_user_code=False))
        classifier, regressor = analyze_graph(graph).output_layers
    except CaffeError:  # The test net is optional here. Its errors are reported when it is used.
        return []
    fields = [_CountField.for_num_output(classifier, 1)] if classifier else []
    if regressor and not is_agnostic:
        fields.append(_CountField.for_num_output(regressor, 4))
    return fields


def _format_all_edits(fields: list[_CountField], class_count: int) -> str:
    return "\n".join(edit for field in fields for edit in field.format_edits(class_count))


def _format_edit(node: Node, field: str, edit: str) -> str:
    return f"  {node.location.find_field(field)}: layer '{node.layer.name}': {edit}"
