"""The anchors that a checkout's RPN layers generate, read from its source files.

A layer's arguments to `generate_anchors` override that function's defaults. The stock layers pass
`scales`, so beside them an edit of that default has no effect, here as in py-faster-rcnn.
"""

import ast
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from caffe_lite.config import get_default_values
from caffe_lite.config.checkout.constant_folding import ConstantEvaluator, Namespace
from caffe_lite.config.checkout.edits import ANCHORS_FILE, Edit, Edits, get_module_path, make_edit
from caffe_lite.config.checkout.python_source import (
    PythonSource,
    get_last_name,
    parse_python_source,
)

ANCHOR_MODULES = ("rpn.anchor_target_layer", "rpn.proposal_layer")
_SETTING_KEYS = {
    "base_size": "ANCHOR_BASE_SIZE",
    "ratios": "ANCHOR_RATIOS",
    "scales": "ANCHOR_SCALES",
}
_FUNCTION_NAME = "generate_anchors"
_STOCK_CONSTANTS = {0, 0.5, 1, 2, 3, 4}
"""The only numbers that the stock arithmetic needs, including the indices of a box."""


def read_anchor_edits(
    root: Path, cfg: Namespace, param_strs: Mapping[str, Mapping[str, Any]]
) -> Edits:
    """Return the edits of the anchors.

    Args:
        root: The checkout's directory.
        cfg: The checkout's `cfg`, which its layers may read.
        param_strs: The parsed `param_str` of the net's layer for each of its `ANCHOR_MODULES`.
    """
    if not param_strs:
        return {}
    parameters, defaults, edits = _read_anchors_file(root / ANCHORS_FILE, cfg)
    for module, param_str in param_strs.items():
        layer_path = get_module_path(root, module)
        layer_edits = _read_layer_edits(layer_path, cfg, parameters, defaults, param_str)
        for key, edit in layer_edits.items():
            earlier = edits.setdefault(key, edit)
            if earlier.value != edit.value and not earlier.error:
                conflict = f"{key} is {edit.value}, but {earlier.value} at {earlier.origin}"
                edits[key] = Edit(edit.origin, error=edit.error or conflict)
    # Where a layer overrides an edited default with the stock value, the log should say so.
    stock_values = get_default_values()
    for name, key in _SETTING_KEYS.items():
        default = make_edit(key, defaults.get(name, stock_values[key]), "")
        if key in edits and edits[key].value == default.value == stock_values[key]:
            del edits[key]
    return edits


def _read_anchors_file(path: Path, cfg: Namespace) -> tuple[list[str], Namespace, Edits]:
    """Return the parameters of `generate_anchors`, their defaults, and any error in its body."""
    defaults = Namespace()
    if not os.path.isfile(path):
        return list(_SETTING_KEYS), defaults, {}
    source = parse_python_source(path)
    functions = {node.name: node for node in source.tree.body if isinstance(node, ast.FunctionDef)}
    if not (function := functions.get(_FUNCTION_NAME)):
        return list(_SETTING_KEYS), defaults, {}
    evaluator = ConstantEvaluator(source, {"cfg": cfg})
    evaluator.fold_statements(source.tree.body)
    parameters = [argument.arg for argument in function.args.args]
    for name, expression in zip(reversed(parameters), reversed(function.args.defaults)):
        defaults.set_entry(
            name, evaluator.fold_expression(expression), source.format_location(expression)
        )
    error = _describe_edited_arithmetic(function, functions, evaluator.variables)
    edits = {path.name: Edit(source.format_location(function), error=error)} if error else {}
    return parameters, defaults, edits


