"""Constant folding: the values that a source file's assignments give, without executing it."""

import ast
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_lite.config.checkout.python_source import PythonSource, get_last_name

MAX_ELEMENTS = 2048
"""The limit on the size of any intermediate value."""
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_MAPPING_TYPES = ("dict", "edict", "EasyDict", "AttrDict")
_PARSERS = ("load", "safe_load", "full_load", "unsafe_load", "loads", "eval", "literal_eval")


@dataclass(frozen=True)
class Unresolved:
    """The value of an expression that is not a constant. `text` is its source."""

    text: str


class Namespace(dict[str, Any]):
    """Variables or an EasyDict's entries, with the file and line where each was assigned."""

    # Deeply nested namespaces could take exponential time to compare or print.
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return "a mapping"

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[str, str] = {}

    def set_entry(self, name: str, value: Any, origin: str) -> None:
        """Set the entry `name`, and record the file and line of the assignment."""
        self[name] = value
        self.origins[name] = origin


def _make_range(*bounds: float) -> np.ndarray:
    if len(bounds) == 1:
        bounds = (0, *bounds)
    start, stop, step = (*bounds, 1)[:3]
    if (stop - start) / step > MAX_ELEMENTS:
        raise ValueError("the range exceeds MAX_ELEMENTS")
    return np.arange(start, stop, step)


_FUNCTIONS: dict[str | None, Callable[..., Any]] = {
    **dict.fromkeys(("array", "asarray"), lambda values: np.array(values) + 0),
    **dict.fromkeys(("range", "xrange"), lambda *bounds: _make_range(*bounds).tolist()),
    **dict.fromkeys(("abspath", "realpath"), os.path.abspath),
    "arange": _make_range,
    "sqrt": lambda values: np.sqrt(values),
    "float": float,
    "int": int,
    "list": list,
    "tuple": tuple,
    "dirname": os.path.dirname,
    "expanduser": os.path.expanduser,
    "join": os.path.join,
}


def _parses_param_str(node: ast.expr) -> bool:
    """Return whether `node` is a call such as `yaml.load(self.param_str)`."""
    match node:
        case ast.Call(func=function, args=[argument, *_]):
            return get_last_name(function) in _PARSERS and "param_str" in ast.dump(argument)
    return False


