"""Narrow ResNets and VGGs, as PyTorch tensors and as nets in each form that prototxts use."""

import json

import numpy as np
from safetensors.numpy import save_file

import caffe_lite as caffe
from caffe_lite.detection.training.weights.backbone import adapt_backbone
from caffe_lite.detection.training.weights.pretrained import read_pretrained

from support.nets import format_inputs, format_layer, make_net

NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
WIDTH = 4
DEPTHS = (1, 3, 2)
PIXEL_MEANS = np.array([100.0, 110.0, 120.0])
DATA = np.random.default_rng(0).uniform(-100, 100, (1, 3, 9, 9))


def make_narrow_resnet_tensors(depths=DEPTHS):
    """Return a bottleneck ResNet of WIDTH channels, in torchvision's naming."""
    rng = np.random.default_rng(0)
    tensors = {}

    def add_conv_norm(conv_module, norm_module, input_count=WIDTH, kernel_size=1):
        shape = (WIDTH, input_count, kernel_size, kernel_size)
        tensors[f"{conv_module}.weight"] = rng.normal(0, 0.3, shape)
        for name in NORM_PARAMETERS:
            tensors[f"{norm_module}.{name}"] = rng.uniform(0.5, 1.5, WIDTH)

    add_conv_norm("conv1", "bn1", input_count=3)
    for stage, depth in enumerate(depths, 1):
        add_conv_norm(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1")
        for block in (f"layer{stage}.{index}" for index in range(depth)):
            for number, kernel_size in enumerate((1, 3, 1), 1):
                add_conv_norm(
                    f"{block}.conv{number}", f"{block}.bn{number}", kernel_size=kernel_size
                )
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def make_narrow_resnet(
    depths=DEPTHS,
    *,
    numbered=False,
    bias=False,
    norm_prefixes=("bn", "scale"),
    strided_branch="b",
    eps=1e-5,
):
    """Return a test net for `make_narrow_resnet_tensors`.

    Args:
        depths: The number of blocks in each stage.
        numbered: Whether blocks are named like res3b1, rather than like res3b.
        bias: Whether convolutions have a bias.
        norm_prefixes: The name prefix of each layer after a convolution. A prefix that starts with
            "scale" gives a Scale, and any other a BatchNorm.
        strided_branch: The letter of the convolution that has a block's stride.
        eps: The eps of each BatchNorm.
    """
    blocks = [format_inputs(data=DATA.shape)]

    def add_convolution(bottom, name, kernel_size=1, stride=1):
        settings = (
            f"convolution_param {{ num_output: {WIDTH} kernel_size: {kernel_size} "
            f"pad: {kernel_size // 2} stride: {stride} bias_term: {str(bias).lower()} }}"
        )
        blocks.append(format_layer("Convolution", bottom, name, settings))
        suffix = "_conv1" if name == "conv1" else name.removeprefix("res")
        for prefix in norm_prefixes:
            if prefix.startswith("scale"):
                layer_type = "Scale"
                settings = "scale_param { bias_term: true }"
            else:
                layer_type = "BatchNorm"
                settings = f"batch_norm_param {{ eps: {eps} }}"
            blocks.append(format_layer(layer_type, name, name, settings, prefix + suffix))
        return name

    top = add_convolution("data", "conv1")
    for stage, depth in enumerate(depths, 2):
        for index in range(depth):
            block = f"res{stage}b{index}" if numbered and index else f"res{stage}{'abcdefg'[index]}"
            stride = 2 if stage > 2 and index == 0 else 1
            shortcut = top if index else add_convolution(top, f"{block}_branch1", stride=stride)
            for branch, kernel_size in zip("abc", (1, 3, 1)):
                branch_stride = stride if branch == strided_branch else 1
                top = add_convolution(top, f"{block}_branch2{branch}", kernel_size, branch_stride)
            blocks.append(format_layer("Eltwise", f"{shortcut} {top}", block))
            top = block
    return make_net("".join(blocks), caffe.TEST)


def make_narrow_vgg(*layer_names):
    settings = "convolution_param { num_output: 3 kernel_size: 3 pad: 1 }"
    text = format_inputs(data=DATA.shape)
    for bottom, name in zip(("data", *layer_names), layer_names):
        text += format_layer("Convolution", bottom, name, settings)
    return make_net(text, caffe.TEST)


def make_narrow_vgg_tensors(*module_indices):
    """Return convolutions whose weights and biases are all 1, in torchvision's naming."""
    tensors = {}
    for index in module_indices:
        tensors[f"features.{index}.weight"] = np.ones((3, 3, 3, 3), np.float32)
        tensors[f"features.{index}.bias"] = np.ones(3, np.float32)
    return tensors


def convert_tensors(directory, tensors, **json_files):
    """Write a model with those JSON files, by stem, and read it with `read_pretrained`."""
    save_file(tensors, directory / "model.safetensors")
    for stem, values in json_files.items():
        (directory / f"{stem}.json").write_text(json.dumps(values))
    return read_pretrained(directory / "model.safetensors", PIXEL_MEANS)


def compute_features(net):
    return net.forward(data=DATA)[net.outputs[0]].copy()


def compute_adapted_features(net, weights):
    """Load the adapted `weights`, which must cover every layer, and run the net on DATA."""
    copied_names = net.copy_from(adapt_backbone(net.graph, weights, reinit=False))
    assert sorted(copied_names) == sorted(net.params)
    return compute_features(net)
