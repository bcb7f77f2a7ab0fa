"""Conversion of a value, typed or given as text, to the declared type of its setting."""

import math
import os
from contextlib import suppress
from typing import Annotated, Any, get_args, get_origin

import msgspec
import numpy as np

from caffe_lite.config.settings import CHANNEL_VALUE_TYPES, Section
from caffe_lite.fileio.mat_files import read_mat

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_PUNCTUATION_TO_SPACES = str.maketrans("[](),'", "      ")
_CHANNEL_SHAPE = (1, 1, 3)


class RequirementError(ValueError):
    """An invalid value. The message completes the sentence "the setting must be ..."."""


def convert_value(section: Section, name: str, value: Any) -> Any:
    """Return `value` in the type of the setting `name` of `section`, or raise RequirementError."""
    if name == "PIXEL_MEANS" and _is_mean_image(value):
        return np.array(value, np.float64)
    if name in CHANNEL_VALUE_TYPES:
        return np.reshape(_convert_list(value, CHANNEL_VALUE_TYPES[name]), _CHANNEL_SHAPE)

    annotation = section.__dataclass_fields__[name].type
    value_type = _strip_constraint(annotation)
    if value_type is str:
        if "\0" in str(value):
            raise RequirementError("text without a NUL")
        return str(value)
    if value_type is bool:
        if str(value).lower() not in _BOOLEANS:
            raise RequirementError("True or False")
        return _check_constraint(_BOOLEANS[str(value).lower()], annotation)
    if value_type in (int, float):
        requirement = "an integer" if value_type is int else "a number"
        (number,) = _parse_numbers(value, value_type, 1, requirement)
        return _check_constraint(number, annotation)

    numbers = _convert_list(value, annotation)
    if name == "PIXEL_RANGE" and any(numbers) and numbers[0] >= numbers[1]:
        raise RequirementError("[black, white] with black below white, or [0, 0]")
    return numbers


def convert_image_means(rgb_means: Any) -> np.ndarray:
    """Convert the MATLAB release's `image_means` to (1, 1, 3) or (H, W, 3) float64 BGR means.

    Args:
        rgb_means: One number, three, a mean image, or the path of a .mat file with one of those.
    """
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(rgb_means, str) and rgb_means.lower().endswith(".mat"):
            (rgb_means,) = read_mat(os.path.expanduser(rgb_means)).values()
        elif isinstance(rgb_means, str):
            rgb_means = rgb_means.translate(_PUNCTUATION_TO_SPACES).split()
        means = np.asarray(rgb_means, np.float64)
        if means.size in (1, 3):
            means = np.resize(means, _CHANNEL_SHAPE)
        if _is_mean_image(means):
            return means[..., ::-1].copy()
    raise RequirementError(
        "a number, three in RGB order, or a .mat file with one H x W x 3 mean image"
    )


def _is_mean_image(value: Any) -> bool:
    with suppress(ValueError, TypeError, OverflowError):
        means = np.asarray(value, np.float64)
        return means.shape[2:] == (3,) and means.size > 0 and bool(np.isfinite(means).all())
    return False


def _convert_list(value: Any, annotation: Any) -> tuple[Any, ...]:
    """Convert `value` to `Annotated[tuple[element, ...], Meta(min_length, max_length)]`."""
    tuple_type, length_constraint = get_args(annotation)
    element_annotation = get_args(tuple_type)[0]
    number_type = _strip_constraint(element_annotation)
    noun = "integers" if number_type is int else "numbers"
    length = length_constraint.max_length
    requirement = f"a list of {length} {noun}" if length else f"a list of {noun}"
    numbers = _parse_numbers(value, number_type, length, requirement)
    return tuple(_check_constraint(number, element_annotation) for number in numbers)


def _parse_numbers(
    value: Any, number_type: type, length: int | None, requirement: str
) -> list[Any]:
    """Return the finite numbers in the text form of `value`, ignoring brackets and commas.

    There must be `length` of them or, if that is None, at least one.
    """
    text = str(value.tolist() if isinstance(value, np.ndarray) else value)
    try:
        numbers = [float(token) for token in text.translate(_PUNCTUATION_TO_SPACES).split()]
    except ValueError:
        raise RequirementError(requirement) from None
    has_valid_length = len(numbers) == length if length else len(numbers) > 0
    is_valid = float.is_integer if number_type is int else math.isfinite
    if not (has_valid_length and all(map(is_valid, numbers))):
        raise RequirementError(requirement)
    return list(map(number_type, numbers))


def _check_constraint(value: Any, annotation: Any) -> Any:
    """Return `value` if it meets the `msgspec.Meta` of `annotation`, or raise its description."""
    if get_origin(annotation) is not Annotated:
        return value
    constraint = get_args(annotation)[1]
    with suppress(msgspec.ValidationError):
        if value != (constraint.extra or {}).get("excluded"):
            return msgspec.convert(value, annotation)
    raise RequirementError(constraint.description)


def _strip_constraint(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
