"""Size-limited YAML parsing, for config files and for layers' `param_str`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from caffe_lite.config.settings import IMAGE_MEANS_KEY, SECTION_NAMES
from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.package_data import find_model_file
from caffe_lite.fileio.paths import PathLike, is_contained_path, normalize_windows_paths
from caffe_lite.fileio.reading import read_text

_PATH_KEY_PATTERN = f"ROOT_DIR|DATA_DIR|MODELS_DIR|EXP_DIR|{IMAGE_MEANS_KEY}"
_DEFAULT_INDENT_WIDTH = 4


class Entry(NamedTuple):
    """One assignment of a setting, before its value is validated."""

    origin: str
    """The source, such as a file and line, for error messages."""
    key: str
    value: Any


class YamlLoader(yaml.SafeLoader):
    """A safe loader that limits depth and alias expansion, and raises only YAMLError.

    It also accepts the `!!python/tuple` tag, which py-faster-rcnn's files use.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._max_depth = 0
        self._expanded_size = 0
        self._anchor_extents: dict[yaml.Node, tuple[int, int]] = {}
        """The depth and the size that an alias of each completed node expands to."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            # A node that is not complete contains this alias, so its depth is infinite.
            depth, size = self._anchor_extents.get(node, (limits.MAX_NESTING_DEPTH, 0))
            self._add_extent(depth, size, event)
            return node

        start_size = self._expanded_size
        outer_max_depth = self._max_depth
        self._depth += 1
        self._max_depth = 0
        self._add_extent(0, 1 + len(getattr(event, "value", "")), event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            depth = self._max_depth - self._depth
            self._anchor_extents[node] = depth, self._expanded_size - start_size
        self._max_depth = max(self._max_depth, outer_max_depth)
        return node

    def _add_extent(self, depth: int, size: int, event: yaml.Event) -> None:
        self._max_depth = max(self._max_depth, self._depth + depth)
        self._expanded_size += size
        if self._max_depth > limits.MAX_NESTING_DEPTH:
            raise _make_error(f"values are nested more than {limits.MAX_NESTING_DEPTH} deep", event)
        if self._expanded_size > limits.MAX_CONFIG_BYTES:
            limit = limits.format_byte_limit(limits.MAX_CONFIG_BYTES)
            raise _make_error(f"aliases repeat over {limit}", event)

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:  # An escape or a version number is too large.
            raise yaml.MarkedYAMLError(problem=str(error), problem_mark=self.get_mark()) from None

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            type_name = node.tag.rpartition(":")[2]
            raise _make_error(f"the value is not a valid {type_name}", node) from None

    def construct_tuple(self, node: Any) -> list[Any]:
        """Read a `!!python/tuple` as a list."""
        return self.construct_sequence(node)

    def construct_integer(self, node: Any) -> int:
        """Read a decimal or hexadecimal integer. YAML 1.1 would read 010 as 8, and 1:30 as 90."""
        text = str(self.construct_scalar(node))
        return int(text, 16 if "x" in text else 10)


YamlLoader.add_constructor("tag:yaml.org,2002:python/tuple", YamlLoader.construct_tuple)
YamlLoader.add_constructor("tag:yaml.org,2002:int", YamlLoader.construct_integer)


def _make_error(message: str, element: Any) -> yaml.YAMLError:
    """Return an error located at a YAML node or event."""
    return yaml.MarkedYAMLError(problem=message, problem_mark=element.start_mark)


def read_entries(path: PathLike) -> list[Entry]:
    """Return the assignments in a YAML config file, in order and with dotted keys.

    Raises:
        CaffeError: If the file is not a YAML mapping, or its EXP_DIR leaves the output directory.
    """
    text = read_text(find_model_file(path), limits.MAX_CONFIG_BYTES)
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    # Among lines that are indented with spaces, a tab stands for one level.
    indents = re.findall(r"^ {1,8}(?=\w)", text, re.MULTILINE)
    indent_width = min(map(len, indents), default=_DEFAULT_INDENT_WIDTH)
    try:
        loader = YamlLoader(
            normalize_windows_paths(text, _PATH_KEY_PATTERN).expandtabs(indent_width)
        )
        root = loader.get_single_node()
        return list(_iter_entries(loader, root, path)) if root else []
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ". Does it mix tabs and spaces?" if "\t" in text else ""
        raise CaffeError(f"{path}:{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise CaffeError(f"{path}: not valid YAML: {error}") from None


def _iter_entries(
    loader: YamlLoader, mapping: yaml.Node, path: PathLike, prefix: str = ""
) -> Iterator[Entry]:
    if not isinstance(mapping, yaml.MappingNode):
        raise CaffeError(f"{path}:{mapping.start_mark.line + 1}: expected lines of KEY: value")
    for key_node, value_node in mapping.value:
        origin = f"{path}:{key_node.start_mark.line + 1}"
        key = f"{prefix}{key_node.value}"
        if key in SECTION_NAMES:
            if value_node.value:
                yield from _iter_entries(loader, value_node, path, f"{key}.")
            continue
        # A scalar stays text for the setting's type to convert: YAML 1.1 would read 1e-3 as a
        # string, and `no` as False.
        is_scalar = isinstance(value_node, yaml.ScalarNode)
        value = value_node.value if is_scalar else loader.construct_object(value_node)
        if isinstance(value, str) and re.fullmatch(_PATH_KEY_PATTERN, key):
            value = value.replace("\\", "/")
        if key == IMAGE_MEANS_KEY:
            sibling_path = Path(path).parent / str(value)
            value = str(sibling_path) if os.path.isfile(sibling_path) else value
        if key == "EXP_DIR" and not is_contained_path(str(value)):
            raise CaffeError(
                f"{origin}: EXP_DIR names a directory within output/, so it cannot be {value!r}. "
                "To write elsewhere, give --output"
            )
        yield Entry(origin, key, value)


def parse_param_str(text: str) -> dict[str, Any]:
    """Return a layer's param_str as a mapping, or an empty one if it is not a YAML mapping."""
    try:
        values = yaml.load(text.expandtabs(), YamlLoader)
    except yaml.YAMLError:  # A built-in layer reports this, and a custom one may use any format.
        return {}
    return values if isinstance(values, dict) else {}
