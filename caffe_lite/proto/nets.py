"""Net definitions: upgrading the V1 format, and selecting the layers of a phase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.package_data import find_model_file
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.locations import (
    LAYER_FIELDS,
    TOO_MANY_LAYERS_MESSAGE,
    SourceLocation,
    raise_collected_errors,
)
from caffe_lite.proto.schema import NetParameter, NetState, get_enum_name
from caffe_lite.proto.text import parse_prototxt

_IRREGULAR_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
"""The V1 layer types whose current name is not simply their name in CamelCase."""

_V1_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
"""The repeated fields of a V1 layer that became fields of ParamSpec."""


@dataclass
class NetDefinition:
    """A NetParameter in the current format, with the source locations of its fields.

    The constructor upgrades V1 layers in `message` in place.
    """

    message: Any
    location: SourceLocation

    def __post_init__(self) -> None:
        if len(self.message.layer) + len(self.message.input) > limits.MAX_LAYERS:
            raise CaffeError(f"{self.location}: {TOO_MANY_LAYERS_MESSAGE} and inputs")
        self._upgrade_v1_layers()
        if not self.message.layer and not self.message.input:
            raise_collected_errors(self.location.unknown_fields)
            raise CaffeError(f"{self.location}: the net has no layers; is the file empty?")

    @classmethod
    def read(cls, path: PathLike) -> "NetDefinition":
        """Read a net's prototxt. A relative path may also name a bundled model."""
        message, location = parse_prototxt(find_model_file(path), NetParameter)
        return cls(message, location)

    def get_input_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each blob that an `input` field declares."""
        net = self.message
        shapes = [tuple(shape.dim) for shape in net.input_shape]
        shapes += [tuple(net.input_dim[i : i + 4]) for i in range(0, len(net.input_dim), 4)]
        if len(shapes) != len(net.input) or len(net.input_dim) % 4:
            raise CaffeError(
                f"{self.location.find_field('input')}: each of the {len(net.input)} inputs needs "
                "one input_shape, or four input_dim lines"
            )
        if len(set(net.input)) != len(net.input):
            raise CaffeError(f"{self.location.find_field('input')}: two inputs have the same name")
        return dict(zip(net.input, shapes))

    def select_layers(
        self, phase: int, extra_state: Any = None
    ) -> list[tuple[Any, SourceLocation]]:
        """Return each LayerParameter that its include or exclude rules select, with its location.

        Args:
            phase: TRAIN or TEST.
            extra_state: A NetState, such as a solver's, to merge into the state of the net.
        """
        state = NetState()
        state.MergeFrom(self.message.state)
        state.MergeFrom(extra_state or NetState())
        state.phase = phase
        locations = [child for child in self.location.children if child.name in LAYER_FIELDS]
        # Layers that were added in code have no line, so they cite the file.
        locations += [self.location] * (len(self.message.layer) - len(locations))
        selected = []
        for layer, location in zip(self.message.layer, locations):
            if layer.include and layer.exclude:
                raise CaffeError(
                    f"{location.find_field('exclude')}: layer '{layer.name}': specify include "
                    "rules or exclude rules, not both"
                )
            has_match = any(_matches_rule(state, rule) for rule in layer.include or layer.exclude)
            if has_match == bool(layer.include):
                selected.append((layer, location))
        return selected

    def with_layers(
        self, layers: Sequence[tuple[Any, SourceLocation]], inputs: Mapping[str, Sequence[int]]
    ) -> "NetDefinition":
        """Return a copy with other layers and input shapes, whose errors cite the same file."""
        message = NetParameter()
        message.CopyFrom(self.message)
        for field in ("layer", "input", "input_shape", "input_dim"):
            message.ClearField(field)
        message.layer.extend(layer for layer, _ in layers)
        message.input.extend(inputs)
        for shape in inputs.values():
            message.input_shape.add(dim=shape)
        children = [child for child in self.location.children if child.name not in LAYER_FIELDS]
        children += [replace(location, name="layer") for _, location in layers]
        return NetDefinition(message, replace(self.location, children=children))

    def _upgrade_v1_layers(self) -> None:
        if self.message.layers and self.message.layer:
            raise CaffeError(
                f"{self.location.find_field('layers')}: the net mixes old 'layers' with new "
                "'layer' blocks; use 'layer' throughout"
            )
        for index, v1_layer in enumerate(self.message.layers):
            if v1_layer.HasField("layer"):
                raise CaffeError(
                    f"{self.location.find_field('layers', index)}: layer '{v1_layer.layer.name}': "
                    "Caffe's V0 format is not supported; convert the file with Caffe's "
                    "upgrade_net_proto_text"
                )
            _convert_v1_layer(v1_layer, self.message.layer.add())
        self.message.ClearField("layers")


def _matches_rule(state: Any, rule: Any) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and not set(rule.not_stage) & set(state.stage)
    )


def _convert_v1_layer(v1_layer: Any, layer: Any) -> None:
    """Fill the empty LayerParameter `layer` from a V1LayerParameter."""
    v1_type = get_enum_name(v1_layer, "type")
    layer.name = v1_layer.name
    layer.type = _IRREGULAR_V1_TYPES.get(v1_type, v1_type.title().replace("_", ""))
    for field, value in v1_layer.ListFields():
        if field.name in _V1_PARAM_FIELDS:
            for index, item in enumerate(value):
                param = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(param, _V1_PARAM_FIELDS[field.name], item)
        elif field.name not in ("name", "type", "layer"):
            getattr(layer, field.name).MergeFrom(value)
