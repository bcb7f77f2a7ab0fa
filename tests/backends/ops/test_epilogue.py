"""Every operation that takes an epilogue applies each combination of its parts, on each device."""

import itertools

import numpy as np
import pytest

from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Activation, Epilogue
from caffe_lite.backends.weight_cache import WeightCache

from support.nets import assert_close

CHANNEL_COUNT = 16


def make_normal(ops, *shape):
    return ops.to_device(np.random.default_rng(shape).standard_normal(shape))


def make_cache(ops, weights):
    cache = WeightCache(ops)
    cache.set_weights(weights, version=0)
    return cache


def run_add(ops, epilogue):
    x = make_normal(ops, 5, CHANNEL_COUNT)
    ops.add(x, x, x, epilogue)
    return x


def run_matmul(ops, epilogue):
    out = make_normal(ops, 5, CHANNEL_COUNT)
    a = make_normal(ops, 5, 8)
    ops.matmul(a, make_normal(ops, 8, CHANNEL_COUNT), out, accumulate=True, epilogue=epilogue)
    return out


def run_convolution(ops, epilogue):
    filters = make_cache(ops, make_normal(ops, CHANNEL_COUNT, 8, 3, 3))
    y = ops.empty((1, 3, 4, CHANNEL_COUNT))
    ops.conv_forward(make_normal(ops, 1, 5, 6, 8), filters, Window(3, 3), y, epilogue)
    return y


@pytest.mark.with_fallback
@pytest.mark.parametrize("run_operation", [run_add, run_matmul, run_convolution])
def test_operation_applies_scale_then_bias_then_activation(device, run_operation):
    scale, bias = np.random.default_rng(0).standard_normal((2, CHANNEL_COUNT), np.float32)
    with device.activate():
        raw_result = device.download(run_operation(device, NO_EPILOGUE)).copy()
        scales = [None, device.to_device(scale)]
        biases = [None, device.to_device(bias), make_cache(device, device.to_device(bias))]
        for epilogue in itertools.starmap(Epilogue, itertools.product(scales, biases, Activation)):
            expected = raw_result if epilogue.scale is None else raw_result * scale
            expected = expected if epilogue.bias is None else expected + bias
            if epilogue.activation is Activation.RELU:
                expected = np.maximum(expected, 0)
            assert_close(device.download(run_operation(device, epilogue)), expected)
