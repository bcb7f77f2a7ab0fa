"""Parsing of a Python 2 or Python 3 source file into a syntax tree, without executing it."""

import ast
import io
import tokenize
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.reading import read_text

_PYTHON2_NAMES = ("xrange", "iteritems", "has_key")
_REPLACEMENTS = {"print": "(", "raise": "(", "except": "except (Exception"}
"""How the statements whose syntax changed in Python 3 begin once their operands are removed."""
_MAX_EXCERPT_BYTES = 80
_LAYOUT_TOKENS = (tokenize.INDENT, tokenize.DEDENT, tokenize.NL, tokenize.COMMENT)


@dataclass(frozen=True)
class PythonSource:
    """A parsed source file."""

    path: Path
    lines: list[str]
    tree: ast.Module
    floors_division: bool
    """Whether `/` between two integers rounds down, as in Python 2."""

    def format_location(self, node: ast.stmt | ast.expr) -> str:
        """Return "path:line" for `node`."""
        return f"{self.path}:{node.lineno}"

    def get_text(self, node: ast.expr) -> str:
        """Return the start of the expression's source, for a message."""
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        line = self.lines[node.lineno - 1].encode()  # The offsets count UTF-8 bytes.
        return line[node.col_offset : end][:_MAX_EXCERPT_BYTES].decode(errors="ignore")


def parse_python_source(path: Path) -> PythonSource:
    """Parse the file at `path`, or raise a CaffeError that gives the line of the syntax error.

    Results are cached by the file's content, so callers must not modify the tree.
    """
    text = read_text(path, limits.MAX_CONFIG_BYTES).expandtabs(8)
    try:
        return _parse_text(path, text)
    except SyntaxError as error:
        raise CaffeError(f"{path}:{error.lineno}: invalid Python syntax: {error.msg}") from None
    except (tokenize.TokenError, ValueError, RecursionError, MemoryError) as error:
        raise CaffeError(f"{path}: invalid Python syntax: {error}") from None


@lru_cache(maxsize=16)
def _parse_text(path: Path, text: str) -> PythonSource:
    is_python2 = False
    with warnings.catch_warnings(action="ignore"):  # Old files have invalid escape sequences.
        try:
            tree = ast.parse(text)
        except SyntaxError:
            tree = ast.parse(_remove_python2_syntax(text + "\n"))
            is_python2 = True
    nodes = list(ast.walk(tree))
    is_python2 |= any(get_last_name(node) in _PYTHON2_NAMES for node in nodes)
    imported_names = {node.name for node in nodes if isinstance(node, ast.alias)}
    floors_division = is_python2 and "division" not in imported_names
    return PythonSource(path, text.split("\n"), tree, floors_division)


def get_last_name(node: ast.AST) -> str | None:
    """Return `array` for both `array` and `np.array`, and None for any other type of node."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def _remove_python2_syntax(text: str) -> str:
    """Remove the operands of `print`, `raise` and `except`. Line numbers do not change."""
    lines = io.StringIO(text).readlines()
    spans = []
    first_token = None
    depth = 0
    starts_statement = True
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type in _LAYOUT_TOKENS:
            continue
        if token.type == tokenize.OP and token.string in "([{":
            depth += 1
        elif token.type == tokenize.OP and token.string in ")]}":
            depth -= 1
        is_separator = token.type == tokenize.NEWLINE or (token.string in (";", ":") and not depth)
        if is_separator and first_token:
            spans.append((first_token, token.start))
            first_token = None
        elif starts_statement and token.string in _REPLACEMENTS:
            first_token = token
        starts_statement = is_separator
    for first_token, (last_row, last_column) in reversed(spans):
        row, column = first_token.start
        replacement = _REPLACEMENTS[first_token.string] + "\n" * (last_row - row) + ")"
        lines[row - 1 : last_row] = [
            lines[row - 1][:column] + replacement + lines[last_row - 1][last_column:]
        ]
    return "".join(lines)
