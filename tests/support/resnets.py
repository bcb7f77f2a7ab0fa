"""Synthetic ResNet weights in timm's naming, and an image, for which timm's outputs are stored."""

import numpy as np

NORM_MINIMUMS = {"weight": 0.5, "bias": -0.5, "running_mean": -0.5, "running_var": 0.5}


def make_resnet_tensors(depths, bottleneck):
    rng = np.random.RandomState(0)  # Unlike a Generator's, its stream is the same in every NumPy.
    tensors = {}

    def add_conv_norm(conv_module, norm_module, output_count, input_count, kernel_size):
        limit = 2 * (input_count * kernel_size**2) ** -0.5
        shape = (output_count, input_count, kernel_size, kernel_size)
        tensors[f"{conv_module}.weight"] = rng.uniform(-limit, limit, shape)
        for name, minimum in NORM_MINIMUMS.items():
            tensors[f"{norm_module}.{name}"] = rng.uniform(minimum, minimum + 1, output_count)

    add_conv_norm("conv1", "bn1", 64, 3, 7)
    input_count = 64
    for stage, depth in enumerate(depths, 1):
        width = 32 * 2**stage
        branch = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
        block_output_count = branch[-1][0]
        for block in (f"layer{stage}.{index}" for index in range(depth)):
            if input_count != block_output_count:
                modules = f"{block}.downsample.0", f"{block}.downsample.1"
                add_conv_norm(*modules, block_output_count, input_count, 1)
            for number, (output_count, kernel_size) in enumerate(branch, 1):
                modules = f"{block}.conv{number}", f"{block}.bn{number}"
                add_conv_norm(*modules, output_count, input_count, kernel_size)
                input_count = output_count
    return {name: array.astype(np.float32) for name, array in tensors.items()}


def make_rgb_image(size=97):
    """Return a (size, size, 3) pattern. At a size of 32n + 1, Caffe and PyTorch pool alike."""
    return 127.5 + 127.5 * np.sin(np.arange(size * size * 3) ** 1.5 / 900).reshape(size, size, 3)
