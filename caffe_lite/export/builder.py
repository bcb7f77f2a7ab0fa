"""An ONNX graph builder with a NumPy-like interface: each operation on a `Symbol` adds a node."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from caffe_lite import __version__
from caffe_lite.errors import CaffeError

OPSET_VERSION = 17
_IR_VERSION = 8

FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")
INT64 = np.dtype("int64")
BOOL = np.dtype("bool")
MAX_INT64 = np.iinfo(INT64).max
"""As the end of a slice or as a count, this means no limit."""

_MAX_SMALL_ARRAY_SIZE = 256
"""A constant of up to this many elements may be a shape, whose values shape inference needs."""

OnnxShape = Sequence[int | str | None]
"""Each dimension is a fixed size, the name of a dynamic size, or None if unknown."""


def _define_binary_op(
    op_type: str, *, reflected: bool = False, dtype: np.dtype | None = None
) -> Callable[["Symbol", Any], "Symbol"]:
    def apply_binary_op(self: "Symbol", other: Any) -> "Symbol":
        operand = self.make_constant(other)
        operands = (operand, self) if reflected else (self, operand)
        return self.builder.add_op(op_type, *operands, dtype=dtype)

    return apply_binary_op


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor of the graph under construction.

    Methods with a NumPy name behave as in NumPy. An operand that is not a symbol becomes a
    constant of this symbol's dtype. Division of integers rounds toward zero. A size is an int64
    tensor of shape (1,).
    """

    builder: "GraphBuilder"
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # Makes NumPy defer `array * symbol` to `__rmul__`.
    __add__ = _define_binary_op("Add")
    __radd__ = _define_binary_op("Add", reflected=True)
    __sub__ = _define_binary_op("Sub")
    __rsub__ = _define_binary_op("Sub", reflected=True)
    __mul__ = _define_binary_op("Mul")
    __rmul__ = _define_binary_op("Mul", reflected=True)
    __truediv__ = _define_binary_op("Div")
    __rtruediv__ = _define_binary_op("Div", reflected=True)
    __pow__ = _define_binary_op("Pow")
    __matmul__ = _define_binary_op("MatMul")
    __and__ = _define_binary_op("And")
    __lt__ = _define_binary_op("Less", dtype=BOOL)
    __le__ = _define_binary_op("LessOrEqual", dtype=BOOL)
    __gt__ = _define_binary_op("Greater", dtype=BOOL)
    __ge__ = _define_binary_op("GreaterOrEqual", dtype=BOOL)
    equal = _define_binary_op("Equal", dtype=BOOL)
    maximum = _define_binary_op("Max")
    minimum = _define_binary_op("Min")

    def make_constant(self, value: Any) -> "Symbol":
        """Return `value` as a constant of this symbol's dtype. A symbol is returned unchanged."""
        return self.builder.add_constant(value, self.dtype)

    def apply_op(self, op_type: str, *other_inputs: "Symbol", **attributes: Any) -> "Symbol":
        """Call `GraphBuilder.add_op` with this symbol as the first input."""
        return self.builder.add_op(op_type, self, *other_inputs, **attributes)

    def astype(self, dtype: np.dtype) -> "Symbol":
        if dtype == self.dtype:
            return self
        return self.apply_op("Cast", to=helper.np_dtype_to_tensor_dtype(dtype), dtype=dtype)

    def clip(self, lower: Any, upper: Any) -> "Symbol":
        """Limit the elements to a range. Unlike in NumPy, `lower` wins if it exceeds `upper`."""
        return self.minimum(upper).maximum(lower)

    def where(self, condition: "Symbol", fallback: Any) -> "Symbol":
        """Select this symbol's elements where `condition` holds, and `fallback` elsewhere."""
        return condition.apply_op("Where", self, self.make_constant(fallback), dtype=self.dtype)

    def get_size(self, axis: int) -> "Symbol":
        """Return the (1,) length of `axis`."""
        return self.get_sizes(axis, axis + 1)

    def get_sizes(self, start_axis: int, stop_axis: int) -> "Symbol":
        """Return `shape[start_axis:stop_axis]`."""
        return self.apply_op("Shape", start=start_axis, end=stop_axis, dtype=INT64)

    def reshape(self, *sizes: "int | Symbol") -> "Symbol":
        """Reshape to the concatenation of `sizes`. As in NumPy, 0 means an empty axis."""
        has_inferred_size = any(isinstance(size, int) and size == -1 for size in sizes)
        shape = self.builder.make_int_vector(*sizes)
        return self.apply_op("Reshape", shape, allowzero=int(not has_inferred_size))

    def transpose(self, *axes: int) -> "Symbol":
        return self.apply_op("Transpose", perm=axes)

    def take(self, indices: Any, axis: int = 0) -> "Symbol":
        return self.apply_op("Gather", self.builder.add_constant(indices, INT64), axis=axis)

    def slice_axis(self, axis: int, start: Any, stop: Any = MAX_INT64) -> "Symbol":
        """Return the elements `start:stop` along `axis`."""
        return self.apply_op("Slice", *map(self.builder.make_int_vector, (start, stop, axis)))

    def expand_dims(self, *axes: int) -> "Symbol":
        return self.apply_op("Unsqueeze", self.builder.make_int_vector(*axes)) if axes else self

    def sum(self, *axes: int) -> "Symbol":
        return self.apply_op("ReduceSum", self.builder.make_int_vector(*axes), keepdims=0)

    def arange(self) -> "Symbol":
        """Return 0, 1, ... up to but excluding this (1,) size."""
        return self.make_constant(0).apply_op("Range", self.take(0), self.make_constant(1))

    def flatnonzero(self) -> "Symbol":
        """Return the indices of the true elements of this 1-D symbol."""
        return self.apply_op("NonZero", dtype=INT64).take(0)

    def select_top_k(self, k: "Symbol", axis: int = 0) -> list["Symbol"]:
        """Return the `k` largest values, descending, and their indices. The earlier wins a tie."""
        return self.builder.add_node("TopK", [self, k], [self.dtype, INT64], axis=axis)


