"""An explicit SIMD vector of LANES floats, with unchecked loads and stores.

LLVM does not vectorize a loop over dozens of streams that might alias, as in Winograd's transforms.
The vector is portable: LLVM splits it into the registers that the CPU has. A row is a tuple of
vectors that are adjacent in memory.

Each intrinsic receives the Numba types of its arguments, and returns its signature and the function
that emits its LLVM IR.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from caffe_lite.backends.cpu.jit import get_cpu_features, inlined

Vector = Any
"""LANES float32 values. The operators +, - and * take two vectors, or a vector and a scalar."""

LANES = 16
HAS_AVX512 = "+avx512f" in get_cpu_features()
"""Whether a vector fits one register. It affects register blocking only, and never a result."""

_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_IR_INDEX_VECTOR = ir.VectorType(cgutils.int32_t, LANES)
_IR_ZEROS = _IR_VECTOR(None)
_FLOAT_ALIGNMENT = 4


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="FloatVector")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)


def _emit_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _IR_VECTOR.as_pointer())


def _emit_broadcast(builder: Any, vector_type: Any, scalar: Any) -> Any:
    first_lane = builder.insert_element(vector_type(None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first_lane, first_lane, _IR_INDEX_VECTOR(None))


def _emit_as_vector(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if numba_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    return _emit_broadcast(builder, _IR_VECTOR, scalar)


def _emit_prefix_mask(builder: Any, lane_count: Any) -> Any:
    limits = _emit_broadcast(builder, _IR_INDEX_VECTOR, builder.trunc(lane_count, cgutils.int32_t))
    return builder.icmp_signed("<", _IR_INDEX_VECTOR(list(range(LANES))), limits)


def _emit_call(builder: Any, name: str, return_type: Any, arguments: list[Any]) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def _emit_load(builder: Any, address: Any, vector_type: Any = _IR_VECTOR) -> Any:
    return builder.load(address, align=_FLOAT_ALIGNMENT, typ=vector_type)


# Loads and stores


@intrinsic
def load_vector(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load the LANES floats that start at `offset`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_load(builder, _emit_address(context, builder, array, *arguments))

    return _VECTOR(array, types.intp), emit_ir


@intrinsic
def store_vector(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` in the LANES floats that start at `offset`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], address, align=_FLOAT_ALIGNMENT)
        return context.get_dummy_value()

    return types.void(array, types.intp, _VECTOR), emit_ir


@inlined
def load_partial(array: Any, offset: int, count: int) -> Vector:
    """Load at most `count` floats. The remaining lanes are zero."""
    return load_vector(array, offset) if count >= LANES else _load_masked(array, offset, count)


@inlined
def store_partial(array: Any, offset: int, vector: Vector, count: int) -> None:
    """Store at most the first `count` lanes of `vector`."""
    if count >= LANES:
        store_vector(array, offset, vector)
    else:
        _store_masked(array, offset, vector, count)


@intrinsic
def _load_masked(typing_context: Any, array: Any, offset: Any, count: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, array, *arguments[:2])
        mask = _emit_prefix_mask(builder, arguments[2])
        operands = [address, cgutils.int32_t(_FLOAT_ALIGNMENT), mask, _IR_ZEROS]
        return _emit_call(builder, f"llvm.masked.load.v{LANES}f32.p0", _IR_VECTOR, operands)

    return _VECTOR(array, types.intp, types.intp), emit_ir


@intrinsic
def _store_masked(typing_context: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, array, *arguments[:2])
        mask = _emit_prefix_mask(builder, arguments[3])
        operands = [arguments[2], address, cgutils.int32_t(_FLOAT_ALIGNMENT), mask]
        _emit_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(array, types.intp, _VECTOR, types.intp), emit_ir


@intrinsic
def load_scalar(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load the element at `offset`, whatever the array's shape, strides and dtype."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.load(builder.gep(data, [arguments[1]]))

    return array.dtype(array, types.intp), emit_ir


@intrinsic
def prefetch_line(typing_context: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at `offset` into the L2 cache. The offset may be out of bounds."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, array, *arguments)
        hints = map(cgutils.int32_t, (0, 2, 1))  # for reading, L2 locality, data cache
        operands = [builder.bitcast(address, cgutils.voidptr_t), *hints]
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(array, types.intp), emit_ir


@intrinsic
def load_transposed(typing_context: Any, array: Any, offset: Any, row_stride: Any) -> Any:
    """Load a (LANES, 4) block whose rows are `row_stride` apart, as four column vectors."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array_value, first_offset, stride = arguments
        quad_type = ir.VectorType(ir.FloatType(), 4)

        def emit_shuffle(a: Any, b: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.VectorType(cgutils.int32_t, len(lanes))(lanes))

        def concatenate_rows(rows: range) -> Any:
            if len(rows) > 1:
                first_half = concatenate_rows(rows[: len(rows) // 2])
                second_half = concatenate_rows(rows[len(rows) // 2 :])
                return emit_shuffle(first_half, second_half, list(range(4 * len(rows))))
            row_offset = builder.add(first_offset, builder.mul(stride, stride.type(rows[0])))
            address = _emit_address(context, builder, array, array_value, row_offset)
            return _emit_load(builder, builder.bitcast(address, quad_type.as_pointer()), quad_type)

        def shuffle_quads(a: Any, b: Any, pattern: list[int]) -> Any:
            """Shuffle within 128-bit groups, which is one instruction on every CPU.

            In `pattern`, 0 to 3 select from the group of `a`, and 4 to 7 from that of `b`.
            """
            lanes = [index % 4 + index // 4 * LANES for index in pattern]
            return emit_shuffle(
                a, b, [lane + quad for quad in range(0, LANES, 4) for lane in lanes]
            )

        r0, r1, r2, r3 = (concatenate_rows(range(first, LANES, 4)) for first in range(4))
        interleaved = [
            (shuffle_quads(r0, r1, pattern), shuffle_quads(r2, r3, pattern))
            for pattern in ([0, 4, 1, 5], [2, 6, 3, 7])
        ]
        columns = [
            shuffle_quads(a, b, pattern)
            for a, b in interleaved
            for pattern in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_VECTOR, 4)(array, types.intp, types.intp), emit_ir


# Rows of vectors


def define_zero_row(vector_count: int) -> Any:
    """Return an intrinsic that creates a row of `vector_count` zero vectors."""

    @intrinsic
    def make_zero_row(typing_context: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return context.make_tuple(builder, signature.return_type, [_IR_ZEROS] * vector_count)

        return types.UniTuple(_VECTOR, vector_count)(), emit_ir

    return make_zero_row


@intrinsic
def load_row(typing_context: Any, array: Any, offset: Any, template: Any) -> Any:
    """Load a row of as many vectors as the row `template` has."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _emit_address(context, builder, array, *arguments[:2])
        addresses = [builder.gep(first, [cgutils.int32_t(i)]) for i in range(len(template))]
        vectors = [_emit_load(builder, address) for address in addresses]
        return context.make_tuple(builder, template, vectors)

    return template(array, types.intp, template), emit_ir


@intrinsic
def store_row(typing_context: Any, array: Any, offset: Any, row: Any) -> Any:
    """Store the vectors of `row` consecutively, starting at `offset`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _emit_address(context, builder, array, *arguments[:2])
        for i, vector in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            builder.store(vector, builder.gep(first, [cgutils.int32_t(i)]), align=_FLOAT_ALIGNMENT)
        return context.get_dummy_value()

    return types.void(array, types.intp, row), emit_ir


@intrinsic
def multiply_add(typing_context: Any, sums: Any, row: Any, factor: Any) -> Any:
    """Return sums + row * factor for two rows and a scalar, fused where the CPU has FMA."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = _emit_as_vector(context, builder, factor, arguments[2])
        addends = cgutils.unpack_tuple(builder, arguments[0])
        vectors = cgutils.unpack_tuple(builder, arguments[1])
        results = [
            _emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _IR_VECTOR, [vector, factors, addend])
            for addend, vector in zip(addends, vectors)
        ]
        return context.make_tuple(builder, sums, results)

    return sums(sums, row, factor), emit_ir


# Lane-wise arithmetic


@intrinsic
def broadcast_scalar(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar`, converted to float32, in every lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_as_vector(context, builder, scalar, arguments[0])

    return _VECTOR(scalar), emit_ir


@intrinsic
def select_if_positive(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where condition > 0, and `if_false` in the others."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", arguments[0], _IR_ZEROS), *arguments[1:])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit_ir


@intrinsic
def compute_nonzero_mask(typing_context: Any, vector: Any) -> Any:
    """Return an int64 in which bit i is set if lane i is nonzero or NaN."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_nonzero = builder.fcmp_unordered("!=", arguments[0], _IR_ZEROS)
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(_VECTOR), emit_ir


@intrinsic
def select_max(typing_context: Any, a: Any, b: Any) -> Any:
    """Return the lane-wise maximum of two vectors, propagating NaN."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        current, candidate = arguments
        maximum = builder.select(builder.fcmp_ordered(">", candidate, current), candidate, current)
        is_nan = builder.fcmp_unordered("uno", candidate, candidate)
        return builder.select(is_nan, candidate, maximum)

    return _VECTOR(_VECTOR, _VECTOR), emit_ir


@inlined
def apply_relu(vector: Vector) -> Vector:
    """Return max(vector, 0), propagating NaN."""
    zeros = broadcast_scalar(0.0)
    return select_if_positive(zeros - vector, zeros, vector)


def _overload_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply_operator(typing_context: Any, left: Any, right: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = [
                _emit_as_vector(context, builder, numba_type, value)
                for numba_type, value in zip(signature.args, arguments)
            ]
            return getattr(builder, instruction)(*operands, flags=["contract"])

        return _VECTOR(left, right), emit_ir

    @overload(python_operator, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        if _VECTOR not in (left, right):
            return None
        return lambda left, right: apply_operator(left, right)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
