"""The modules of the torchvision model. Unpickling them must not import caffe_lite."""

from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator


class Stage(nn.Module):
    """Layers that run in `dtype`, and optional heads, whose outputs are float32 for box decoding.

    `variant` is "eager", "fused" (cuDNN's convolution with ReLU) or "compiled" (torch.compile).
    """

    def __init__(self, layers: list[Any], heads: list[Any], dtype: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.heads = nn.ModuleList(heads)
        self.dtype = dtype
        self.variant = "eager"
        self._compiled: Any = None

    def forward(self, x: Any) -> Any:
        if self.variant == "compiled":
            self._compiled = self._compiled or torch.compile(self._run_layers, dynamic=True)
            return self._compiled(x)
        return self._run_layers(x, fuse=self.variant == "fused")

    def _run_layers(self, x: Any, fuse: bool = False) -> Any:
        is_flattened = isinstance(self.layers[0], FlatLinear)
        memory_format = torch.preserve_format if is_flattened else torch.channels_last
        x = x.to(self.dtype, memory_format=memory_format)
        for layer in self.layers:
            x = layer.forward_fused(x) if fuse and isinstance(layer, ConvReLU) else layer(x)
        return [head(x).float() for head in self.heads] if len(self.heads) else x


class RPNHead(Stage):
    """A Stage with the interface of torchvision's RPN head, for one feature level."""

    def forward(self, features: Any) -> Any:
        return [[output] for output in super().forward(features[0])]


class ConvReLU(nn.Module):
    """A convolution followed by an in-place ReLU."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, x: Any) -> Any:
        return self.convolution(x).relu_()

    def forward_fused(self, x: Any) -> Any:
        """Run both in one cuDNN call, which has no gradient."""
        conv = self.convolution
        arguments = x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
        if x.is_cuda:
            return torch.cudnn_convolution_relu(*arguments)
        return torch.conv2d(*arguments).relu_()


class FlatLinear(nn.Linear):
    """Caffe's InnerProduct, which flattens its input."""

    def forward(self, x: Any) -> Any:
        return super().forward(x.flatten(1))


class WithinChannelLRN(nn.Module):
    """Caffe's LRN with norm_region WITHIN_CHANNEL."""

    def __init__(self, lrn_param: Any) -> None:
        super().__init__()
        self.size = lrn_param.local_size
        self.alpha = lrn_param.alpha
        self.beta = lrn_param.beta

    def forward(self, x: Any) -> Any:
        mean_squares = functional.avg_pool2d(x * x, self.size, 1, self.size // 2)
        # Autocast would promote an out-of-place pow to float32.
        return x * mean_squares.mul_(self.alpha).add_(1).pow_(-self.beta)


class FixedAnchors(AnchorGenerator):
    """The net's own float32 anchors and stride. torchvision would use image size // grid size."""

    def __init__(self, base_anchors: Any, stride: int) -> None:
        super().__init__()
        self.cell_anchors = [base_anchors]
        self.stride = stride
        self._anchors_by_grid_size: dict[Any, Any] = {}

    def forward(self, images: Any, features: Any) -> Any:
        grid_size = features[0].shape[-2:]
        if grid_size not in self._anchors_by_grid_size:
            anchors = self.grid_anchors([grid_size], [[self.stride] * 2])
            self._anchors_by_grid_size[grid_size] = anchors
        return self._anchors_by_grid_size[grid_size]


class Residual(nn.Module):
    """The sum of a residual block's two paths."""

    def __init__(self, shortcut: list[Any], branch: list[Any]) -> None:
        super().__init__()
        self.shortcut = nn.Sequential(*shortcut)
        self.branch = nn.Sequential(*branch)

    def forward(self, x: Any) -> Any:
        return self.branch(x).add_(self.shortcut(x))


class RoIFeatures(nn.Module):
    """One of torchvision's RoI operators, which also records the number of RoIs."""

    def __init__(self, pooler: Any) -> None:
        super().__init__()
        self.pooler = pooler
        self.roi_count = 0

    def forward(self, features: Any, boxes: Any, image_sizes: Any) -> Any:
        self.roi_count = len(boxes[0])
        return self.pooler(_to_float_nchw(features["0"]), boxes)


class PositionSensitiveHead(nn.Module):
    """R-FCN's head. `score_maps` computes each bin's class scores and class-agnostic deltas."""

    def __init__(self, score_maps: Stage, pooled_size: int, spatial_scale: float) -> None:
        super().__init__()
        self.score_maps = score_maps
        self.pooled_size = pooled_size
        self.spatial_scale = spatial_scale
        self.roi_count = 0

    def forward(self, features: Any, boxes: Any, image_sizes: Any) -> Any:
        self.roi_count = len(boxes[0])
        scores, deltas = (
            self._pool_and_vote(maps, boxes) for maps in self.score_maps(features["0"])
        )
        return scores, deltas[:, 4:].repeat(1, scores.shape[1])

    def _pool_and_vote(self, maps: Any, boxes: Any) -> Any:
        maps = _to_float_nchw(maps)
        bins = torchvision.ops.ps_roi_pool(maps, boxes, self.pooled_size, self.spatial_scale)
        return bins.mean((2, 3))


def _to_float_nchw(features: Any) -> Any:
    # The RoI operators take features and boxes of one dtype, and bf16 is too coarse for a box.
    return features.to(torch.float32, memory_format=torch.contiguous_format)
