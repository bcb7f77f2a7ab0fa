"""Helpers for writing small nets inline, and for comparing their results."""

import numpy as np
from google.protobuf import text_format

import caffe_lite as caffe
from caffe_lite.proto.locations import locate_fields
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import NetParameter


def format_inputs(**shapes):
    """Return one prototxt line that declares an input for each keyword."""
    lines = []
    for name, shape in shapes.items():
        dims = " ".join(f"dim: {size}" for size in shape)
        lines.append(f'input: "{name}" input_shape {{ {dims} }}\n')
    return "".join(lines)


def format_layer(layer_type, bottoms, tops, settings="", name=None):
    """Return a layer on one line. Blob names are space-separated; the first top is the name."""
    blobs = [f'bottom: "{blob}"' for blob in bottoms.split()]
    blobs += [f'top: "{blob}"' for blob in tops.split()]
    name = name or (tops.split() or ["sink"])[0]
    return f'layer {{ name: "{name}" type: "{layer_type}" {" ".join(blobs)} {settings} }}\n'


def format_python_layer(class_path, bottoms, tops, param_str=""):
    """Return a Python layer whose `class_path` is `module.Class`."""
    module, _, name = class_path.rpartition(".")
    settings = f'python_param {{ module: "{module}" layer: "{name}" param_str: "{param_str}" }}'
    return format_layer("Python", bottoms, tops, settings)


def parse_net(text):
    """Return the definition of a prototxt whose file name in messages is "net"."""
    return NetDefinition(text_format.Parse(text, NetParameter()), locate_fields(text, "net"))


def make_net(text, phase=caffe.TRAIN, **options):
    return caffe.Net(parse_net(text), phase, **options)


def randomize_blobs(blobs, seed=0, scale=1.0):
    """Fill the blobs' data with normal values whose standard deviation is `scale`."""
    rng = np.random.default_rng(seed)
    for blob in blobs:
        blob.data[...] = scale * rng.standard_normal(blob.shape)


def get_param_blobs(net):
    return [parameter.blob for parameter in net.parameters]


def flatten_weights(net):
    """Return a copy of all weights as one vector."""
    return np.concatenate([blob.data.ravel() for blob in get_param_blobs(net)])


def list_captured_passes(net):
    return net.capture_cache.list_captured()


def run_without_capture(ops, function):
    """Return `function()`, during which the device `ops` runs every pass eagerly."""
    ops.can_capture = False
    try:
        return function()
    finally:
        ops.can_capture = True


def assert_close(actual, expected, tolerance=2e-5):
    """Compare arrays as the golden cases do, relative to the largest expected magnitude."""
    assert np.shape(actual) == np.shape(expected)
    max_error = 1e-9 + tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=max_error, equal_nan=False)
