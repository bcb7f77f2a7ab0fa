"""Source locations of a prototxt's fields, and errors that cite them.

The protobuf parser keeps no line numbers, so a separate scan of the text recovers them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits

LAYER_FIELDS = ("layer", "layers")
"""The fields of a NetParameter that hold layers, in the current and the V1 format."""
TOO_MANY_LAYERS_MESSAGE = f"the net has more than the limit of {limits.MAX_LAYERS:,} layers"

_MAX_REPORTED_ERRORS = 40
_MAX_TEXT_LENGTH = 4096

# An unterminated string matches too. Otherwise, each quote inside it would start a new search.
_TOKEN = re.compile(
    r"""
      (?:\#.*\s*)++  # comments
    | (?P<string>"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?)
    | (?P<field>\b[A-Za-z_]\w*+)(?=\s*+[:{<])
    | (?P<open>[{<])
    | (?P<close>[}>])
    | :[ \t]*+(?P<identifier>[A-Za-z_]\w*)
    """,
    re.VERBOSE,
)


@dataclass(eq=False, slots=True)
class SourceLocation:
    """A field of a prototxt, as a node in the tree of its fields. The root is the whole file."""

    path: str
    line: int = 1
    name: str = ""
    text: str = ""
    """The value as it was typed, if it is a string or an identifier."""
    children: list["SourceLocation"] = field(default_factory=list)
    end_line: int | None = None
    """The line of the closing brace, if there is one."""
    span: tuple[int, int] | None = None
    """The value's start and end offsets in the file, if it is an identifier."""
    unknown_fields: dict["SourceLocation", str] = field(default_factory=dict)
    """Root only: an error description for each field or enum value that the schema lacks."""
    logged_warnings: set[str] = field(default_factory=set)
    """Root only: the warnings logged so far, since several graphs may be built from one file."""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def iter_descendants(self) -> Iterator["SourceLocation"]:
        """Yield the children, and then the descendants of each child."""
        yield from self.children
        for child in self.children:
            yield from child.iter_descendants()

    def find_field(self, name: str, index: int = 0) -> "SourceLocation":
        """Return occurrence `index` of the field `name` among the descendants, or else `self`."""
        matches = (location for location in self.iter_descendants() if location.name == name)
        return next(islice(matches, index, None), self)


class PrototxtError(CaffeError):
    """An error at a known location in a prototxt."""

    def __init__(self, location: SourceLocation, description: str) -> None:
        super().__init__(location, description)
        self.location = location
        self.description = description

    def __str__(self) -> str:
        return f"{self.location}: {self.description}"


def raise_collected_errors(descriptions: dict[SourceLocation, str]) -> None:
    """Raise one CaffeError that lists `descriptions` in line order, unless there are none."""
    locations = sorted(descriptions, key=lambda location: location.line)
    lines = [f"{location}: {descriptions[location]}" for location in locations]
    if len(lines) > _MAX_REPORTED_ERRORS:
        lines[_MAX_REPORTED_ERRORS:] = [f"and {len(lines) - _MAX_REPORTED_ERRORS} more"]
    if lines:
        raise CaffeError("\n".join(lines))


def locate_fields(text: str, path: str) -> SourceLocation:
    """Return the tree of the fields in `text`, which need not be a valid prototxt.

    Raises:
        CaffeError: The text exceeds the limit on tokens, nesting depth or layers.
    """
    root = SourceLocation(path)
    open_messages = [root]
    current_field = root
    line = 1
    offset = 0
    layer_count = 0
    for token in _tokenize_prototxt(text, path):
        line += text.count("\n", offset, token.start())
        offset = token.start()
        if token.lastgroup == "field":
            current_field = SourceLocation(path, line, token[0])
            open_messages[-1].children.append(current_field)
        elif token.lastgroup == "string":
            current_field.text = (current_field.text + token[0][1:-1])[:_MAX_TEXT_LENGTH]
        elif token.lastgroup == "identifier":
            current_field.text = token["identifier"]
            current_field.span = token.span("identifier")
        elif token.lastgroup == "open":
            open_messages.append(current_field)
            if current_field.name in LAYER_FIELDS:
                layer_count += 1
            if len(open_messages) > limits.MAX_NESTING_DEPTH:
                raise CaffeError(
                    f"{current_field}: more than {limits.MAX_NESTING_DEPTH} braces are open; "
                    "add the missing '}'"
                )
            if layer_count > limits.MAX_LAYERS:
                raise CaffeError(f"{current_field}: {TOO_MANY_LAYERS_MESSAGE}")
        elif token.lastgroup == "close" and len(open_messages) > 1:
            open_messages.pop().end_line = line
    return root


def _tokenize_prototxt(text: str, path: str) -> list[re.Match[str]]:
    tokens = list(islice(_TOKEN.finditer(text), limits.MAX_PROTOTXT_TOKENS + 1))
    if len(tokens) > limits.MAX_PROTOTXT_TOKENS:
        raise CaffeError(
            f"{path}: the file has more than the limit of {limits.MAX_PROTOTXT_TOKENS:,} names, "
            "strings, braces and comments"
        )
    return tokens
