"""The table of layer types, and the construction of a layer from its block in a prototxt."""

import importlib
import logging
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from caffe_lite.errors import LayerError, format_suggestion
from caffe_lite.proto.locations import SourceLocation
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.layer import ANY_COUNT, Layer, PlaceholderLayer
from caffe_lite.runtime.module_search import is_importable, is_user_module, warn_if_shadowed

log = logging.getLogger("caffe_lite")

LayerClass = TypeVar("LayerClass", bound=type[Layer])

# The origins of layer types
CAFFE = "Caffe"
PY_FASTER_RCNN = "py-faster-rcnn"
OURS = "caffe_lite"

_FIRST_FORK_FIELD_NUMBER = 200
"""In caffe.proto, the fields from this number on come from forks of Caffe."""


class LayerEntry(NamedTuple):
    """A registered layer type."""

    layer_class: type[Layer]
    param_blocks: tuple[str, ...]
    """The `*_param` blocks that the layer reads."""
    origin: str
    """The project whose arithmetic the layer follows."""


_entries: dict[str, LayerEntry] = {}


def register(
    name: str, *param_blocks: str, origin: str = CAFFE
) -> Callable[[LayerClass], LayerClass]:
    """Return a class decorator that registers a layer type.

    Args:
        name: The prototxt's `type`, or `module.Class` for a layer of type Python.
        param_blocks: The `*_param` blocks that the layer reads. Any other block is reported.
        origin: The project whose arithmetic the layer follows.
    """
    if "." in name:
        param_blocks += ("python_param",)

    def add_entry(layer_class: LayerClass) -> LayerClass:
        _entries[name] = LayerEntry(layer_class, param_blocks, origin)
        return layer_class

    return add_entry


@cache
def load_entries() -> dict[str, LayerEntry]:
    """Import every module under layers/, and return the registered types by name."""
    package = importlib.import_module("caffe_lite.layers")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _entries


def list_layer_types() -> list[str]:
    """Return the sorted names of all registered layer types."""
    return sorted(load_entries())


def get_registered_name(spec: Any) -> str:
    """Return the name that a LayerParameter selects: its type, or its Python `module.Class`."""
    if spec.type == "Python":
        return f"{spec.python_param.module}.{spec.python_param.layer}"
    return str(spec.type)


def find_entry(spec: Any, module_directories: Sequence[str]) -> LayerEntry:
    """Return the entry for a LayerParameter, or raise a LayerError if its type is unknown.

    A user's Python layer, whose module may be in `module_directories`, gets the entry "Python".
    """
    if spec.type == "Python":
        return _find_python_entry(spec, module_directories)
    entries = load_entries()
    if spec.type in entries and "." not in spec.type:
        return entries[spec.type]
    hint = format_suggestion(spec.type, [name for name in entries if "." not in name])
    if spec.type.endswith("Data"):
        hint += " To feed a net, use an Input layer or a Python layer."
    hint = hint or " docs/layers.md lists the supported types."
    raise LayerError(f"unknown layer type '{spec.type}'.{hint}", "type")


def _find_python_entry(spec: Any, module_directories: Sequence[str]) -> LayerEntry:
    entries = load_entries()
    module = spec.python_param.module
    name = get_registered_name(spec)
    if name in entries and not is_user_module(module):
        warn_if_shadowed(module, module_directories)
        return entries[name]
    if is_importable(module, module_directories):
        return entries["Python"]
    hint = "" if name in entries else format_suggestion(name, entries)
    raise LayerError(
        f"unknown Python layer '{name}': there is no module '{module}' on PYTHONPATH, beside the "
        f"prototxt, or in the working directory or its lib/.{hint}",
        "module",
    )


def build_layer(
    spec: Any, location: SourceLocation, definition: NetDefinition, context: Context
) -> tuple[Layer, list[LayerError]]:
    """Construct the layer that the LayerParameter `spec` describes.

    Returns:
        layer: The layer, or a PlaceholderLayer if it cannot be built.
        errors: Everything that prevents the layer from running.
    """
    layer: Layer = PlaceholderLayer(spec, context)
    errors: list[LayerError] = []
    unknown_fields = definition.location.unknown_fields
    if location.find_field("type") in unknown_fields:  # The parser has reported a fork's V1 type.
        return layer, errors
    try:
        entry = find_entry(spec, context.module_directories)
        errors += _check_unread_blocks(spec, entry, location, definition)
        if entry.layer_class.is_loss and not spec.top:
            spec.top.append(f"({spec.name})")  # Caffe gives a hidden top to a loss without one.
        count_errors = list(_check_blob_counts(spec, entry.layer_class))
        errors += count_errors
        # A layer that has lost an unknown field would report only the consequences of that loss.
        has_all_fields = not unknown_fields or unknown_fields.keys().isdisjoint(
            location.iter_descendants()
        )
        is_allowed = context.imports_user_code or not entry.layer_class.is_user_defined
        if has_all_fields and is_allowed and not count_errors:
            layer = entry.layer_class(spec, context)
    except LayerError as error:
        errors.append(error)
    return layer, errors + layer.setup_errors


def warn_once(definition: NetDefinition, message: str) -> None:
    """Log a warning about a prototxt once, however many graphs are built from it."""
    if message not in definition.location.logged_warnings:
        definition.location.logged_warnings.add(message)
        log.warning("%s", message)


def _check_unread_blocks(
    spec: Any, entry: LayerEntry, location: SourceLocation, definition: NetDefinition
) -> Iterator[LayerError]:
    """Yield an error for each `*_param` block that the layer ignores but a fork's might read.

    If both the block and the layer come from BVLC Caffe, which ignores the block too, only warn.
    """
    for block, settings in spec.ListFields():
        if not block.name.endswith("_param") or block.name in entry.param_blocks:
            continue
        fields = [field for field, _ in settings.ListFields() if field.name != "engine"]
        if not fields:
            continue
        message = f"a {spec.type} layer does not read {block.name}"
        is_bvlc_block = all(field.number < _FIRST_FORK_FIELD_NUMBER for field in (block, *fields))
        if is_bvlc_block and entry.origin == CAFFE:
            prefix = f"{location.find_field(block.name)}: layer '{spec.name}'"
            warn_once(definition, f"{prefix}: {message}, here or in Caffe")
        else:
            yield LayerError(
                f"{message}. If the net is from a fork where it does, the results would differ; "
                "otherwise delete the block",
                block.name,
            )


def _check_blob_counts(spec: Any, layer_class: type[Layer]) -> Iterator[LayerError]:
    allowed_counts = {"bottom": layer_class.bottom_counts, "top": layer_class.top_counts}
    for field, allowed in allowed_counts.items():
        actual = len(getattr(spec, field))
        if actual in allowed:
            continue
        is_unbounded = ANY_COUNT[-1] in allowed
        expected = f"{allowed[0]} or more" if is_unbounded else " or ".join(map(str, allowed))
        noun = field if expected == "1" else f"{field}s"
        yield LayerError(f"this layer takes {expected} {noun}, but has {actual}", field)
