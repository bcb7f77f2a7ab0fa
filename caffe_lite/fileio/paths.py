"""Paths and file names that come from users' files, and so may be unportable or unsafe."""

import os
import re
from pathlib import PureWindowsPath

PathLike = str | os.PathLike[str]

_INTENTIONAL_ESCAPE = re.compile(
    r"""\\[\\"'] | \\x[\da-fA-F]{2} | \\u[\da-fA-F]{4} | \\U[\da-fA-F]{8}
    | \\3[0-7]{2}(\\2[0-7]{2})+""",
    re.VERBOSE,
)
"""The escape sequences that programs write into paths. The last one is UTF-8 in octal."""

_RESERVED_CHARACTER = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^\.')


def normalize_windows_paths(text: str, key_pattern: str) -> str:
    r"""Replace the backslashes of hand-typed Windows paths in prototxt or YAML `text`.

    `key: "C:\new\train"` becomes `key: "C:/new/train"`, so that a parser does not read `\n` and
    `\t` as escapes. A value whose backslashes are all intentional escapes is unchanged.

    Args:
        text: The content of the file.
        key_pattern: A regular expression for the keys whose quoted values are paths.
    """

    def normalize_entry(match: re.Match[str]) -> str:
        entry = match[0]
        has_separator = "\\" in _INTENTIONAL_ESCAPE.sub("", entry)
        return re.sub(r"\\\\?", "/", entry) if has_separator else entry

    entry_pattern = rf"""\b(?:{key_pattern})[ \t]*:[ \t]*("[^"\n]*"|'[^'\n]*')"""
    return re.sub(entry_pattern, normalize_entry, text)


def is_contained_path(relative_path: str) -> bool:
    """Return whether `relative_path` stays inside its base directory on POSIX and on Windows."""
    path = PureWindowsPath(relative_path)
    return not path.anchor and ".." not in path.parts


def escape_file_name(text: str) -> str:
    """Percent-encode separators, reserved characters and a leading dot, to get one file name."""
    return _RESERVED_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", text)
