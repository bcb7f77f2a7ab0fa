"""Detection of edited formulas in the checkout's source files that built-in layers replace.

A file is reduced to counts of its arithmetic operations and comparisons, with `x` for every operand
that is not a number. Ports to Python 3 and to later NumPy versions preserve these counts.
"""

import ast
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from caffe_lite.config.checkout.edits import Edit, Edits, get_module_path
from caffe_lite.config.checkout.python_source import get_last_name, parse_python_source


class _StockModule(NamedTuple):
    functions: tuple[str, ...]
    """A file without all of these functions is not derived from the stock one."""
    operation_counts: Mapping[str, int]
    allows_additions: bool
    """Whether ports and supported forks add operations, such as a test of the phase."""


STOCK_MODULES = {
    "rpn.generate_anchors": _StockModule(
        ("generate_anchors", "_whctrs", "_mkanchors", "_ratio_enum", "_scale_enum"),
        {"x - 1": 7, "x + 1": 2, "x - x": 4, "x + x": 4, "x * 0.5": 6, "x * x": 4, "x / x": 1},
        allows_additions=False,
    ),
    "fast_rcnn.bbox_transform": _StockModule(
        ("bbox_transform", "bbox_transform_inv", "clip_boxes"),
        {"x - 1": 4, "x + 1": 6, "x - x": 10, "x + x": 10, "x * 0.5": 10, "x * x": 4, "x / x": 4},
        allows_additions=False,
    ),
    "rpn.proposal_layer": _StockModule(
        ("setup", "forward", "_filter_boxes"),
        {"x + 1": 2, "x - x": 2, "x + x": 1, "x * x": 4, "x >= x": 2},
        allows_additions=True,
    ),
    "rpn.anchor_target_layer": _StockModule(
        ("setup", "forward", "_unmap", "_compute_targets"),
        {"x - x": 3, "x + x": 4, "x * x": 7, "x / x": 4, "x >= x": 3, "x < x": 4, "x > x": 2},
        allows_additions=True,
    ),
    "rpn.proposal_target_layer": _StockModule(
        ("setup", "forward", "_sample_rois", "_compute_targets", "_get_bbox_regression_labels"),
        {"x - x": 2, "x * x": 1, "x / x": 1, "x >= x": 2, "x < x": 1},
        allows_additions=True,
    ),
}
_IMPORTED_MODULES = {
    "rpn.anchor_target_layer": ("rpn.generate_anchors", "fast_rcnn.bbox_transform"),
    "rpn.proposal_layer": ("rpn.generate_anchors", "fast_rcnn.bbox_transform"),
    "rpn.proposal_target_layer": ("fast_rcnn.bbox_transform",),
}
LAYER_MODULES = tuple(_IMPORTED_MODULES)
_SYMBOLS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "/",
    ast.Pow: "**",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


def find_edited_formulas(root: Path, layer_modules: Collection[str]) -> Edits:
    """Return an error for each edited file among `layer_modules` and the modules they import."""
    modules = set(layer_modules).union(*(_IMPORTED_MODULES[module] for module in layer_modules))
    edits = {}
    for module in sorted(modules):
        path = get_module_path(root, module)
        if not os.path.isfile(path):
            continue
        if difference := _describe_difference(path, STOCK_MODULES[module]):
            error = (
                f"the formulas differ from py-faster-rcnn's, which are built in ({difference}). "
                "To run the checkout's layers, port them to Python 3 and give --own rpn"
            )
            edits[path.name] = Edit(str(path), error=error)
    return edits


def _describe_difference(path: Path, stock: _StockModule) -> str | None:
    """Describe how the file's operations differ from the stock ones, or return None."""
    tree = parse_python_source(path).tree
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    if not {function.name for function in functions}.issuperset(stock.functions):
        return None
    actual = Counter(
        operation
        for function in functions
        if stock.allows_additions or function.name in stock.functions
        for statement in function.body
        for operation in _iter_operations(statement)
    )
    expected = Counter(stock.operation_counts)
    differences = [f"lacks {operation}" for operation in expected - actual]
    if not stock.allows_additions:
        differences += [f"adds {operation}" for operation in actual - expected]
    return ", ".join(differences[:6]) or None


def _iter_operations(node: ast.AST) -> Iterator[str]:
    """Yield the operations in `node`, except those in assertions and debugging output."""
    match node:
        case ast.Assert() | ast.Raise() | ast.Call(func=ast.Name(id="print")):
            return
        case ast.If(test=test) if "DEBUG" in map(get_last_name, ast.walk(test)):
            return
        case ast.Call(func=ast.Name(id="old_div"), args=[left, right]):  # From `futurize`.
            yield from _iter_operations(ast.BinOp(left, ast.Div(), right))
            return
        case (
            ast.BinOp(left=left, op=op, right=right)
            | ast.AugAssign(target=left, op=op, value=right)
            | ast.Compare(left=left, ops=[op], comparators=[right])
        ) if symbol := _SYMBOLS.get(type(op)):
            operands = [_format_operand(left), _format_operand(right)]
            if symbol in "+*":
                operands.sort(reverse=True)
            operation = f" {symbol} ".join(operands)
            yield "x * 0.5" if operation == "x / 2" else operation
    for child in ast.iter_child_nodes(node):
        yield from _iter_operations(child)


def _format_operand(node: ast.expr) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return str(node.value).removesuffix(".0")
    return "x"
