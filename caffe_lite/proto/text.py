"""The prototxt parser: protobuf's text format, with errors that name the line and the layer."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf import text_format

from caffe_lite.errors import CaffeError, format_list, format_suggestion
from caffe_lite.fileio import limits
from caffe_lite.fileio.paths import PathLike, normalize_windows_paths
from caffe_lite.fileio.reading import read_text
from caffe_lite.proto.locations import (
    LAYER_FIELDS,
    PrototxtError,
    SourceLocation,
    locate_fields,
    raise_collected_errors,
)
from caffe_lite.proto.schema import POOL, NetParameter, SolverParameter

_MAX_UNKNOWN_FIELDS = 2000
"""A file with more is rejected at once, even by the commands that tolerate unknown fields."""
_PATH_FIELDS = "net|train_net|test_net|weights|snapshot_prefix|cfg|source"


class _SchemaMismatch(NamedTuple):
    """A field or an enum value that the schema lacks."""

    location: SourceLocation
    description: str | None
    """None if the mismatch is harmless."""
    replacement: str | None = None
    """For an enum, a valid value with which the rest of the file can be parsed."""


def parse_prototxt(path: PathLike, message_class: Any) -> tuple[Any, SourceLocation]:
    """Parse a prototxt as a message of `message_class`.

    Returns:
        The message and the root of its fields' locations. Fields and enum values that the schema
        lacks are listed in the root's `unknown_fields`, which the caller must report.

    Raises:
        CaffeError: The file is unreadable, has a syntax error, or confuses a net with a solver.
    """
    text, root = _read_with_locations(path)
    if message_class is SolverParameter and _has_layers(root):
        raise PrototxtError(root.children[0], "this file is a net, where a solver is expected")
    if message_class is NetParameter and _has_solver_fields(root):
        raise PrototxtError(root.children[0], "this file is a solver, where a net is expected")
    try:
        return text_format.Parse(text, message_class()), root
    except text_format.ParseError as error:
        with suppress(text_format.ParseError):
            patched_text, unknown_fields = _patch_unknown_values(text, root, message_class)
            message = text_format.Parse(patched_text, message_class(), allow_unknown_field=True)
            # A layer inside a layer means a missing brace, which the syntax error explains better.
            has_nested_layer = any(location.name in LAYER_FIELDS for location in unknown_fields)
            if (unknown_fields or patched_text != text) and not has_nested_layer:
                root.unknown_fields = unknown_fields
                return message, root
        raise CaffeError(_describe_parse_error(error, text, root)) from None


def is_solver_file(path: PathLike) -> bool:
    """Return whether a prototxt defines a solver rather than a net."""
    _, root = _read_with_locations(path)
    return _has_solver_fields(root)


def _read_with_locations(path: PathLike) -> tuple[str, SourceLocation]:
    text = normalize_windows_paths(read_text(path, limits.MAX_PROTOTXT_BYTES), _PATH_FIELDS)
    return text, locate_fields(text, str(path))


def _has_layers(root: SourceLocation) -> bool:
    return any(child.name in LAYER_FIELDS for child in root.children)


def _has_solver_fields(root: SourceLocation) -> bool:
    solver_fields = set(SolverParameter.DESCRIPTOR.fields_by_name)
    solver_fields -= set(NetParameter.DESCRIPTOR.fields_by_name)
    return not _has_layers(root) and any(child.name in solver_fields for child in root.children)


def _patch_unknown_values(
    text: str, root: SourceLocation, message_class: Any
) -> tuple[str, dict[SourceLocation, str]]:
    """Return `text` with valid enum values for unknown ones, and the errors to report."""
    chunks = []
    offset = 0
    descriptions = {}
    for location, description, replacement in _find_mismatches(root, message_class.DESCRIPTOR):
        if replacement and location.span:
            start, end = location.span
            chunks += [text[offset:start], replacement]
            offset = end
        if description:
            descriptions[location] = description
        if len(descriptions) > _MAX_UNKNOWN_FIELDS:
            raise_collected_errors(descriptions)
    return "".join(chunks) + text[offset:], descriptions


def _find_mismatches(
    parent: SourceLocation, descriptor: Any, prefix: str = ""
) -> Iterator[_SchemaMismatch]:
    """Compare the fields below `parent` with the message type that `descriptor` describes."""
    for child in parent.children:
        field = descriptor.fields_by_name.get(child.name)
        if field is None:
            yield _SchemaMismatch(child, prefix + _describe_unknown_field(child.name, descriptor))
        elif field.enum_type and child.span:
            names = [value.name for value in field.enum_type.values]
            if child.text not in names:
                hint = format_suggestion(child.text, names) or f" Choose from {format_list(names)}."
                description = f"{prefix}{child.name} has no value named {child.text}.{hint}"
                is_ignored = child.name == "engine"
                yield _SchemaMismatch(child, None if is_ignored else description, names[0])
        elif field.message_type:
            child_prefix = _format_layer_prefix(child) if child.name in LAYER_FIELDS else prefix
            yield from _find_mismatches(child, field.message_type, child_prefix)


def _format_layer_prefix(layer: SourceLocation) -> str:
    return f"layer '{layer.find_field('name').text}': "


def _describe_unknown_field(name: str, descriptor: Any) -> str:
    hint = format_suggestion(name, descriptor.fields_by_name)
    return f"unknown field '{name}' in {descriptor.name}.{hint}"


def _describe_parse_error(error: text_format.ParseError, text: str, root: SourceLocation) -> str:
    last_line = text.rstrip().count("\n") + 1
    line = min(error.GetLine() or last_line, last_line)
    description = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error))[:200]
    enclosing_layers = [
        location
        for location in root.iter_descendants()
        if location.name in LAYER_FIELDS
        and location.children
        and location.line <= line <= (location.end_line or last_line)
    ]

    if match := re.search(r'Message type "([\w.]+)" has no field named "(\w+)"', description):
        type_name, field_name = match.groups()
        description = _describe_unknown_field(field_name, POOL.FindMessageTypeByName(type_name))
        if field_name in LAYER_FIELDS and len(enclosing_layers) > 1:
            description = "the next layer starts before this one ends: a '}' is missing above"
            enclosing_layers.pop()
    elif enclosing_layers and enclosing_layers[-1].end_line is None and line == last_line:
        description = "the file ends inside this layer: the file is truncated, or a '}' is missing"
    else:
        source_line = text.split("\n")[line - 1].strip()[:100]
        description = f"syntax error at `{source_line}`: {description}"
    prefix = _format_layer_prefix(enclosing_layers[-1]) if enclosing_layers else ""
    return f"{root.path}:{line}: {prefix}{description}"
