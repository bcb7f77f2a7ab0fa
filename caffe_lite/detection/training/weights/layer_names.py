"""The layer names of VGG and ResNet backbones in Caffe."""

import re
from collections.abc import Collection
from typing import NamedTuple

from caffe_lite.proto.weights import Weights

RESNET_CONV_NAME = re.compile(r"res([2-5])(?:b(\d+)|([a-z]))_branch(1|2[abc])")
VGG_CONV_NAME = re.compile(r"conv([1-5])_(\d)")
RESNET_STEM_NAME = "conv1"


class ConvPosition(NamedTuple):
    """The position of a convolution in its backbone. Positions sort from the input onward."""

    stage: int
    block_index: int
    branch: str


def parse_position(name: str) -> ConvPosition | None:
    """Parse a backbone convolution's name. `res3b1_branch2a` and `res3b_branch2a` are equal."""
    if match := RESNET_CONV_NAME.fullmatch(name):
        stage, number, letter, branch = match.groups()
        return ConvPosition(int(stage), int(number) if number else ord(letter) - ord("a"), branch)
    if match := VGG_CONV_NAME.fullmatch(name):
        return ConvPosition(int(match[1]), int(match[2]), "")
    return ConvPosition(0, 0, "stem") if name == RESNET_STEM_NAME else None


def get_norm_layer_names(convolution_name: str) -> tuple[str, str]:
    """Return He et al.'s names for the BatchNorm and the Scale after a ResNet's convolution."""
    is_stem = convolution_name == RESNET_STEM_NAME
    suffix = f"_{convolution_name}" if is_stem else convolution_name.removeprefix("res")
    return f"bn{suffix}", f"scale{suffix}"


def find_skipped_layers(used_names: Collection[str], weights: Weights) -> list[str]:
    """Return the stored backbone convolutions that are unused, yet precede one of `used_names`."""
    last_position = max(filter(None, map(parse_position, used_names)), default=())
    skipped_names = []
    for layer in weights.layers:
        position = parse_position(layer.name)
        if layer.blobs and layer.name not in used_names and position and position < last_position:
            skipped_names.append(layer.name)
    return skipped_names
