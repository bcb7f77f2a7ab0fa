"""A reader of py-faster-rcnn's pickles, which are lists of arrays, that runs no code from them."""

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes

_MAX_EXTRA_ENTRIES = 100_000
"""The number of list entries that a file may have beyond one per byte. Shared references let a
small file expand to exponentially many."""


def read_array_lists(path: PathLike, depth: int = 1) -> list[Any]:
    """Read numeric arrays that are nested in `depth` levels of lists or tuples.

    An empty list where an array is expected becomes an empty array.

    Raises:
        CaffeError: The file is damaged, or holds anything else.
    """
    content = read_bytes(path)
    try:
        # Python 2 stores an array's bytes in a str, which Latin-1 decodes without loss.
        root = _RestrictedUnpickler(io.BytesIO(content), encoding="latin-1").load()
        entry_budget = iter(range(len(content) + _MAX_EXTRA_ENTRIES))
        return _extract_arrays(root, depth, entry_budget)
    except Exception as error:  # pickle has no single exception type for a malformed file
        expected = " of ".join(["a list", *["lists"] * (depth - 1), "numeric arrays"])
        raise CaffeError(f"{path}: not a valid pickle of {expected}: {error}") from None


def _extract_arrays(value: Any, depth: int, entry_budget: Iterator[int]) -> Any:
    if next(entry_budget, None) is None:
        raise ValueError(
            "the lists repeat each other, with far more entries than the file has bytes"
        )
    if depth and isinstance(value, list | tuple):
        return [_extract_arrays(item, depth - 1, entry_budget) for item in value]
    if not depth and isinstance(value, _ArrayStub):
        return value.array
    if not depth and value == []:
        return np.empty(0)
    actual = "array" if isinstance(value, _ArrayStub) else type(value).__name__
    expected = "a list" if depth else "an array"
    raise ValueError(f"found {actual} in place of {expected}")


class _DtypeStub:
    """A substitute for `numpy.dtype`, whose `__setstate__` does not validate its input."""

    def __init__(self, type_code: str, *_: Any) -> None:
        if not re.fullmatch(r"[fiu]\d+", type_code):
            raise ValueError(f"the file holds an array of type '{type_code}'")
        self.dtype = np.dtype(type_code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayStub:
    """A substitute for `numpy.ndarray`, whose `__setstate__` does not validate its input."""

    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, content = state[-4:]
        if isinstance(content, str):
            content = _encode_latin1(content)
        self.array = _create_array_stub(content, dtype, shape, "F" if is_fortran else "C").array


def _create_array_stub(
    content: bytes, dtype: _DtypeStub, shape: tuple[int, ...], order: Literal["C", "F"]
) -> _ArrayStub:
    stub = _ArrayStub()
    stub.array = np.frombuffer(content, dtype.dtype).reshape(shape, order=order)
    return stub


def _encode_latin1(text: str = "", *_: Any) -> bytes:
    return text.encode("latin-1")


_ALLOWED_GLOBALS = {
    "numpy.dtype": _DtypeStub,
    "numpy.ndarray": _ArrayStub,
    "numpy.core.multiarray._reconstruct": _ArrayStub,
    "numpy.core.numeric._frombuffer": _create_array_stub,  # protocol 5
    "_codecs.encode": _encode_latin1,  # Python 3's bytes, up to protocol 2
    "__builtin__.bytes": _encode_latin1,
}
_HASHING_OPCODES = pickle.EMPTY_DICT + pickle.DICT + pickle.EMPTY_SET + pickle.FROZENSET


class _RestrictedUnpickler(pickle._Unpickler):
    """An unpickler for lists and arrays only.

    It extends the pure Python unpickler. The C one allocates whatever sizes a file declares, and
    its opcodes cannot be disabled.
    """

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if qualified_name not in _ALLOWED_GLOBALS:
            raise ValueError(f"the file asks for {module}.{name}, which is not run")
        return _ALLOWED_GLOBALS[qualified_name]

    def _load_stub_state(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], _ArrayStub | _DtypeStub):
            raise ValueError("the file sets the attributes of an object that is not an array")
        self.stack[-1].__setstate__(state)

    def _reject_hashing(self) -> None:
        # Hashing a deeply nested tuple would overflow the C stack.
        raise ValueError("found dict or set in place of a list")

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: _load_stub_state,
        # BYTEARRAY8 would allocate the declared size before it reads any data.
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
        **dict.fromkeys(_HASHING_OPCODES, _reject_hashing),
    }
