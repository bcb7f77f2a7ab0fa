"""The files of a Hugging Face model: its weights, and the configuration that they need."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.reading import read_text

log = logging.getLogger("caffe_lite")

_HUB_PREFIX = "hf:"
_WEIGHTS_FILE = "model.safetensors"
_IMAGENET_MEANS = (0.485, 0.456, 0.406)
_IMAGENET_STDS = (0.229, 0.224, 0.225)
_SUPPORTED_RESNET_OPTIONS = {"hidden_act": "relu", "downsample_in_first_stage": False}
"""Options of a Transformers ResNet that change its outputs, but not its tensors."""


@dataclass(frozen=True)
class ModelConfig:
    """The input convention of a model: `(rgb_pixel / 255 - rgb_means) / rgb_stds`."""

    rgb_means: np.ndarray
    """(3,) float64, like `rgb_stds`."""
    rgb_stds: np.ndarray
    strides_in_first_1x1: bool
    """Whether a bottleneck block strides as in He's nets, rather than in its 3x3 convolution."""


def locate_weights(source: str) -> Path:
    """Return the local file for a path or for `hf:REPOSITORY`, which is downloaded if necessary."""
    if not source.startswith(_HUB_PREFIX):
        return Path(source)
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(source.removeprefix(_HUB_PREFIX), _WEIGHTS_FILE))
    except Exception as error:  # The client's errors have no common base across its versions.
        raise _create_download_error(source, _WEIGHTS_FILE, error) from None


def read_model_config(source: str) -> ModelConfig:
    """Read the JSON files that accompany the weights. The defaults are torchvision's.

    Raises:
        CaffeError: A file is invalid, or describes a variant that cannot be converted.
    """
    config = _read_json(source, "config.json")
    if feature := _find_unsupported_feature(config):
        raise CaffeError(f"{source}: config.json gives {feature}, which cannot be converted")

    timm_config = config.get("pretrained_cfg")
    if not isinstance(timm_config, dict):
        timm_config = config
    means = timm_config.get("mean")
    stds = timm_config.get("std")
    max_value = 1.0  # Of a pixel after rescaling, and before normalization.
    if means is None and stds is None:
        processor = _read_json(source, "preprocessor_config.json")
        is_normalized = processor.get("do_normalize", True)
        means = processor.get("image_mean") if is_normalized else 0
        stds = processor.get("image_std") if is_normalized else 1
        is_rescaled = processor.get("do_rescale", True)
        factor = processor.get("rescale_factor", 1 / 255) if is_rescaled else 1
        max_value = 255 * _parse_channels(source, "rescale_factor", factor, positive=True)[0]
    if means is None and stds is None:
        log.info("No config.json gives the mean and std of %s, so ImageNet's are used", source)
    rgb_means = _parse_channels(source, "mean", _IMAGENET_MEANS if means is None else means)
    rgb_stds = _parse_channels(
        source, "std", _IMAGENET_STDS if stds is None else stds, positive=True
    )
    return ModelConfig(
        rgb_means / max_value,
        rgb_stds / max_value,
        strides_in_first_1x1=bool(config.get("downsample_in_bottleneck")),
    )


def _find_unsupported_feature(config: dict[str, Any]) -> str | None:
    if config.get("model_type") == "resnet":
        for key, supported_value in _SUPPORTED_RESNET_OPTIONS.items():
            if config.get(key, supported_value) != supported_value:
                return f"{key} {config[key]}"
    if str(config.get("architecture")).startswith(("resnetaa", "resnetblur")):
        return f"the anti-aliased architecture {config['architecture']}"
    return None


def _parse_channels(source: str, key: str, value: Any, *, positive: bool = False) -> np.ndarray:
    """Return one finite number or three as a (3,) float64 array."""
    with suppress(TypeError, ValueError, OverflowError):
        channels = np.broadcast_to(np.asarray(value, np.float64), 3)
        if np.isfinite(channels).all() and (not positive or channels.min() > 0):
            return channels
    expected = "positive numbers" if positive else "numbers"
    raise CaffeError(f"{source}: the model's {key} must be 1 or 3 {expected}, not {value!r:.80}")


def _read_json(source: str, file_name: str) -> dict[str, Any]:
    """Return the object in one of the model's files, or an empty one if there is no such file."""
    if source.startswith(_HUB_PREFIX):
        path = _download_optional_file(source, file_name)
    else:
        path = Path(source).parent / file_name
    if path is None or not path.is_file():
        return {}
    try:
        values = json.loads(read_text(path, limits.MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise CaffeError(f"{path}: invalid JSON in the settings of {source}: {error}") from None
    return values if isinstance(values, dict) else {}


def _download_optional_file(source: str, file_name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError

    try:
        return Path(hf_hub_download(source.removeprefix(_HUB_PREFIX), file_name))
    except EntryNotFoundError:  # The repository has no such file or, offline, the cache has none.
        return None
    except Exception as error:
        raise _create_download_error(source, file_name, error) from None


def _create_download_error(source: str, file_name: str, error: Exception) -> CaffeError:
    reason = str(error).strip().split("\n")[0]
    return CaffeError(
        f"{source}: cannot download {file_name} from Hugging Face ({reason}). "
        "Check the name and the connection, or download the file and give its path"
    )
