"""Random small nets, and a reference that runs them without any of the plan's optimizations."""

import random
from typing import NamedTuple

import numpy as np

from support.nets import format_inputs, format_layer, make_net

_FROZEN_PARAM = "param { lr_mult: 0 } "
_CLASS_COUNT = 3
_ROI_COUNT = 6


class LayerSpec(NamedTuple):
    layer_type: str
    bottoms: list[str]
    top: str
    settings: str
    name: str


class _MapShape(NamedTuple):
    channel_count: int
    level: int
    """The number of times that the height and width have been halved."""


class RandomGraph:
    """A backbone of convolutional blocks, any of which may be read again later, and its heads.

    Each `_add_*` method appends layers and returns the name of their last top.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.layers = []
        self._maps = {"data": _MapShape(self.rng.choice([3, 16]), 0)}
        self._is_resizable = True
        self.force_backward = self._flip_coin(0.3)
        blocks = [self._add_unit] * 2 + [self._add_residual_block] * 2
        blocks += [self._add_pooling, self._add_join]
        last_map = self._add_unit("data")
        for _ in range(self.rng.randint(1, 4)):
            bottom = last_map if self._flip_coin(0.7) else self._choose_map()
            last_map = self.rng.choice(blocks)(bottom)
        if self._flip_coin(0.2):
            self._add_relu(self._choose_map())  # Overwrites a blob that other layers have read.
        self._add_head(last_map)
        if self._flip_coin(0.5):
            self._add_head(self._choose_map())

    def format_prototxt(self, input_shapes):
        header = "force_backward: true\n" if self.force_backward else ""
        layers = [
            format_layer(
                spec.layer_type, " ".join(spec.bottoms), spec.top, spec.settings, spec.name
            )
            for spec in self.layers
        ]
        return header + format_inputs(**input_shapes) + "".join(layers)

    def draw_inputs(self, rng):
        """Return random inputs, whose size changes with each call if the net allows that."""
        batch_size = rng.integers(1, 3)
        height, width = rng.integers(5, 19, 2) if self._is_resizable else (9, 12)
        corners = np.sort(rng.uniform(0, 1, (_ROI_COUNT, 2, 2)), 1) * (width - 1, height - 1)
        corners[-1] = corners[0]
        channel_count = self._maps["data"].channel_count
        arrays = {
            "data": rng.standard_normal((batch_size, channel_count, height, width)),
            "labels": rng.integers(_CLASS_COUNT, size=batch_size),
            "rois": np.c_[np.arange(_ROI_COUNT) % batch_size, corners.reshape(_ROI_COUNT, 4)],
            "roi_labels": rng.integers(_CLASS_COUNT, size=_ROI_COUNT),
        }
        return {name: array.astype(np.float32) for name, array in arrays.items()}

    def _flip_coin(self, probability):
        return self.rng.random() < probability

    def _choose_map(self):
        return self.rng.choice([name for name in self._maps if name != "data"])

    def _draw_param_blocks(self, has_bias, frozen_probability):
        blob_count = 2 if has_bias else 1
        return _FROZEN_PARAM * blob_count if self._flip_coin(frozen_probability) else ""

    def _add_layer(self, layer_type, bottoms, settings="", in_place=False):
        name = f"{layer_type.lower()}{len(self.layers)}"
        top = bottoms[0] if in_place else name
        if not layer_type.endswith("Loss") and self._flip_coin(0.04):
            settings += " loss_weight: 0.01"
        self.layers.append(LayerSpec(layer_type, bottoms, top, settings, name))
        if bottoms[0] in self._maps:
            self._maps[top] = self._maps[bottoms[0]]
        return top

    def _add_convolution(self, x, channel_count=None, stride=None):
        input_count, level = self._maps[x]
        channel_count = channel_count or self.rng.choice([4, 16, 16, 24])
        stride = stride or self.rng.choice([1, 1, 1, 2])
        kernel, dilation = self.rng.choice([(1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 2)])
        group = input_count if channel_count == input_count and self._flip_coin(0.15) else 1
        has_bias = self._flip_coin(0.6)
        settings = self._draw_param_blocks(has_bias, 0.25) + (
            f"convolution_param {{ num_output: {channel_count} kernel_size: {kernel} "
            f"stride: {stride} pad: {kernel // 2 * dilation} dilation: {dilation} group: {group} "
            f"bias_term: {has_bias} }}"
        )
        top = self._add_layer("Convolution", [x], settings)
        self._maps[top] = _MapShape(channel_count, level + stride - 1)
        return top

    def _add_normalization(self, x):
        is_frozen = self._flip_coin(0.8)
        if self._flip_coin(0.9):
            settings = f"batch_norm_param {{ use_global_stats: {is_frozen} eps: 0.1 }}"
            x = self._add_layer("BatchNorm", [x], settings, in_place=self._flip_coin(0.85))
        if self._flip_coin(0.9):
            has_bias = self._flip_coin(0.8)
            settings = self._draw_param_blocks(has_bias, 0.7)
            settings += f"scale_param {{ bias_term: {has_bias} }}"
            x = self._add_layer("Scale", [x], settings, in_place=self._flip_coin(0.85))
        return x

    def _add_relu(self, x):
        negative_slope = self.rng.choice([0, 0, 0, 0, 0, 0, 0.1, -0.5])
        settings = f"relu_param {{ negative_slope: {negative_slope} }}"
        return self._add_layer("ReLU", [x], settings, in_place=self._flip_coin(0.85))

    def _add_unit(self, x, stride=None):
        x = self._add_convolution(x, stride=stride)
        if self._flip_coin(0.5):
            x = self._add_normalization(x)
        if self._flip_coin(0.8):
            x = self._add_relu(x)
        if stride is None and self._flip_coin(0.3):
            x = self._add_pooling(x)
        return x

    def _add_residual_block(self, x):
        shortcut = x
        stride = 1
        if self._flip_coin(0.4):
            stride = self.rng.choice([1, 2])
            shortcut = self._add_normalization(self._add_convolution(x, stride=stride))
        branch = self._add_unit(x, stride)
        branch = self._add_convolution(branch, self._maps[shortcut].channel_count, stride=1)
        branch = self._add_normalization(branch)
        return self._add_relu(self._add_layer("Eltwise", self.rng.sample([shortcut, branch], 2)))

    def _add_pooling(self, x):
        method = self.rng.choice(["MAX", "MAX", "AVE"])
        window = self.rng.choice(
            ["kernel_size: 2", "kernel_size: 2", "kernel_size: 3 pad: 1 round_mode: FLOOR"]
        )
        settings = f"pooling_param {{ pool: {method} {window} stride: 2 }}"
        top = self._add_layer("Pooling", [x], settings)
        self._maps[top] = self._maps[x]._replace(level=self._maps[x].level + 1)
        return top

    def _add_join(self, x):
        shape = self._maps[x]
        if self._flip_coin(0.5):
            same_size = [name for name in self._maps if self._maps[name].level == shape.level]
            second = self.rng.choice(same_size)
            top = self._add_layer("Concat", [x, second])
            channel_count = shape.channel_count + self._maps[second].channel_count
            self._maps[top] = _MapShape(channel_count, shape.level)
            return top
        same_shape = [name for name in self._maps if self._maps[name] == shape]
        bottoms = [x, *self.rng.choices(same_shape, k=self.rng.choice([1, 1, 2]))]
        coefficients = "coeff: -0.5 " + "coeff: 2 " * (len(bottoms) - 1)
        settings = self.rng.choice(["", coefficients, "operation: PROD", "operation: MAX"])
        return self._add_layer("Eltwise", bottoms, f"eltwise_param {{ {settings} }}")

    def _add_inner_product(self, x, output_count):
        settings = self._draw_param_blocks(has_bias=True, frozen_probability=0.15)
        settings += f"inner_product_param {{ num_output: {output_count} }}"
        return self._add_layer("InnerProduct", [x], settings)

    def _add_classifier(self, x, labels):
        x = self._add_relu(self._add_inner_product(x, 20))
        if self._flip_coin(0.5):
            x = self._add_layer("Dropout", [x], in_place=True)
        logits = self._add_inner_product(x, _CLASS_COUNT)
        return self._add_layer("SoftmaxWithLoss", [logits, labels])

    def _add_head(self, x):
        backbone_maps = dict(self._maps)
        match self.rng.choice(["rois", "rois", "global", "flat", "dense"]):
            case "rois":
                grid = f"pooled_h: 2 pooled_w: 3 spatial_scale: {0.5 ** self._maps[x].level}"
                x = self._add_layer("ROIPooling", [x, "rois"], f"roi_pooling_param {{ {grid} }}")
                if self._flip_coin(0.3):
                    x = self._add_residual_block(x)
                loss = self._add_classifier(x, "roi_labels")
            case "global":
                settings = "pooling_param { pool: AVE global_pooling: true }"
                loss = self._add_classifier(self._add_layer("Pooling", [x], settings), "labels")
            case "flat":
                self._is_resizable = False
                loss = self._add_classifier(x, "labels")
            case _:
                target = self._add_convolution(x, self._maps[x].channel_count, stride=1)
                loss = self._add_layer("EuclideanLoss", [x, target], "loss_weight: 0.01")
        self._maps = backbone_maps  # A second head must not read this head's blobs.
        return loss


class LayerByLayerReference:
    """A RandomGraph as one net for each layer, with NumPy arrays passed between the nets."""

    def __init__(self, graph, phase, **net_options):
        self._graph = graph
        self._phase = phase
        self._net_options = net_options
        self.nets = {}

    def forward(self, inputs, weights):
        """Return the last value of every blob. `weights` holds each layer's arrays by name."""
        values = dict(inputs)
        for spec in self._graph.layers:
            bottoms = {f"in{index}": values[name] for index, name in enumerate(spec.bottoms)}
            if spec.name not in self.nets:
                self.nets[spec.name] = self._make_layer_net(spec, bottoms)
            net = self.nets[spec.name]
            for blob, array in zip(net.params.get(spec.name, []), weights.get(spec.name, [])):
                blob.data[...] = array
            values[spec.top] = net.forward(**bottoms)[spec.top].copy()
        return values

    def backward(self):
        """Return the inputs' gradients. The weights' gradients accumulate in `nets`."""
        gradients = {}
        for spec in reversed(self._graph.layers):
            net = self.nets[spec.name]
            top_gradient = gradients.pop(spec.top, 0) + net.blob_loss_weights[spec.top]
            top_diff = np.broadcast_to(np.float32(top_gradient), net.blobs[spec.top].shape)
            bottom_diffs = net.backward(**{spec.top: top_diff})
            for index, name in enumerate(spec.bottoms):
                gradients[name] = gradients.get(name, 0) + bottom_diffs[f"in{index}"]
        return gradients

    def _make_layer_net(self, spec, bottoms):
        text = "force_backward: true\n"
        text += format_inputs(**{name: array.shape for name, array in bottoms.items()})
        text += format_layer(spec.layer_type, " ".join(bottoms), spec.top, spec.settings, spec.name)
        return make_net(text, self._phase, **self._net_options)
