"""The ImageNet nets that detectors are built on: a backbone for the image, and a head per RoI."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import NamedTuple

from caffe_lite.authoring.writer import FROZEN_PARAM, NetWriter, format_block
from caffe_lite.detection.training.weights.layer_names import get_norm_layer_names

_VGG16_STAGES = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))
"""The number of convolutions and of channels in each stage."""


def add_conv_relu(
    writer: NetWriter,
    suffix: int | str,
    num_output: int,
    *,
    kernel_size: int = 3,
    pad: int = 1,
    stride: int = 1,
    std: float | None = None,
) -> None:
    """Add the layers `conv<suffix>` and `relu<suffix>`."""
    writer.add_convolution(
        f"conv{suffix}", num_output, kernel_size=kernel_size, pad=pad, stride=stride, std=std
    )
    writer.add_relu(f"relu{suffix}")


def add_fc_head(writer: NetWriter, sizes: Sequence[int], dropout: str | None = None) -> None:
    """Add fc6 and fc7 of those `sizes`, each with a ReLU.

    If `dropout` holds the fields of a dropout_param, a Dropout layer follows each ReLU.
    """
    for number, size in enumerate(sizes, 6):
        writer.add_inner_product(f"fc{number}", size)
        writer.add_relu(f"relu{number}")
        if dropout:
            dropout_param = format_block("dropout_param", dropout)
            writer.add_layer(f"drop{number}", "Dropout", dropout_param, tops=[writer.last_top])


def add_small_head(writer: NetWriter) -> None:
    """Add two new layers in place of a ResNet's res5, which makes an iteration far slower."""
    writer.default_filler = 'type: "xavier"'
    add_fc_head(writer, (512, 512))


def add_vgg16_backbone(writer: NetWriter) -> None:
    """Add VGG16 up to conv5_3, with its first two stages frozen."""
    for stage, (depth, channel_count) in enumerate(_VGG16_STAGES, 1):
        with writer.freeze_weights(stage <= 2):
            for index in range(1, depth + 1):
                add_conv_relu(writer, f"{stage}_{index}", channel_count)
        if stage < len(_VGG16_STAGES):
            writer.add_max_pooling(f"pool{stage}", kernel_size=2)


def add_vgg16_head(writer: NetWriter) -> None:
    """Add VGG16's fc6 and fc7."""
    add_fc_head(writer, (4096, 4096), "dropout_ratio: 0.5")


def add_tiny_backbone(writer: NetWriter) -> None:
    """Add a backbone of stride 8 that is small enough to train from random weights."""
    add_conv_relu(writer, 1, 16, stride=2, std=0.01)  # A small std, since pixels span ±128.
    for stage, channel_count in ((2, 32), (3, 48)):
        add_conv_relu(writer, stage, channel_count)
        writer.add_max_pooling(f"pool{stage}", kernel_size=2)
    for stage in (4, 5):
        add_conv_relu(writer, stage, 64)


class _ConvGeometry(NamedTuple):
    num_output: int
    kernel_size: int
    stride: int = 1


@dataclass(frozen=True)
class ResNet:
    """A ResNet with He et al.'s layer names."""

    depths: tuple[int, int, int, int]
    """The number of blocks in res2 to res5."""
    bottleneck: bool = False
    strides_in_first_1x1: bool = False
    """Whether a bottleneck block has its stride in branch2a, as in He et al.'s nets, rather than
    in its 3x3 convolution, as in torchvision and timm."""

    def add_backbone(self, writer: NetWriter) -> None:
        """Add the layers up to res4, of which those up to res2 are frozen."""
        with writer.freeze_weights():
            _add_conv_norm(writer, "conv1", _ConvGeometry(64, 7, stride=2))
            writer.add_relu("conv1_relu")
            writer.add_max_pooling("pool1", kernel_size=3, pad=1)
            self._add_stage(writer, 2)
        self._add_stage(writer, 3)
        self._add_stage(writer, 4)

    def add_head(self, writer: NetWriter) -> None:
        """Add res5 and global average pooling."""
        self._add_stage(writer, 5)
        pooling_param = format_block("pooling_param", "pool: AVE global_pooling: true")
        writer.add_layer("pool5", "Pooling", pooling_param)

    def _add_stage(self, writer: NetWriter, stage: int) -> None:
        width = 16 * 2**stage
        for index in range(self.depths[stage - 2]):
            stride = 2 if index == 0 and stage > 2 else 1
            has_projection = index == 0 and (stride > 1 or self.bottleneck)
            _add_residual_block(
                writer,
                f"res{stage}{ascii_lowercase[index]}",
                self._get_branch(width, stride),
                projection_stride=stride if has_projection else None,
            )

    def _get_branch(self, width: int, stride: int) -> list[_ConvGeometry]:
        if not self.bottleneck:
            return [_ConvGeometry(width, 3, stride), _ConvGeometry(width, 3)]
        expansion = _ConvGeometry(4 * width, 1)
        if self.strides_in_first_1x1:
            return [_ConvGeometry(width, 1, stride), _ConvGeometry(width, 3), expansion]
        return [_ConvGeometry(width, 1), _ConvGeometry(width, 3, stride), expansion]


def _add_residual_block(
    writer: NetWriter, name: str, branch: list[_ConvGeometry], *, projection_stride: int | None
) -> None:
    """Add a block whose shortcut is a 1x1 convolution of `projection_stride`, or the identity."""
    block_input = shortcut = writer.last_top
    if projection_stride:
        shortcut = f"{name}_branch1"
        _add_conv_norm(writer, shortcut, _ConvGeometry(branch[-1].num_output, 1, projection_stride))
        writer.last_top = block_input
    for index, geometry in enumerate(branch):
        convolution_name = f"{name}_branch2{ascii_lowercase[index]}"
        _add_conv_norm(writer, convolution_name, geometry)
        if index < len(branch) - 1:
            writer.add_relu(f"{convolution_name}_relu")
    writer.add_layer(name, "Eltwise", bottoms=[shortcut, writer.last_top])
    writer.add_relu(f"{name}_relu")


def _add_conv_norm(writer: NetWriter, name: str, geometry: _ConvGeometry) -> None:
    """Add a convolution with a frozen BatchNorm, since one image gives no useful statistics."""
    writer.add_convolution(
        name,
        geometry.num_output,
        kernel_size=geometry.kernel_size,
        pad=geometry.kernel_size // 2,
        stride=geometry.stride,
        bias_term=False,
    )
    batch_norm_name, scale_name = get_norm_layer_names(name)
    batch_norm_param = format_block("batch_norm_param", "use_global_stats: true")
    writer.add_layer(batch_norm_name, "BatchNorm", batch_norm_param, tops=[name])
    params = [FROZEN_PARAM] * 2 if writer.is_training else []
    scale_param = format_block("scale_param", "bias_term: true")
    writer.add_layer(scale_name, "Scale", *params, scale_param, tops=[name])


RESNET18 = ResNet((2, 2, 2, 2))
RESNET34 = ResNet((3, 4, 6, 3))
RESNET50 = ResNet((3, 4, 6, 3), bottleneck=True)
