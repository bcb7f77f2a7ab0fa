"""The conversion of PyTorch's ImageNet VGGs and ResNets, in safetensors files, to Caffe's form."""

import re
from pathlib import Path
from string import ascii_lowercase

import numpy as np

from caffe_lite.detection.training.weights.hub_models import (
    ModelConfig,
    locate_weights,
    read_model_config,
)
from caffe_lite.detection.training.weights.layer_names import RESNET_STEM_NAME, get_norm_layer_names
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.weights import LayerWeights, Weights

BATCH_NORM_EPS = 1e-5
"""The default of both PyTorch and Caffe."""

_VGG_FC_NAMES = {
    "pre_logits.fc1": "fc6",
    "pre_logits.fc2": "fc7",
    "head.fc": "fc8",
    "classifier.0": "fc6",
    "classifier.3": "fc7",
    "classifier.6": "fc8",
}
"""Caffe's names for timm's modules, and then for torchvision's."""
_VGG_CONV_KEY = re.compile(r"features\.(\d+)\.weight")
_RESNET_KEY = re.compile(r"(fc|(layer\d\.\d+\.)?(conv[123]|bn[123]|downsample\.[01]))\.\w+")
_RESNET_CONV_KEY = re.compile(r"layer(\d)\.(\d+)\.(?:conv([123])|downsample\.0)\.weight")
_TRANSFORMERS_SUBSTITUTIONS = {
    r"^resnet\.": "",
    r"^classifier\.1\.": "fc.",
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"\.shortcut\.convolution": ".downsample.0",
    r"\.shortcut\.normalization": ".downsample.1",
    **{rf"\.layer\.{index}\.convolution": f".conv{index + 1}" for index in range(3)},
    **{rf"\.layer\.{index}\.normalization": f".bn{index + 1}" for index in range(3)},
    **{rf"^encoder\.stages\.{index}\.layers": f"layer{index + 1}" for index in range(4)},
}
"""These turn the tensor names of a Transformers ResNet into torchvision's."""
_SUPPORTED_MODELS = (
    "Only VGG without BatchNorm and standard ResNets can be converted, in the naming of timm, "
    "torchvision or Transformers, such as hf:timm/vgg16.tv_in1k or hf:timm/resnet18.tv_in1k"
)

Tensors = dict[str, np.ndarray]


def read_pretrained(source: PathLike, pixel_means: np.ndarray) -> Weights:
    """Read a VGG or a ResNet, with Caffe's layer names and for Caffe's input convention.

    Args:
        source: A safetensors file, or `hf:REPOSITORY`.
        pixel_means: The BGR means, (..., 3), that are subtracted from the net's input.

    Raises:
        CaffeError: The file cannot be read, or holds another architecture.
    """
    origin = str(source)
    tensors = _read_tensors(locate_weights(origin))
    config = read_model_config(origin)
    if any(key.endswith("embedder.convolution.weight") for key in tensors):
        tensors = {_rename_to_torchvision(key): tensor for key, tensor in tensors.items()}
    convert_model = _convert_resnet if "layer1.0.conv1.weight" in tensors else _convert_vgg
    bgr_means = np.reshape(pixel_means, (-1, 3)).mean(axis=0)
    try:
        layers = convert_model(tensors, bgr_means, config)
    except KeyError as error:
        raise CaffeError(
            f"{source}: the tensor {error.args[0]} is missing. {_SUPPORTED_MODELS}"
        ) from None
    if layers is None:
        raise CaffeError(f"{source}: the architecture is not recognized. {_SUPPORTED_MODELS}")
    return Weights(layers, origin=origin)


def _read_tensors(path: Path) -> Tensors:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except OSError as error:
        raise CaffeError(f"{path}: cannot read this file: {error}") from None
    except (SafetensorError, TypeError) as error:
        raise CaffeError(
            f"{path}: truncated, or not float32 or float16 safetensors: {error}"
        ) from None


def _rename_to_torchvision(key: str) -> str:
    for pattern, replacement in _TRANSFORMERS_SUBSTITUTIONS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _get_blobs(tensors: Tensors, module: str, *parameter_names: str) -> list[np.ndarray]:
    return [np.asarray(tensors[f"{module}.{name}"], np.float32) for name in parameter_names]