def _read_layer_edits(
    path: Path,
    cfg: Namespace,
    parameters: list[str],
    defaults: Namespace,
    param_str: Mapping[str, Any],
) -> Edits:
    """Return each anchor setting for the layer in `path`, unless its `param_str` decides it."""
    arguments = Namespace()
    param_str_names = set(_SETTING_KEYS)  # The entries of param_str that the layer may read.
    if os.path.isfile(path):
        source = parse_python_source(path)
        param_str_names &= _collect_constants(ast.walk(source.tree))
        arguments = _fold_call_arguments(source, cfg, parameters)
    edits = {}
    stock_values = get_default_values()
    for name, key in _SETTING_KEYS.items():
        namespace = arguments if name in arguments else defaults
        if name not in namespace or (name in param_str and name in param_str_names):
            continue
        edit = make_edit(key, namespace[name], namespace.origins[name])
        if name in param_str and edit.value != stock_values[key]:
            param_str_value = make_edit(key, param_str[name], edit.origin).value
            if edit.value not in (None, param_str_value):
                error = (
                    f"{key} is {edit.value}, but the net's param_str gives '{name}': "
                    f"{param_str_value}, which {path.name} does not read"
                )
                edit = Edit(edit.origin, error=error)
        edits[key] = edit
    return edits


def _fold_call_arguments(source: PythonSource, cfg: Namespace, parameters: list[str]) -> Namespace:
    """Return the arguments of the layer's first call of `generate_anchors`, by parameter name."""
    arguments = Namespace()
    for call, earlier_statements in _iter_anchor_calls(source.tree):
        evaluator = ConstantEvaluator(source, {"cfg": cfg, "self": Namespace()})
        evaluator.fold_statements([*source.tree.body, *earlier_statements])
        keywords = [(str(keyword.arg), keyword.value) for keyword in call.keywords]
        for name, expression in (*zip(parameters, call.args), *keywords):
            arguments.set_entry(
                name, evaluator.fold_expression(expression), source.format_location(expression)
            )
        break
    return arguments


def _iter_anchor_calls(tree: ast.Module) -> Iterator[tuple[ast.Call, list[ast.stmt]]]:
    """Yield each call of `generate_anchors` in a function, with the statements before it."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    for function in functions:
        for index, statement in enumerate(function.body):
            for node in ast.walk(statement):
                if isinstance(node, ast.Call) and get_last_name(node.func) == _FUNCTION_NAME:
                    yield node, function.body[:index]


def _describe_edited_arithmetic(
    function: ast.FunctionDef, functions: Mapping[str, ast.FunctionDef], variables: Collection[str]
) -> str | None:
    """Describe how the function and its callees differ from the stock ones, or return None."""
    nodes: list[ast.AST] = []
    pending = [function]
    visited = {function.name}
    while pending:
        body = [node for statement in pending.pop().body for node in ast.walk(statement)]
        callees = {get_last_name(node) or "" for node in body} & functions.keys() - visited
        nodes += body
        visited |= callees
        pending += [functions[name] for name in callees]
    names = {get_last_name(node) or "" for node in nodes}
    local_names = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    local_names |= {argument.arg for name in visited for argument in functions[name].args.args}
    numbers = {value for value in _collect_constants(nodes) if isinstance(value, int | float)}
    constants = [*map(str, sorted(numbers - _STOCK_CONSTANTS))]
    constants += sorted(names.intersection(variables) - local_names - {"DEBUG"})
    if constants:
        return f"{_FUNCTION_NAME} uses {', '.join(constants[:8])}, which the stock one does not"
    for statement in function.body:
        if name := _find_replaced_parameter(statement):
            return f"{_FUNCTION_NAME} replaces its argument {name} on line {statement.lineno}"
    if "sqrt" in names and names.isdisjoint(("round", "around", "rint")):
        return f"{_FUNCTION_NAME} does not round the anchors' sizes, as the stock one does"
    return None


def _find_replaced_parameter(statement: ast.stmt) -> str | None:
    """Return the anchor parameter that `statement` assigns without reading it, if any."""
    if not isinstance(statement, ast.Assign):
        return None
    use_counts = Counter(map(get_last_name, ast.walk(statement)))
    names = map(get_last_name, statement.targets)
    return next((name for name in names if name in _SETTING_KEYS and use_counts[name] == 1), None)


def _collect_constants(nodes: Iterable[ast.AST]) -> set[Any]:
    return {node.value for node in nodes if isinstance(node, ast.Constant)}
