"""pycaffe's NetSpec, which builds a NetParameter message from Python expressions."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from google.protobuf.message import Message

from caffe_lite.errors import CaffeError, format_suggestion
from caffe_lite.proto.schema import LayerParameter, NetParameter, get_message_class
from caffe_lite.runtime.registry import load_entries

_LAYER_FIELDS = LayerParameter.DESCRIPTOR.fields_by_name


@dataclass(eq=False)
class Top:
    """Top number `n` of the layer `fn`."""

    fn: "Function"
    n: int

    def to_proto(self) -> Any:
        """Return the NetParameter of all layers that this top depends on."""
        return to_proto(self)


class Function:
    """A layer that has no name yet.

    `params` holds its prototxt fields, and optionally `ntop` (default 1) and `in_place`.
    """

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name = type_name
        self.inputs = tuple(inputs)
        self.params = dict(params)
        for bottom in self.inputs:
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name}'s bottoms must be other layers' tops, not {bottom!r}")
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, index) for index in range(self.ntop))

    def assign_params(self, layer: Any) -> None:
        """Set each param in one of the type's `*_param` blocks, or else in the LayerParameter."""
        messages_by_field = dict.fromkeys(_LAYER_FIELDS, layer)
        for block_name in reversed(_list_param_blocks(self.type_name)):
            block = getattr(layer, block_name)
            messages_by_field |= dict.fromkeys(block.DESCRIPTOR.fields_by_name, block)
        for name, value in self.params.items():
            if name not in messages_by_field:
                hint = format_suggestion(name, messages_by_field)
                raise CaffeError(f"layer '{layer.name}': {self.type_name} has no '{name}'.{hint}")
            assign_proto(messages_by_field[name], name, value)


def _list_param_blocks(type_name: str) -> list[str]:
    """Return the blocks that are named after a layer type, and then those that it reads."""
    block_names = [
        name
        for name, field in _LAYER_FIELDS.items()
        if field.message_type and field.message_type.name == f"{type_name}Parameter"
    ]
    if entry := load_entries().get(type_name):
        block_names += entry.param_blocks
    return block_names


def assign_proto(message: Any, name: str, value: Any) -> None:
    """Set a field of `message`. A dict stands for a message, and a list for a repeated field."""
    field = getattr(message, name)
    if hasattr(field, "extend"):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Mapping):
                _assign_fields(field.add(), item)
            else:
                field.append(item)
    elif isinstance(value, Mapping):
        _assign_fields(field, value)
    elif isinstance(value, Message):
        field.MergeFrom(value)
    else:
        setattr(message, name, value)


def _assign_fields(message: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        assign_proto(message, name, value)


class _NetBuilder:
    """A NetParameter under construction. Whatever is missing from `names` gets a generated name."""

    def __init__(self, names: Mapping[Top | Function, str]) -> None:
        self._net = NetParameter()
        self._names = dict(names)
        self._name_counts: Counter[str] = Counter()
        self._layers: dict[Function, Any] = {}

    def build_net(self, outputs: Iterable[Top | Function]) -> Any:
        for output in outputs:
            self._add_with_dependencies(output.fn if isinstance(output, Top) else output)
        return self._net

    def _add_with_dependencies(self, function: Function) -> None:
        stack = [function]  # A deep net would exceed Python's recursion limit.
        while stack:
            missing = [top.fn for top in stack[-1].inputs if top.fn not in self._layers]
            if missing:
                stack.append(missing[0])
                continue
            ready = stack.pop()
            if ready not in self._layers:
                self._add_layer(ready)

    def _add_layer(self, function: Function) -> None:
        type_name = function.type_name
        layer = self._net.layer.add(type=type_name)
        self._layers[function] = layer
        layer.bottom.extend(self._layers[top.fn].top[top.n] for top in function.inputs)
        if function.in_place:
            layer.top.extend(layer.bottom)
        else:
            layer.top.extend(self._get_name(top, type_name) for top in function.tops)
        layer.name = self._get_name(function.tops[0] if function.tops else function, type_name)
        function.assign_params(layer)

    def _get_name(self, key: Top | Function, type_name: str) -> str:
        if key not in self._names:
            self._name_counts[type_name] += 1
            self._names[key] = f"{type_name}{self._name_counts[type_name]}"
        return self._names[key]


def to_proto(*tops: Top | Function) -> Any:
    """Return the NetParameter of all layers that `tops` depend on, with generated names."""
    return _NetBuilder({}).build_net(tops)


class NetSpec:
    """Named tops, which are set and read as attributes or as items."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        super().__setattr__("tops", OrderedDict())

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` look up attributes before `tops` exists.
        if name == "tops" or name not in self.tops:
            raise AttributeError(f"this NetSpec has no top '{name}'")
        return self.tops[name]

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    __setattr__ = __setitem__
    __delattr__ = __delitem__

    def keys(self) -> list[str]:
        """Return the names of the tops."""
        return list(self.tops)

    def to_proto(self) -> Any:
        """Return the NetParameter of all layers that the tops depend on."""
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise CaffeError(f"'{name}' of this NetSpec must be a layer's top, not {top!r}")
        names = {top: name for name, top in self.tops.items()}
        return _NetBuilder(names).build_net(self.tops.values())


class Layers:
    """Layer functions by type name, as in `layers.Convolution(bottom, num_output=8)`.

    A function returns the layer's top, a tuple of tops if `ntop` is above 1, or the layer itself
    if `ntop` is 0.
    """

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        def create_layer(*bottoms: Top, **params: Any) -> Any:
            function = Function(type_name, bottoms, params)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return create_layer


class Parameters:
    """Enum values by layer type, as in `params.Pooling.MAX`."""

    def __getattr__(self, type_name: str) -> SimpleNamespace:
        try:
            message_class = get_message_class(f"caffe.{type_name}Parameter")
        except KeyError:
            raise AttributeError(f"caffe.proto has no {type_name}Parameter") from None
        enum_values = message_class.DESCRIPTOR.enum_values_by_name
        return SimpleNamespace(**{name: value.number for name, value in enum_values.items()})


layers = Layers()
params = Parameters()
