"""A writer of prototxt text that reads as if it were written by hand."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from google.protobuf import text_format

from caffe_lite.config import Config
from caffe_lite.proto.locations import SourceLocation
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, NetParameter
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph

FROZEN_PARAM = "param { lr_mult: 0 decay_mult: 0 }"
_BIAS_LR_MULT = 2

BlobNames = Sequence[str] | None


class NetWriter:
    """A net's prototxt, to which layers are appended.

    By default a layer's bottom is `last_top`, and its top has the layer's name.

    Args:
        name: The net's name.
        is_training: Whether to write a training net, in which layers have `param` blocks.
        default_filler: The fields of the `weight_filler` of layers that specify no `std`. If it is
            None, those layers have no filler and need pretrained weights.
        new_layer_lr_mult: The `lr_mult` of the weights of layers that have a filler.
    """

    def __init__(
        self,
        name: str,
        *,
        is_training: bool,
        default_filler: str | None = None,
        new_layer_lr_mult: int = 1,
    ) -> None:
        self.is_training = is_training
        self.default_filler = default_filler
        self.last_top = "data"
        self.weight_layer_names: list[str] = []
        self._name = name
        self._new_layer_lr_mult = new_layer_lr_mult
        self._blocks = [f'name: "{name}"\n']
        self._is_frozen = False

    def format_prototxt(self) -> str:
        """Return the text of all that has been added."""
        return "\n".join(self._blocks)

    def build_test_graph(self) -> Graph:
        """Parse the text into a graph of phase TEST, with the default settings."""
        message = text_format.Parse(self.format_prototxt(), NetParameter())
        return Graph(NetDefinition(message, SourceLocation(self._name)), Context(TEST, Config()))

    @contextmanager
    def freeze_weights(self, enabled: bool = True) -> Iterator[None]:
        """Give a learning rate of 0 to the weight layers that are added within the context."""
        was_frozen = self._is_frozen
        self._is_frozen = was_frozen or enabled
        yield
        self._is_frozen = was_frozen

    def add_comment(self, text: str) -> None:
        """Add a one-line comment."""
        self._blocks.append(f"# {text}")

    def add_inputs(self, **shapes: Sequence[int]) -> None:
        """Declare inputs by name."""
        for name, shape in shapes.items():
            self._blocks.append(f'input: "{name}"\n{format_shape_block("input_shape", shape)}\n')

    def add_layer(
        self,
        name: str,
        layer_type: str,
        *fields: str,
        bottoms: BlobNames = None,
        tops: BlobNames = None,
    ) -> None:
        """Add a layer of any type. `fields` are prototxt text, and follow the tops."""
        bottoms = [self.last_top] if bottoms is None else bottoms
        tops = [name] if tops is None else tops
        lines = [f'name: "{name}"', f'type: "{layer_type}"']
        lines += [f'bottom: "{bottom}"' for bottom in bottoms]
        lines += [f'top: "{top}"' for top in tops]
        lines += [line for field in fields for line in field.splitlines()]
        self._blocks.append(format_block("layer", *lines) + "\n")
        if tops:
            self.last_top = tops[0]

    def add_python_layer(
        self,
        name: str,
        class_path: str,
        params: Mapping[str, object],
        *,
        bottoms: Sequence[str],
        tops: Sequence[str],
    ) -> None:
        """Add a Python layer of the class `module.Class`, with `params` as its YAML param_str."""
        module, _, class_name = class_path.rpartition(".")
        param_str = "\\n".join(f"'{key}': {value}" for key, value in params.items())
        fields = f'module: "{module}"', f'layer: "{class_name}"', f'param_str: "{param_str}"'
        python_param = format_block("python_param", *fields)
        self.add_layer(name, "Python", python_param, bottoms=bottoms, tops=tops)

    def add_convolution(
        self,
        name: str,
        num_output: int,
        *,
        kernel_size: int,
        pad: int | None = None,
        stride: int | None = None,
        bias_term: bool = True,
        std: float | None = None,
        bottoms: BlobNames = None,
        tops: BlobNames = None,
    ) -> None:
        """Add a Convolution layer. `std` selects a Gaussian filler; a field of None is omitted."""
        fields = {
            "num_output": num_output,
            "kernel_size": kernel_size,
            "pad": pad,
            "stride": stride,
        }
        settings = " ".join(f"{key}: {value}" for key, value in fields.items() if value is not None)
        if not bias_term:
            settings += " bias_term: false"
        weight_fields = self._format_weight_fields("convolution_param", settings, std, bias_term)
        self.add_layer(name, "Convolution", *weight_fields, bottoms=bottoms, tops=tops)
        self.weight_layer_names.append(name)

    def add_inner_product(
        self, name: str, num_output: int, *, std: float | None = None, bottoms: BlobNames = None
    ) -> None:
        """Add an InnerProduct layer. `std` selects a Gaussian filler."""
        settings = f"num_output: {num_output}"
        fields = self._format_weight_fields("inner_product_param", settings, std, bias_term=True)
        self.add_layer(name, "InnerProduct", *fields, bottoms=bottoms)
        self.weight_layer_names.append(name)

    def add_relu(self, name: str) -> None:
        """Add an in-place ReLU."""
        self.add_layer(name, "ReLU", tops=[self.last_top])

    def add_max_pooling(self, name: str, *, kernel_size: int, pad: int = 0) -> None:
        """Add max pooling with a stride of 2."""
        settings = f"pool: MAX kernel_size: {kernel_size} stride: 2 pad: {pad}"
        self.add_layer(name, "Pooling", format_block("pooling_param", settings))

    def add_channel_reshape(self, name: str, channel_count: int, *, bottom: str) -> None:
        """Add a Reshape to `channel_count` channels, which keeps the batch size and the width."""
        shape = format_shape_block("shape", (0, channel_count, -1, 0))
        self.add_layer(name, "Reshape", format_block("reshape_param", shape), bottoms=[bottom])

    def _format_weight_fields(
        self, block_name: str, settings: str, std: float | None, bias_term: bool
    ) -> list[str]:
        """Return a weight layer's `param` blocks, if any, and its block of settings."""
        filler = self.default_filler if std is None else f'type: "gaussian" std: {std}'
        block_fields = [settings, format_block("weight_filler", filler)] if filler else [settings]
        block = format_block(block_name, *block_fields)
        if not self.is_training:
            return [block]
        lr_mults = [self._new_layer_lr_mult if filler else 1]
        if bias_term:
            lr_mults.append(_BIAS_LR_MULT)
        params = [
            FROZEN_PARAM if self._is_frozen else format_block("param", f"lr_mult: {lr_mult}")
            for lr_mult in lr_mults
        ]
        return [*params, block]


def format_block(name: str, *fields: str) -> str:
    """Format a nested message, on one line if it has one field and otherwise on several."""
    if len(fields) == 1:
        return f"{name} {{ {fields[0]} }}"
    return "\n".join([f"{name} {{", *(f"  {field}" for field in fields), "}"])


def format_shape_block(name: str, shape: Sequence[int]) -> str:
    """Format a BlobShape message."""
    return format_block(name, " ".join(f"dim: {size}" for size in shape))


def format_flat_message(fields: Mapping[str, object]) -> str:
    """Format a message whose fields are strings and numbers, such as a solver."""
    return "".join(
        f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items()
    )