def _convert_vgg(
    tensors: Tensors, bgr_means: np.ndarray, config: ModelConfig
) -> list[LayerWeights] | None:
    """Return the layers, or None unless `tensors` hold a VGG without BatchNorm."""
    matches = filter(None, map(_VGG_CONV_KEY.fullmatch, tensors))
    module_indices = sorted(int(match[1]) for match in matches)
    shapes = [tensors[f"features.{index}.weight"].shape for index in module_indices]
    if not shapes or shapes[0][1:2] != (3,) or any(shape[2:] != (3, 3) for shape in shapes):
        return None

    layers = []
    stage = number = 0
    for module_index in module_indices:
        # A convolution and its ReLU take two indices, so a larger gap means a pooling layer.
        if module_index - 2 not in module_indices:
            stage += 1
            number = 0
        number += 1
        blobs = _get_blobs(tensors, f"features.{module_index}", "weight", "bias")
        layers.append(LayerWeights(f"conv{stage}_{number}", "Convolution", blobs))
    filters, bias = layers[0].blobs
    filters, shift = _convert_first_filters(filters, bgr_means, config)
    layers[0].blobs = [filters, bias + shift]

    for module, name in _VGG_FC_NAMES.items():
        if f"{module}.weight" in tensors:
            weight, bias = _get_blobs(tensors, module, "weight", "bias")
            layers.append(
                LayerWeights(name, "InnerProduct", [weight.reshape(len(weight), -1), bias])
            )
    return layers


def _convert_resnet(
    tensors: Tensors, bgr_means: np.ndarray, config: ModelConfig
) -> list[LayerWeights] | None:
    """Return the layers, or None for a variant with further tensors, such as attention."""
    if not all(map(_RESNET_KEY.fullmatch, tensors)):
        return None
    layers = _convert_conv_norm(tensors, RESNET_STEM_NAME, "conv1", "bn1")
    stem, stem_norm, _ = layers
    stem.blobs[0], shift = _convert_first_filters(stem.blobs[0], bgr_means, config)
    stem_norm.blobs[0] = stem_norm.blobs[0] - shift

    is_deep = "layer3.6.conv1.weight" in tensors
    is_bottleneck = "layer1.0.conv3.weight" in tensors
    strided_branch = "2b" if is_bottleneck and not config.strides_in_first_1x1 else "2a"
    for match in filter(None, map(_RESNET_CONV_KEY.fullmatch, tensors)):
        stage = int(match[1]) + 1  # PyTorch's layer1 is Caffe's res2.
        block_index = int(match[2])
        conv_number = match[3]
        block = f"layer{match[1]}.{match[2]}"
        if conv_number:
            branch = f"2{ascii_lowercase[int(conv_number) - 1]}"
            modules = f"{block}.conv{conv_number}", f"{block}.bn{conv_number}"
        else:
            branch = "1"
            modules = f"{block}.downsample.0", f"{block}.downsample.1"
        name = f"{_get_block_name(stage, block_index, is_deep=is_deep)}_branch{branch}"
        convolution, *norm_layers = _convert_conv_norm(tensors, name, *modules)
        is_strided = stage != 2 and block_index == 0 and branch in ("1", strided_branch)
        convolution.stride = 2 if is_strided else 1
        layers += [convolution, *norm_layers]
    return layers


def _get_block_name(stage: int, block_index: int, *, is_deep: bool) -> str:
    """Return a name like res3c. ResNet-101 and -152 number stages 3 and 4: res3a, res3b1..."""
    is_numbered = block_index >= len(ascii_lowercase) or (is_deep and stage in (3, 4))
    if is_numbered and block_index > 0:
        return f"res{stage}b{block_index}"
    return f"res{stage}{ascii_lowercase[block_index]}"


def _convert_conv_norm(
    tensors: Tensors, name: str, conv_module: str, norm_module: str
) -> list[LayerWeights]:
    """Return the Convolution `name`, and the BatchNorm and Scale that follow it."""
    batch_norm_name, scale_name = get_norm_layer_names(name)
    statistics = _get_blobs(tensors, norm_module, "running_mean", "running_var")
    return [
        LayerWeights(name, "Convolution", _get_blobs(tensors, conv_module, "weight")),
        LayerWeights(batch_norm_name, "BatchNorm", [*statistics, np.ones(1, np.float32)]),
        LayerWeights(scale_name, "Scale", _get_blobs(tensors, norm_module, "weight", "bias")),
    ]


def _convert_first_filters(
    filters: np.ndarray, bgr_means: np.ndarray, config: ModelConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return (C, 3, H, W) `filters` for Caffe's input, and the (C,) shift to add to their outputs.

    The result is exact except along the image's border, where the models' zero padding differs.
    """
    filters = filters[:, ::-1] / (255 * config.rgb_stds[::-1, None, None])
    shift = filters.sum(axis=(2, 3)) @ (bgr_means - 255 * config.rgb_means[::-1])
    return filters.astype(np.float32), shift.astype(np.float32)