class ConstantEvaluator:
    """An interpreter for the straight-line assignments of one module or function.

    Literals, arithmetic and the pure functions in `_FUNCTIONS` have values. Any other expression,
    and any variable that is assigned under a condition that has no value, is `Unresolved`.
    """

    def __init__(self, source: PythonSource, variables: Mapping[str, Any]) -> None:
        self.source = source
        self.variables = Namespace()
        self.variables.update(variables, __file__=os.path.abspath(source.path), __name__="")
        self.calls: list[ast.Call] = []
        """The call statements whose effects were not followed."""

    def fold_statements(self, statements: Iterable[ast.AST], is_conditional: bool = False) -> None:
        """Apply the assignments in `statements`, which may not run if `is_conditional`."""
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=expression):
                    value = self._fold_assigned(expression, is_conditional)
                    for target in targets:
                        self._assign_target(target, value)
                case ast.AnnAssign(target=target, value=ast.expr() as expression):
                    self._assign_target(target, self._fold_assigned(expression, is_conditional))
                case ast.AugAssign(target=target, op=op, value=operand):
                    expression = ast.copy_location(ast.BinOp(target, op, operand), statement)
                    self._assign_target(target, self._fold_assigned(expression, is_conditional))
                case ast.Expr(value=ast.Call() as call):
                    self.calls.append(call)
                case ast.If():
                    self._fold_branches(statement, is_conditional)
                case ast.FunctionDef() | ast.ClassDef() | ast.expr():
                    pass
                case _:
                    self.fold_statements(ast.iter_child_nodes(statement), is_conditional=True)

    def fold_expression(self, expression: ast.expr) -> Any:
        """Return the expression's value, or `Unresolved`."""
        try:
            with np.errstate(all="raise"):
                return self._evaluate_checked(expression)
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError):
            return Unresolved(self.source.get_text(expression))

    def _fold_branches(self, statement: ast.If, is_conditional: bool) -> None:
        condition = self.fold_expression(statement.test)
        if isinstance(condition, int):
            self.fold_statements(statement.body if condition else statement.orelse, is_conditional)
        else:
            self.fold_statements(statement.body + statement.orelse, is_conditional=True)

    def _fold_assigned(self, expression: ast.expr, is_conditional: bool) -> Any:
        if is_conditional and not _parses_param_str(expression):
            return Unresolved(f"{self.source.get_text(expression)} (assigned conditionally)")
        return self.fold_expression(expression)

    def _assign_target(self, target: ast.expr, value: Any) -> None:
        origin = self.source.format_location(target)
        match target:
            case ast.Name(id=name):
                self.variables.set_entry(name, value, origin)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                if not (isinstance(value, tuple | list) and len(value) == len(targets)):
                    value = [Unresolved(self.source.get_text(target))] * len(targets)
                for element_target, element in zip(targets, value):
                    self._assign_target(element_target, element)
            case ast.Attribute() | ast.Subscript():
                owner = self.fold_expression(target.value)
                key = (
                    target.attr
                    if isinstance(target, ast.Attribute)
                    else self.fold_expression(target.slice)
                )
                if isinstance(owner, Namespace) and isinstance(key, str):
                    owner.set_entry(key, value, origin)
                else:  # The assignment changes a part of a value.
                    self._assign_target(
                        target.value, Unresolved(f"{self.source.get_text(target)} = ...")
                    )

    def _evaluate_checked(self, node: ast.expr) -> Any:
        value = self._evaluate_unchecked(node)
        if isinstance(value, Unresolved):
            raise ValueError(f"{value.text} is not a constant")
        size = len(value) if isinstance(value, str | bytes) else np.size(value)
        if size > MAX_ELEMENTS or (isinstance(value, int) and value.bit_length() > 63):
            raise ValueError("the value is too large")
        return value

    def _evaluate_unchecked(self, node: ast.expr) -> Any:
        evaluate = self._evaluate_checked
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self.variables[name]
            case ast.Tuple(elts=elements):
                return tuple(map(evaluate, elements))
            case ast.List(elts=elements):
                return list(map(evaluate, elements))
            case ast.Dict(keys=keys, values=values):
                return self._make_namespace(zip((key and evaluate(key) for key in keys), values))
            case ast.Attribute(value=owner, attr=name):
                return evaluate(owner)[name]
            case ast.Subscript(value=owner, slice=index):
                return evaluate(owner)[evaluate(index)]
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](evaluate(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return self._apply_operator(type(op), evaluate(left), evaluate(right))
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                return _OPERATORS[type(comparison)](evaluate(left), evaluate(right))
            case ast.Call():
                return self._evaluate_call(node)
        raise ValueError(f"{type(node).__name__} is not a constant expression")

    def _apply_operator(self, op: type, left: Any, right: Any) -> Any:
        operands = left, right
        has_sequence = any(isinstance(operand, str | bytes | list | tuple) for operand in operands)
        counts: tuple[Any, ...] = ()
        if op is ast.Pow:
            counts = (right,)
        elif op is ast.Mult and has_sequence:
            counts = operands
        if any(isinstance(count, int | np.integer) and count > MAX_ELEMENTS for count in counts):
            raise ValueError("the exponent or repeat count exceeds MAX_ELEMENTS")
        are_integers = all(np.asarray(operand).dtype.kind == "i" for operand in operands)
        if op is ast.Div and are_integers and self.source.floors_division:
            op = ast.FloorDiv
        return _OPERATORS[op](left, right)

    def _evaluate_call(self, call: ast.Call) -> Any:
        name = get_last_name(call.func)
        if name in _MAPPING_TYPES:
            keywords = self._make_namespace((item.arg, item.value) for item in call.keywords)
            if call.args and call.keywords:
                raise ValueError("a mapping has both positional and keyword arguments")
            return self._evaluate_checked(call.args[0]) if call.args else keywords
        if name == "get" and isinstance(call.func, ast.Attribute):
            return dict.get(
                self._evaluate_checked(call.func.value), *map(self._evaluate_checked, call.args)
            )
        if _parses_param_str(call):
            return Namespace()  # An empty param_str leaves a Python layer its default values.
        dtypes = [item.value for item in call.keywords if item.arg == "dtype"]
        if len(dtypes) < len(call.keywords) or any(
            "float" not in ast.dump(dtype) for dtype in dtypes
        ):
            raise ValueError("the only supported keyword argument is a floating-point dtype")
        if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Constant):
            raise ValueError("str.join is not os.path.join")
        value = _FUNCTIONS[name](*map(self._evaluate_checked, call.args))
        return value * 1.0 if dtypes else value

    def _make_namespace(self, entries: Iterable[tuple[Any, ast.expr]]) -> Namespace:
        namespace = Namespace()
        for key, expression in entries:
            if key is None:
                raise ValueError("** unpacking is not supported")
            namespace.set_entry(
                key, self.fold_expression(expression), self.source.format_location(expression)
            )
        return namespace
