"""Symbolic arithmetic that the converters and the preprocessing share."""

from typing import NamedTuple

from caffe_lite.export.builder import FLOAT32, INT64, Symbol


class Tap(NamedTuple):
    """One term of an interpolation along an axis. Both fields have the shape of the positions."""

    cells: Symbol
    """The int64 cell that each position reads."""
    weights: Symbol
    """The float32 weight of that cell."""


def compute_linear_taps(positions: Symbol, last_index: Symbol) -> list[Tap]:
    """Return the two taps that interpolate at `positions`, clipped to [0, `last_index`]."""
    positions = positions.clip(0, last_index)
    lower_indices = positions.astype(INT64)
    upper_indices = (lower_indices + 1).minimum(last_index.astype(INT64))
    fractions = (positions - lower_indices.astype(positions.dtype)).astype(FLOAT32)
    return [Tap(lower_indices, 1 - fractions), Tap(upper_indices, fractions)]


def scale_and_shift(x: Symbol, scale: float, shift: float = 0) -> Symbol:
    """Return `x * scale + shift`, with no node for a scale of 1 or a shift of 0."""
    if scale != 1:
        x = x * scale
    return x + shift if shift else x


def round_toward_zero(x: Symbol) -> Symbol:
    """Drop the fractional part, keeping the dtype."""
    return x.astype(INT64).astype(x.dtype)
