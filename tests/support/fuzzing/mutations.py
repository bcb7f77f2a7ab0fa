"""Mutators, which take a file's bytes and a `random.Random`, and return corrupted bytes."""

import io
import json
import re
import struct

import numpy as np
from google.protobuf import text_format

_SMALL_INTEGERS = 0, 0, 1, 1, 2, 3, 4, 5, 7, 16, 17, 33, -1, -1, -2, -5
_BOUNDARY_INTEGERS = 255, 32768, 65536, 2**31 - 1, 2**31, 2**32 - 1, -(2**31), 2**63 - 1
INTEGERS = _SMALL_INTEGERS + _BOUNDARY_INTEGERS
FLOATS = 0.0, 0.5, 1.0, -1.0, 1e-3, 1e-40, 1e9, 3e38, -3e38, np.nan, np.inf, -np.inf
_TOKENS = (
    *map(str, INTEGERS + FLOATS),
    *["", "1e999", "9" * 400, "null", "true", "[]", "{}", "[[]]", "[1, 2]", '{"a": 1}', '""', "'"],
    *["../x", "/", "C:\\x", "\\u0000", "\\0", "\\ud800", "\\377", "\\UFFFFFFFF", "é", "x" * 300],
    *["&a [1]", "*a", "!!int", "!!set", "!!binary", "<<", "2020-13-45", "&a;", "&#0;", "<a/>"],
)
_DTYPES = "f2", "u1", "i8", "?", "c8", "U3", "S3", "M8[s]"

_TOKEN_PATTERN = re.compile(rb"\"[^\"\n]*\"|[\w.+-]+")
_WORD_PATTERN = re.compile(rb"[\w.+-]+")
_NUMBER_PATTERN = re.compile(rb"(?<!\w)-?\d[\d.e-]*")


def mutate_bytes(content, rng):
    """Overwrite, copy, delete, insert or truncate bytes at a random offset."""
    offset = rng.randrange(len(content) + 1)
    source_offset = rng.randrange(len(content) + 1)
    length = rng.choice([1, 2, 4, 8, 16, 64])
    integer = struct.pack("<q", rng.choice(INTEGERS))[: rng.choice([1, 2, 4, 8])]
    copied = content[source_offset : source_offset + length]
    edits = [
        (1, bytes([rng.randrange(256)])),
        (1, bytes(byte ^ 1 << rng.randrange(8) for byte in content[offset : offset + 1])),
        (len(integer), integer),
        (len(integer), integer[::-1]),
        (length, copied),
        rng.choice([(length, b""), (0, copied), (len(content), b"")]),
    ]
    removed_count, inserted = rng.choice(edits)
    return content[:offset] + inserted + content[offset + removed_count :]


def mutate_text(content, rng):
    """Replace a token or a line. That usually keeps the syntax, so the change passes the parser."""
    choice = rng.random()
    tokens = list(rng.choice([_TOKEN_PATTERN, _WORD_PATTERN, _NUMBER_PATTERN]).finditer(content))
    if choice < 0.1 or not tokens:
        return mutate_bytes(content, rng)
    if choice < 0.3:
        lines = content.split(b"\n")
        index = rng.randrange(len(lines))
        lines[index : index + rng.randrange(2)] = rng.sample(lines, rng.randrange(2))
        return b"\n".join(lines)
    token = rng.choice(tokens)
    replacement = rng.choice(tokens)[0] if choice < 0.5 else rng.choice(_TOKENS).encode()
    return content[: token.start()] + replacement + content[token.end() :]


def mutate_prototxt(content, rng, *, message_type, text_probability=0.25):
    """Set or clear a field of the schema or, with `text_probability`, mutate the text."""
    try:
        message = text_format.Parse(content.decode(), message_type())
    except (text_format.ParseError, UnicodeError):
        return mutate_text(content, rng)
    if rng.random() < text_probability:
        return mutate_text(content, rng)
    _mutate_field(rng.choice(list(_walk_messages(message))), _WORD_PATTERN.findall(content), rng)
    return text_format.MessageToString(message).encode()


def _walk_messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if hasattr(value, "add") else [value]:
                yield from _walk_messages(child)


def _mutate_field(message, words, rng):
    present_fields = [field for field, _ in message.ListFields()]
    field = rng.choice(rng.choice([present_fields, []]) or message.DESCRIPTOR.fields)
    current = getattr(message, field.name)
    is_repeated = hasattr(current, "extend")
    if field in present_fields and rng.random() < 0.15:
        if is_repeated:
            current.pop(rng.randrange(len(current)))
        else:
            message.ClearField(field.name)
        return
    if field.message_type:
        _mutate_field(current.add() if is_repeated else current, words, rng)
        return
    value = _choose_field_value(field, words, rng)
    try:
        if not is_repeated:
            setattr(message, field.name, value)
        elif current and rng.random() < 0.7:
            current[rng.randrange(len(current))] = value
        else:
            current.append(value)
    except (ValueError, TypeError):  # the value is out of the field's range
        _mutate_field(message, words, rng)


def _choose_field_value(field, words, rng):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.cpp_type == field.CPPTYPE_STRING:
        word = rng.choice(words).decode()
        token = rng.choice(_TOKENS)
        if field.name == "param_str":
            return f"{word}: {token}"
        return rng.choice([word, word, word, token])
    if field.cpp_type == field.CPPTYPE_BOOL:
        return rng.random() < 0.5
    is_float = field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE)
    return rng.choice(FLOATS if is_float else INTEGERS)


def mutate_npz(content, rng):
    """Usually mutate an array inside the archive, since its checksums catch a changed byte."""
    if rng.random() < 0.2:
        return mutate_bytes(content, rng)
    try:
        arrays = dict(np.load(io.BytesIO(content)))
        name = rng.choice(sorted(arrays))
        arrays[name] = _mutate_array(arrays[name], rng)
    except Exception:  # an earlier mutation has already corrupted the archive
        return content
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _mutate_array(array, rng):
    edited = array.copy()
    if array.size and array.dtype.kind in "fiu":
        with np.errstate(all="ignore"):
            value = np.array(rng.choice(INTEGERS + FLOATS)).astype(array.dtype)
        edited.flat[rng.randrange(array.size)] = value
    flat = array.ravel()
    dtype = rng.choice(_DTYPES)
    reshaped = [array[None], flat, flat[1:], flat[:0], array.T]
    retyped = [np.ones(array.shape, dtype), np.ones((), dtype)]
    return rng.choice([edited] * 4 + reshaped + retyped)


def mutate_json(content, rng):
    """Replace or remove a value, which may be a list or an object."""
    try:
        root = [json.loads(content)]
    except ValueError:
        return mutate_text(content, rng)
    containers = [root]
    entries = []
    for container in containers:  # a breadth-first walk: the list grows during the loop
        for key in range(len(container)) if isinstance(container, list) else container:
            entries.append((container, key))
            if isinstance(container[key], list | dict):
                containers.append(container[key])
    container, key = rng.choice(entries)
    values = [None, True, "", "\0", "\ud800", "7", [], {}, [[]], [None], 10**400]
    values += [*INTEGERS[::3], *FLOATS, json.loads(json.dumps(rng.choice(containers)))]
    container[key] = rng.choice(values)
    if container is not root and rng.random() < 0.15:
        del container[key]
    mutated = json.dumps(root[0]).encode()
    return mutate_text(mutated, rng) if rng.random() < 0.2 else mutated