def concatenate(symbols: Sequence[Symbol], axis: int = 0) -> Symbol:
    """Join `symbols` along an existing axis."""
    return symbols[0].apply_op("Concat", *symbols[1:], axis=axis)


class GraphBuilder:
    """The nodes, constants, inputs and outputs of one ONNX graph.

    Each tensor has a generated name. `assign_name` gives it a public one, which replaces the
    generated name in the finished model.
    """

    def __init__(self) -> None:
        self.scope = ""
        """The prefix of the generated names of new nodes."""
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._constant_cache: dict[Hashable, Symbol] = {}
        self._used_names: set[str] = set()
        self._public_names: dict[str, str] = {}
        self._counter = itertools.count()

    def add_input(self, name: str, dtype: Any, shape: OnnxShape) -> Symbol:
        """Declare an input of the graph."""
        symbol = Symbol(self, self._claim_name(name), np.dtype(dtype))
        self._inputs.append(_make_value_info(symbol.name, symbol.dtype, shape))
        return symbol

    def add_output(
        self, symbol: Symbol, name: str, shape: OnnxShape, *, is_reserved: bool = False
    ) -> None:
        """Declare an output of the graph.

        A symbol that already has a public name keeps it, unless `name` is one of the
        `reserve_names` and `is_reserved` is True.
        """
        if is_reserved:
            self._used_names.remove(name)
        if is_reserved or symbol.name not in self._public_names:
            symbol = self.assign_name(symbol, name)
        self._outputs.append(_make_value_info(self._public_names[symbol.name], symbol.dtype, shape))

    def assign_name(self, symbol: Symbol, name: str) -> Symbol:
        """Return the same tensor under `name`, with the prefix `blob_` if that name is in use."""
        is_last_output = self._nodes and symbol.name in self._nodes[-1].output
        if symbol.name in self._public_names or not is_last_output:
            symbol = symbol.apply_op("Identity")
        self._public_names[symbol.name] = self._claim_name(name)
        return symbol

    def reserve_names(self, *names: str) -> None:
        """Keep `names` free for later outputs."""
        self._used_names.update(names)

    def add_constant(self, value: Any, dtype: Any = FLOAT32, key: Hashable = None) -> Symbol:
        """Return `value` as a constant. A symbol is returned unchanged.

        Equal small arrays are stored once, and so are arrays with the same `key` and shape.
        """
        if isinstance(value, Symbol):
            return value
        array = np.asarray(value, dtype)
        if key is None:
            key = array.tobytes() if array.size <= _MAX_SMALL_ARRAY_SIZE else next(self._counter)
        cache_key = (key, array.shape, array.dtype)
        if cache_key not in self._constant_cache:
            symbol = Symbol(self, self._generate_name("constant"), array.dtype)
            self._constant_cache[cache_key] = symbol
            self._arrays[symbol.name] = array
        return self._constant_cache[cache_key]

    def make_int_vector(self, *parts: int | Symbol) -> Symbol:
        """Concatenate integers and 1-D int64 symbols."""
        if not any(isinstance(part, Symbol) for part in parts):
            return self.add_constant(parts, INT64)
        vectors = [
            part if isinstance(part, Symbol) else self.make_int_vector(part) for part in parts
        ]
        return concatenate(vectors) if len(vectors) > 1 else vectors[0]

    def add_op(
        self, op_type: str, *inputs: Symbol, dtype: np.dtype | None = None, **attributes: Any
    ) -> Symbol:
        """Add a node with one output, whose `dtype` defaults to that of the first input."""
        output_dtype = inputs[0].dtype if dtype is None else dtype
        return self.add_node(op_type, inputs, [output_dtype], **attributes)[0]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Symbol],
        output_dtypes: Sequence[np.dtype],
        **attributes: Any,
    ) -> list[Symbol]:
        """Add a node, and return its outputs."""
        outputs = [Symbol(self, self._generate_name(op_type), dtype) for dtype in output_dtypes]
        input_names = [symbol.name for symbol in inputs]
        output_names = [symbol.name for symbol in outputs]
        self._nodes.append(
            helper.make_node(op_type, input_names, output_names, output_names[0], **attributes)
        )
        return outputs

    def build_model(self, name: str, metadata: Mapping[str, str]) -> Any:
        """Return the validated `onnx.ModelProto`, without the nodes that no output depends on."""
        nodes = list(self._iterate_required_nodes())[::-1]
        used_names = {input_name for node in nodes for input_name in node.input}
        arrays = {key: array for key, array in self._arrays.items() if key in used_names}
        if sum(array.nbytes for array in arrays.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
            raise CaffeError("the weights take more than 2 GB, which is an ONNX file's limit")

        # During validation the large arrays are inputs, because the checker copies initializers.
        inputs = list(self._inputs)
        initializers = []
        large_arrays = {}
        for key, array in arrays.items():
            if array.size > _MAX_SMALL_ARRAY_SIZE:
                large_arrays[key] = array
                inputs.append(_make_value_info(key, array.dtype, array.shape))
            else:
                initializers.append(numpy_helper.from_array(array, key))
        model = helper.make_model(
            helper.make_graph(nodes, name or "net", inputs, self._outputs, initializers),
            opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
            ir_version=_IR_VERSION,
            producer_name="caffe_lite",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata))
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        onnx.checker.check_model(model)

        del model.graph.input[len(self._inputs) :]
        del model.graph.value_info[:]
        for key, array in large_arrays.items():
            model.graph.initializer.append(numpy_helper.from_array(array, key))
        return model

    def _iterate_required_nodes(self) -> Iterator[Any]:
        """Yield the nodes that an output depends on, in reverse, with public tensor names."""
        required_names = {output.name for output in self._outputs}
        for node in reversed(self._nodes):
            for names in (node.input, node.output):
                names[:] = [self._public_names.get(name, name) for name in names]
            if required_names.intersection(node.output):
                required_names.update(node.input)
                yield node

    def _generate_name(self, op_type: str) -> str:
        return f"{self.scope}/{op_type}#{next(self._counter)}"

    def _claim_name(self, name: str) -> str:
        while name in self._used_names:
            name = f"blob_{name}"
        self._used_names.add(name)
        return name


def _make_value_info(name: str, dtype: np.dtype, shape: OnnxShape) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
