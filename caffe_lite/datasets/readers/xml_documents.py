"""Parsing of untrusted XML files, with no entity expansion and no access to other files.

Tools vary the case and the namespace of tags, so readers navigate with this module's functions,
which ignore both.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

import webencodings  # type: ignore[import-untyped]
from lxml import etree

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.reading import read_bytes

Element: TypeAlias = etree._Element

_PARSER = etree.XMLParser(
    resolve_entities=False,
    load_dtd=False,
    no_network=True,
    remove_blank_text=True,
    remove_comments=True,
    remove_pis=True,
)
_IS_TOO_DEEP = etree.XPath(f"boolean({'/*' * (limits.MAX_NESTING_DEPTH + 1)})")
_LEADING_WHITESPACE = re.compile(rb"\A(\xef\xbb\xbf)?\s+")
"""Editors leave blank lines before the XML declaration, which the standard forbids."""
_ENCODING_LABEL = re.compile(rb"""\A(<\?xml[^>]*encoding=["'])([\w-]+)""")
_FORBIDDEN_DECLARATION = re.compile(rb"<!(ENTITY|ATTLIST)")
_ENTITY_MESSAGE = "XML's entities and default attributes are not expanded; write out their values"
_DEPTH_MESSAGE = f"the elements are nested more than {limits.MAX_NESTING_DEPTH} deep"


def parse_xml(path: Path) -> Element:
    """Return the root element of a file.

    Raises:
        CaffeError: If the file is malformed, nested too deeply, or relies on a DTD.
    """
    content = read_bytes(path)
    _reject_declarations(path, content)
    content = _LEADING_WHITESPACE.sub(rb"\1", content, count=1)
    content = _ENCODING_LABEL.sub(_resolve_encoding_label, content, count=1)
    try:
        root = etree.fromstring(content, _PARSER)
    except etree.XMLSyntaxError as error:
        raise CaffeError(f"{path}:{error.lineno}: {_describe_syntax_error(error.msg)}") from None
    for warning in _PARSER.error_log:
        if warning.type_name == "WAR_UNDECLARED_ENTITY":  # An external DTD may declare it.
            raise CaffeError(f"{path}:{warning.line}: {_ENTITY_MESSAGE}")
    if _IS_TOO_DEEP(root):
        raise CaffeError(f"{path}: {_DEPTH_MESSAGE}")
    return root


def get_tag(element: Element) -> str:
    """Return the element's tag in lower case and without its namespace."""
    return _normalize_tag(element.tag)


def find_children(element: Element, tag: str) -> list[Element]:
    """Return the children that have `tag`."""
    return [child for child in element if _normalize_tag(child.tag) == tag]


def index_children(element: Element | None) -> dict[str, Element]:
    """Return the first child with each tag, which is none if `element` is absent."""
    if element is None:
        return {}
    return {_normalize_tag(child.tag): child for child in reversed(element)}


def get_text(element: Element | None) -> str:
    """Return the stripped text of `element`, which is empty if the element is absent."""
    return "" if element is None else (element.text or "").strip()


def _reject_declarations(path: Path, content: bytes) -> None:
    """Raise CaffeError for the declarations that lxml would apply to attribute values."""
    markup = content.replace(b"\0", b"")  # This exposes the ASCII characters of UTF-16 too.
    if declaration := _FORBIDDEN_DECLARATION.search(markup):
        line_number = markup.count(b"\n", 0, declaration.start()) + 1
        raise CaffeError(f"{path}:{line_number}: {_ENTITY_MESSAGE}")


def _resolve_encoding_label(match: re.Match[bytes]) -> bytes:
    """Replace a declared label with its WHATWG encoding. Windows tools declare GB2312 for GBK."""
    encoding = webencodings.lookup(match[2].decode())
    if encoding is None:
        return match[0]
    # WHATWG's Shift_JIS is code page 932. That of libxml2 reads a backslash as a yen sign.
    name = "cp932" if encoding.name == "shift_jis" else encoding.name
    return match[1] + name.encode()


def _describe_syntax_error(parser_message: str) -> str:
    reason = parser_message.partition(", line ")[0].strip()
    if reason.startswith("Excessive depth"):
        return _DEPTH_MESSAGE
    if "encoding" in reason or "UTF-8" in reason:
        return f"not valid XML: {reason}; save the file as UTF-8, or declare its actual encoding"
    return f"not valid XML: {reason}"


@lru_cache
def _normalize_tag(tag: object) -> str:
    return str(tag).rpartition("}")[2].lower()
