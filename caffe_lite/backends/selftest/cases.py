"""The list of self-test cases, which together call every operation, and the general ones."""

import math

import numpy as np

from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import Activation, Epilogue
from caffe_lite.backends.ops.image import InputImage
from caffe_lite.backends.ops.loss import DeviceCount
from caffe_lite.backends.ops.normalization import LrnParams
from caffe_lite.backends.ops.optimizer import OptimizerType, UpdateParams
from caffe_lite.backends.selftest.detection_cases import (
    CLASS_COUNT,
    prepare_box_coding,
    prepare_crop_and_resize,
    prepare_image_batches,
    prepare_proposals,
    prepare_ps_roi_pooling,
    prepare_roi_align,
    prepare_roi_max_align,
    prepare_roi_pooling,
    prepare_sampling,
)
from caffe_lite.backends.selftest.runner import Computation, KernelCheck, ProblemSize

SMALL_SIZE = ProblemSize(
    batch_size=1, height=18, width=24, channel_count=32, roi_count=40, box_count=1200
)
ODD_SIZE = ProblemSize(
    batch_size=2, height=7, width=11, channel_count=5, roi_count=13, box_count=777
)
"""Dimensions that are no multiple of any vector or block size."""


def prepare_images(check: KernelCheck) -> Computation:
    """Enlarge a flipped uint8 image, and shrink a floating-point one."""
    ops = check.ops
    shape = (4 * check.size.height, 5 * check.size.width, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    pixel_means = np.array([102.9, 115.9, 122.7], np.float32)
    images = [
        InputImage(pixels, pixel_means, (1.6, 1.6), is_flipped=True),
        InputImage(pixels / 2, pixel_means, (0.37, 0.37)),
    ]

    def compute_results() -> list[Array]:
        results = [ops.empty((1, *image.resized_size, 3)) for image in images]
        for image, out in zip(images, results):
            ops.preprocess_image(image, out)
        return results

    return compute_results


def prepare_copies(check: KernelCheck) -> Computation:
    """Transpose, add, pad and truncate arrays, between both dtypes."""
    ops = check.ops
    batch_size, height, width, channel_count = check.size[:4]
    x = check.make_activation(batch_size, height * width, channel_count)
    accumulator = check.make_normal(batch_size, channel_count, height * width)

    def compute_results() -> list[Array]:
        transposed = check.make_output(*accumulator.shape)
        float_copy = ops.empty(x.shape)
        doubled = check.make_output(*x.shape)
        padded = check.make_output(*x.shape[:2], channel_count + 8 - channel_count % 8)
        truncated = ops.empty((*x.shape[:2], -(-channel_count // 2)))
        ops.transpose(x, transposed)
        ops.transpose(transposed, float_copy)
        ops.transpose(x, accumulator, accumulate=True)
        ops.add(x, ops.to_compute_dtype(float_copy), doubled)
        ops.copy(x, padded)
        ops.copy(x, truncated)
        ops.copy(doubled, float_copy)
        return [transposed, float_copy, accumulator, doubled, padded, truncated]

    return compute_results


def prepare_activations(check: KernelCheck) -> Computation:
    """Apply an epilogue, a leaky ReLU's backward pass and dropout, and sum a bias gradient."""
    ops = check.ops
    channel_count = check.size.channel_count
    x = check.make_feature_map()
    dy = check.make_feature_map()
    rng_key = check.make_rng_key()
    scale, bias, bias_gradient = (check.make_normal(channel_count) for _ in range(3))

    def compute_results() -> list[Array]:
        y, dx, dropped = (check.make_output(*x.shape) for _ in range(3))
        ops.apply_epilogue(x, Epilogue(scale, bias, Activation.RELU), y)
        ops.apply_relu_mask(x, dy, dx, 0.25)
        ops.apply_dropout(x, dropped, rng_key, ratio=0.5, scale=2)
        dy_rows = dy.reshape(dy.size // channel_count, channel_count)
        ops.sum_columns(dy_rows, bias_gradient, accumulate=True)
        return [y, dx, dropped, bias_gradient]

    return compute_results


def prepare_gemm(check: KernelCheck) -> Computation:
    """Run a hidden fully connected layer and a float32 head, forward and backward."""
    ops = check.ops
    row_count = check.size.roi_count
    depth = 9 * check.size.channel_count
    x = check.make_activation(row_count, depth)

    def prepare_layer(output_count: int, *, is_head: bool) -> Computation:
        weights = check.make_weights(output_count, depth)
        bias = check.make_weights(output_count)
        dy = check.make_activation(row_count, output_count)
        dw = check.make_normal(output_count, depth)
        epilogue = Epilogue(bias=bias, activation=Activation.NONE if is_head else Activation.RELU)

        def compute_results() -> list[Array]:
            y = ops.empty(dy.shape) if is_head else check.make_output(*dy.shape)
            dx = check.make_output(*x.shape)
            w = weights.get_as_dtype(ops.compute_dtype)
            ops.matmul(x, w.T, y, epilogue=epilogue)
            ops.matmul(dy.T, x, dw, accumulate=is_head)
            ops.matmul(dy, w, dx)
            return [y, dw, dx]

        return compute_results

    return _chain_computations(
        prepare_layer(check.size.channel_count, is_head=False), prepare_layer(21, is_head=True)
    )


def prepare_convolutions(check: KernelCheck) -> Computation:
    """Run a 3x3, a first, a head, a dilated grouped and a depthwise convolution, in both passes."""
    ops = check.ops
    batch_size, height, width, channel_count = check.size[:4]

    def prepare_layer(
        input_count: int,
        filter_count: int,
        window: Window,
        *,
        group_count: int = 1,
        is_first: bool = False,
        is_head: bool = False,
        accumulate: bool = False,
    ) -> Computation:
        # The net's input and a head's output are float32 in every precision.
        make_x = check.make_normal if is_first else check.make_activation
        make_dy = check.make_normal if is_head else check.make_activation
        output_size = (height - 1) // window.stride_h + 1, (width - 1) // window.stride_w + 1
        filter_shape = filter_count, input_count // group_count, window.kernel_h, window.kernel_w
        x = make_x(batch_size, height, width, input_count)
        dy = make_dy(batch_size, *output_size, filter_count)
        filters = check.make_weights(*filter_shape)
        bias = check.make_weights(filter_count)
        dw = check.make_normal(*filter_shape)
        epilogue = Epilogue(
            bias=bias if group_count == 1 else None,
            activation=Activation.NONE if is_head else Activation.RELU,
        )

        def compute_results() -> list[Array]:
            y = ops.empty(dy.shape, dy.dtype)
            dx = ops.empty(x.shape, x.dtype)
            ops.conv_forward(x, filters, window, y, epilogue)
            ops.conv_backward_data(dy, filters, window, dx)
            ops.conv_backward_filter(x, dy, window, dw, accumulate)
            return [y, dx, dw]

        return compute_results

    return _chain_computations(
        prepare_layer(channel_count, channel_count, Window(3, 3, 1, 1, 1, 1), accumulate=True),
        prepare_layer(3, 16, Window(7, 5, 2, 1, 3, 2), is_first=True),
        prepare_layer(channel_count, 18, Window(1, 1), is_head=True),
        prepare_layer(16, 32, Window(3, 3, 1, 2, 2, 2, 2, 2), group_count=2),
        prepare_layer(24, 24, Window(3, 3, 2, 1, 1, 1), group_count=24),
    )


def prepare_pooling(check: KernelCheck) -> Computation:
    """Run max and average pooling, with disjoint and with overlapping windows."""
    ops = check.ops
    x = check.make_feature_map()
    batch_size, height, width, channel_count = x.shape
    dy = check.make_activation(batch_size, -(-height // 2), -(-width // 2), channel_count)

    def compute_results() -> list[Array]:
        results = []
        for window in (Window(2, 2, 2, 2), Window(3, 3, 2, 2, 1, 1)):
            for is_average in (False, True):
                y = check.make_output(*dy.shape)
                dx = check.make_output(*x.shape)
                ops.pool_forward(x, window, is_average, y)
                ops.pool_backward(x, window, is_average, y, dy, dx)
                results += [y, dx]
        return results

    return compute_results


def prepare_lrn(check: KernelCheck) -> Computation:
    """Normalize within channels and across channels."""
    ops = check.ops
    x = check.make_feature_map()
    dy = check.make_feature_map()

    def compute_results() -> list[Array]:
        results = []
        for params in (LrnParams(1, 0, 1, 0.1, 0.75), LrnParams(0, 2, 2, 0.3, 0.6)):
            base = ops.empty(x.shape)
            y = check.make_output(*x.shape)
            dx = check.make_output(*x.shape)
            ops.lrn_forward(x, params, base, y)
            ops.lrn_backward(x, params, base, dy, dx)
            results += [y, dx]
        return results

    return compute_results


def prepare_losses(check: KernelCheck) -> Computation:
    """Compute and reduce the softmax and smooth L1 losses, with padding and ignored labels."""
    ops = check.ops
    row_count = check.size.roi_count
    shape = (row_count, check.size.width)
    logits = check.make_normal(row_count, CLASS_COUNT, check.size.width)
    a, b, inside_weights, box_losses = (check.make_normal(*shape) for _ in range(4))
    labels = check.make_input(lambda rng: rng.integers(-1, CLASS_COUNT, shape))
    valid_count = DeviceCount(check.size.width, check.make_count(row_count))
    loss_weight = check.make_normal(1)

    def compute_results() -> list[Array]:
        probabilities, softmax_dx, gradients, scaled = (ops.empty(logits.shape) for _ in range(4))
        class_losses = ops.empty(shape)
        box_gradients = ops.empty(shape)
        divisor, class_mean, class_sum, box_mean = (ops.empty((1,)) for _ in range(4))
        ops.softmax_forward(logits, probabilities)
        ops.softmax_backward(probabilities, logits, softmax_dx)
        is_counted = ops.compute_softmax_loss(
            probabilities, labels, -1, valid_count, class_losses, gradients
        )
        ops.reduce_mean(class_losses, DeviceCount(1, is_counted), divisor, class_mean)
        ops.scale_loss_gradient(gradients, -1, loss_weight, divisor, scaled)
        ops.reduce_sum(class_losses, 0.5, class_sum)
        inputs = [a, b, inside_weights, class_losses]
        ops.compute_smooth_l1_loss(inputs, 9, valid_count, box_losses, box_gradients)
        ops.reduce_mean(box_losses, valid_count, divisor, box_mean)
        reductions = [class_mean, class_sum, box_mean]
        return [probabilities, softmax_dx, is_counted, scaled, box_gradients, *reductions]

    return compute_results


def prepare_sigmoid_loss(check: KernelCheck) -> Computation:
    """Compute the sigmoid loss, with padding and with ignored and fractional labels."""
    ops = check.ops
    logits = check.make_normal(check.size.roi_count * check.size.width)
    valid_count = DeviceCount(check.size.width, check.make_count(check.size.roi_count))
    labels = check.make_input(lambda rng: rng.choice([-1, 0, 0.25, 1], len(logits)))

    def compute_results() -> list[Array]:
        losses = ops.empty(logits.shape)
        gradients = ops.empty(logits.shape)
        is_counted = ops.compute_sigmoid_loss(logits, labels, -1, valid_count, losses, gradients)
        return [is_counted, losses, gradients]

    return compute_results


def prepare_updates(check: KernelCheck) -> Computation:
    """Take a clipped step with each optimizer, and then one that a non-finite loss skips."""
    ops = check.ops
    shape = (check.size.roi_count, check.size.channel_count * 9)
    gradient = check.make_normal(*shape)
    learning_rate = check.make_input(lambda rng: rng.random(1) / 10)
    states = []
    for optimizer_type in OptimizerType:
        weights = check.make_weights(*shape)
        history = [check.make_input(lambda rng: rng.random(shape)) for _ in range(2)]
        states.append(
            (UpdateParams(optimizer_type, 2, 0.01, 0.02, 0.9, 0.99, 0.01), weights, history)
        )
    losses = check.make_normal(3, 4)
    diverged_losses = check.make_input(lambda _: [[1, math.inf]])

    def compute_results() -> list[Array]:
        clipped_scale = ops.compute_gradient_scale([gradient, learning_rate], 2, 0.5, losses)
        nan_scale = ops.compute_gradient_scale([], math.inf, 1, diverged_losses)
        results = [clipped_scale, nan_scale, losses]
        for params, weights, history in states:
            low_precision_weights = weights.get_as_dtype(ops.compute_dtype)
            for scale in (clipped_scale, nan_scale):
                ops.update_weights(params, learning_rate, scale, weights, gradient, history, losses)
            results += [weights.weights, low_precision_weights, *history]
        return results

    return compute_results


def _chain_computations(*computations: Computation) -> Computation:
    return lambda: [result for compute in computations for result in compute()]


ALL_CASES = (
    prepare_images,
    prepare_copies,
    prepare_activations,
    prepare_gemm,
    prepare_convolutions,
    prepare_pooling,
    prepare_roi_pooling,
    prepare_ps_roi_pooling,
    prepare_roi_align,
    prepare_roi_max_align,
    prepare_crop_and_resize,
    prepare_lrn,
    prepare_losses,
    prepare_sigmoid_loss,
    prepare_updates,
    prepare_box_coding,
    prepare_image_batches,
    prepare_proposals,
    prepare_sampling,
)
