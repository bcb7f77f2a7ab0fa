"""Caffe's fillers, which give weights their initial values."""

import math
from typing import Any

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.errors import LayerError, format_choices_hint
from caffe_lite.proto.schema import get_enum_name

_TYPES = ("constant", "gaussian", "uniform", "positive_unitball", "xavier", "msra", "bilinear")


def check_filler(filler: Any, shape: Shape, field: str) -> None:
    """Raise a LayerError, located at `field`, if a FillerParameter cannot fill `shape`."""
    if filler.type not in _TYPES:
        hint = format_choices_hint(filler.type, _TYPES)
        raise LayerError(f"unknown filler type '{filler.type}'.{hint}", field)
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise LayerError(f"the bilinear filler needs square 4-D weights, not {shape}", field)


def generate_filler_values(filler: Any, shape: Shape, rng_key: int) -> np.ndarray:
    """Return float32 values that broadcast to `shape` and depend only on the arguments."""
    rng = np.random.Generator(np.random.Philox(key=rng_key))

    def draw_uniform(low: float, high: float) -> Any:
        return rng.random(shape, np.float32) * (high - low) + low

    values: Any
    match filler.type:
        case "uniform":
            values = draw_uniform(filler.min, filler.max)
        case "xavier":
            limit = math.sqrt(3 / _compute_fan(filler, shape))
            values = draw_uniform(-limit, limit)
        case "msra":
            std = math.sqrt(2 / _compute_fan(filler, shape))
            values = rng.standard_normal(shape, np.float32) * std
        case "gaussian":
            values = rng.standard_normal(shape, np.float32) * filler.std + filler.mean
            if filler.sparse >= 0:
                output_count = shape[0] if shape else 1
                values *= draw_uniform(0, output_count) < filler.sparse
        case "positive_unitball":
            values = draw_uniform(0, 1)
            values /= values.sum(tuple(range(1, len(shape))), keepdims=True)
        case "bilinear":
            values = _make_bilinear_kernel(shape[3])
        case _:
            values = filler.value
    return np.asarray(values, np.float32)


def _compute_fan(filler: Any, shape: Shape) -> float:
    """Return the fan-in, the fan-out or their mean, as the filler's variance_norm selects."""
    output_count, input_count = (*shape, 1, 1)[:2]
    fan_in = math.prod(shape) / max(output_count, 1)
    fan_out = math.prod(shape) / max(input_count, 1)
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return max(fans[get_enum_name(filler, "variance_norm")], 1)


def _make_bilinear_kernel(kernel_size: int) -> np.ndarray:
    factor = math.ceil(kernel_size / 2)
    center = (2 * factor - 1 - factor % 2) / (2 * factor)
    ramp = 1 - np.abs(np.arange(kernel_size) / factor - center)
    return np.outer(ramp, ramp)
