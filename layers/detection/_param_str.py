"""The reader for the YAML in the param_str of py-faster-rcnn's Python layers."""

import math
from typing import Any

import yaml

from caffe_lite.config.yaml_files import YamlLoader
from caffe_lite.errors import LayerError, format_suggestion

REQUIRED: Any = None
"""The default of a key that must be specified."""


def read_param_str(spec: Any, **defaults: Any) -> dict[str, Any]:
    """Return the value of each key in `defaults`, from the layer's param_str if it is there.

    Raises:
        LayerError: The YAML is invalid, or a key is unknown, is missing or has an invalid value.
    """
    try:
        values = yaml.load(spec.python_param.param_str.expandtabs(), YamlLoader) or {}
    except yaml.YAMLError as error:
        reason = getattr(error, "problem", error)
        raise LayerError(f"param_str is not valid YAML: {reason}", "param_str") from None
    if not isinstance(values, dict):
        example = f"'{next(iter(defaults))}': 16"
        raise LayerError(f'param_str must hold keys and values, as in "{example}"', "param_str")
    for key in values:
        if key not in defaults:
            hint = format_suggestion(str(key), defaults) or f" Valid keys: {', '.join(defaults)}."
            raise LayerError(f"unknown key '{key}' in param_str.{hint}", "param_str")
    return {key: _convert_value(key, value) for key, value in (defaults | values).items()}


def read_num_classes(spec: Any) -> int:
    """Return K from a param_str whose only key is num_classes."""
    return int(read_param_str(spec, num_classes=REQUIRED)["num_classes"])


def _convert_value(key: str, value: Any) -> Any:
    if value is None:
        raise LayerError(f"param_str must specify '{key}'", "param_str")
    convert, description = _CONVERTERS[key]
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError):
        raise LayerError(
            f"'{key}' in param_str must be {description}, not {value!r:.80}", "param_str"
        ) from None


def _convert_number(value: Any, lower_bound: float = -math.inf) -> float:
    number = float(value)  # This accepts strings too, since YAML takes 1e3 and 08 for strings.
    if not lower_bound < number < math.inf:
        raise ValueError(number)
    return number


def _convert_positive_number(value: Any) -> float:
    return _convert_number(value, lower_bound=0)


def _convert_positive_numbers(value: Any) -> tuple[float, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not items:
        raise ValueError(value)
    return tuple(map(_convert_positive_number, items))


def _convert_bool(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(value)
    return bool(value)


_CONVERTERS: dict[str, tuple[Any, str]] = {
    "num_classes": (_convert_positive_number, "a positive number"),
    "feat_stride": (_convert_positive_number, "a positive number"),
    "base_size": (_convert_positive_number, "a positive number"),
    "scales": (_convert_positive_numbers, "a list of positive numbers, as in [8, 16, 32]"),
    "ratios": (_convert_positive_numbers, "a list of positive numbers, as in [0.5, 1, 2]"),
    "allowed_border": (_convert_number, "a number"),
    "exact_gradient": (_convert_bool, "true or false"),
}
"""The converter of each key, and a description of the values that it accepts."""
