"""One-layer nets whose results were recorded from BVLC Caffe 1.0.

Run as a script under that Caffe (conda-forge's `caffe`, on Python 3.6), this module writes
tests/stored/bvlc_layers.npz. The order of the cases is the order of that file.
"""

import ast
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

RECORDING_PATH = Path(__file__).parents[1] / "stored" / "bvlc_layers.npz"
LAYER_NAME = "tested"

IMAGE = (2, 4, 2, 3)
ROWS = (3, 4)
CUBE = (2, 3, 2)
TIED_SCORES = [[1, 3, 3, 0], [2, 2, 2, 2], [-np.inf, 0, -np.inf, -np.inf]]
PROBABILITIES = [[0.2, 0.8], [1, 0], [0.5, 0.5]]
INFOGAIN_MATRIX = [[1, 0.5, 0], [0.25, 2, -1], [0, 0, 0.5]]
TYPES_WITHOUT_GRADIENT = ("ArgMax", "Threshold")


class Case(NamedTuple):
    layer_type: str
    settings_field: str
    settings: str
    bottoms: list
    """Each is a shape to fill at random, an array, or a list, whose gradient is not recorded."""
    top_count: int = 1


def _make_cases(layer_type, settings_field, *variants):
    """Return a Case for each (settings, bottoms) or (settings, bottoms, top_count)."""
    return [Case(layer_type, settings_field, *variant) for variant in variants]


def _make_image_cases(layer_type, settings_field="", *variants):
    """Return a Case with one random image for each settings text."""
    return [Case(layer_type, settings_field, settings, [IMAGE]) for settings in variants or [""]]


CASES = [
    *_make_cases(
        "Deconvolution",
        "convolution_param",
        ("num_output: 3 kernel_size: 3 stride: 2 pad: 1", [IMAGE]),
        ("num_output: 2 kernel_size: 1", [IMAGE]),
        ("num_output: 2 kernel_size: 1 stride: 3 bias_term: false", [(1, 2, 2, 2)]),
        ("num_output: 6 group: 2 kernel_h: 2 kernel_w: 3 pad_w: 2 dilation: 2", [IMAGE]),
        ("num_output: 1 kernel_size: 2 stride: 1 stride: 2", [(2, 3, 2, 2)] * 2, 2),
        *(
            (
                f"num_output: 2 group: 2 kernel_size: {size} stride: 2 pad: 1 bias_term: false "
                "weight_filler { type: 'bilinear' }",
                [(1, 2, 2, 2)],
            )
            for size in (3, 4, 6)
        ),
    ),
    *_make_cases(
        "Convolution", "convolution_param", ("num_output: 2 kernel_size: 2", [IMAGE] * 2, 2)
    ),
    *_make_cases(
        "Embed",
        "embed_param",
        ("num_output: 3 input_dim: 4", [[3, 0, 3]]),
        ("num_output: 2 input_dim: 3 bias_term: false", [[[[2, 0], [1, 1]], [[0, 0], [2, 1]]]]),
        ("num_output: 2 input_dim: 3", [[[[[2, 0]], [[1, 1]]]]]),
    ),
    *_make_image_cases("PReLU", "prelu_param", "", "filler { value: -2 }", "channel_shared: true"),
    *_make_cases("PReLU", "prelu_param", ("", [CUBE]), ("", [ROWS])),
    *_make_image_cases("TanH"),
    *_make_image_cases("AbsVal"),
    *_make_image_cases("BNLL"),
    *_make_image_cases("ELU", "elu_param", "", "alpha: -0.3"),
    *_make_image_cases("Threshold", "threshold_param", "threshold: 0.3"),
    *_make_image_cases("Exp", "exp_param", "", "base: 3 scale: -0.5 shift: 2"),
    *_make_image_cases("Log", "log_param", "shift: 5", "base: 0.5 scale: -2 shift: 9"),
    *_make_image_cases(
        "Power",
        "power_param",
        "scale: -1",
        "power: 2 shift: 1",
        "power: 3 scale: 0.5",
        "power: -0.5 scale: 2 shift: 9",
        "power: 0",
        "power: 2 scale: 0 shift: 3",
    ),
    *_make_image_cases(
        "Flatten", "flatten_param", "", "axis: 0 end_axis: 1", "axis: -2", "end_axis: 1"
    ),
    *_make_image_cases("Tile", "tile_param", "tiles: 2", "axis: 0 tiles: 2", "axis: -2 tiles: 3"),
    *_make_cases(
        "Crop",
        "crop_param",
        ("offset: 1", [IMAGE, [[[[0, 0]]]] * 2]),
        ("axis: 1 offset: 2 offset: 0 offset: 1", [IMAGE, [[[[0]], [[0]]]] * 2]),
        ("axis: 0", [CUBE, [[[0], [0]]]]),
    ),
    *_make_cases(
        "Slice",
        "slice_param",
        ("", [IMAGE], 2),
        ("axis: -1 slice_point: 1 slice_point: 2", [IMAGE], 3),
        ("slice_dim: 0 slice_point: 2", [ROWS], 2),
    ),
    *_make_image_cases("Bias", "bias_param", "", "axis: 2 num_axes: -1", "num_axes: 0"),
    *_make_cases(
        "Bias",
        "bias_param",
        ("axis: 0", [IMAGE, IMAGE]),
        ("", [IMAGE, (4, 2)]),
        ("", [ROWS, ()]),
    ),
    *_make_cases("Scale", "scale_param", ("axis: 0 bias_term: true", [IMAGE, (2, 4)])),
    *_make_image_cases(
        "MVN", "mvn_param", "", "across_channels: true eps: 0.5", "normalize_variance: false"
    ),
    *_make_image_cases(
        "Reduction",
        "reduction_param",
        "",
        "operation: MEAN axis: 1 coeff: -2",
        "operation: ASUM axis: -1",
        "operation: SUMSQ axis: 2 coeff: 0.5",
    ),
    *_make_image_cases(
        "ArgMax",
        "argmax_param",
        "axis: 1",
        "top_k: 3",
        "top_k: 2 out_max_val: true",
        "axis: -1 top_k: 2 out_max_val: true",
        "axis: 0",
    ),
    *_make_cases("ArgMax", "argmax_param", ("top_k: 4", [TIED_SCORES]), ("axis: 1", [TIED_SCORES])),
    *_make_cases("EuclideanLoss", "", ("", [IMAGE, IMAGE]), ("", [IMAGE, (2, 24)])),
    *_make_cases(
        "HingeLoss", "hinge_loss_param", ("", [ROWS, [3, 0, 1]]), ("norm: L2", [IMAGE, [23, 7]])
    ),
    *_make_cases("MultinomialLogisticLoss", "", ("", [np.array(PROBABILITIES), [0, 0, 1]])),
    *_make_cases("MultinomialLogisticLoss", "", ("", [np.array(PROBABILITIES), [1, 1, 1]])),
    *_make_cases(
        "ContrastiveLoss",
        "contrastive_loss_param",
        ("margin: 3", [(6, 3), (6, 3), [1, 0, 0, 0, 0, 1]]),
        ("margin: 6 legacy_version: true", [(6, 3), (6, 3), [1, 0, 0, 0, 0, 1]]),
    ),
    *_make_cases(
        "InfogainLoss",
        "loss_param",
        ("", [(2, 3), [2, 1], INFOGAIN_MATRIX]),
        ("ignore_label: 1", [CUBE, [[2, 1], [0, 0]], INFOGAIN_MATRIX]),
        ("ignore_label: 1 normalization: FULL", [CUBE, [[2, 1], [0, 0]], INFOGAIN_MATRIX]),
        ("normalization: BATCH_SIZE", [CUBE, [[2, 1], [0, 0]], INFOGAIN_MATRIX]),
    ),
    *_make_cases(
        "InfogainLoss",
        "infogain_loss_param",
        ("axis: 3", [(1, 2, 1, 3), [[1, 2]], INFOGAIN_MATRIX]),
    ),
]


def get_bottom_shapes(case):
    return [bottom if isinstance(bottom, tuple) else np.shape(bottom) for bottom in case.bottoms]


def format_prototxt(case):
    """Return a net with the inputs x0, x1, ... and the outputs y0, y1, ..."""
    lines = []
    fields = [f"name: '{LAYER_NAME}'", f"type: '{case.layer_type}'"]
    for index, shape in enumerate(get_bottom_shapes(case)):
        dims = " ".join(f"dim: {size}" for size in shape)
        lines.append(f"input: 'x{index}' input_shape {{ {dims} }}")
        fields.append(f"bottom: 'x{index}'")
    fields += [f"top: 'y{index}'" for index in range(case.top_count)]
    # With force_backward, Caffe aborts in Embed and InfogainLoss.
    if case.layer_type == "Embed":
        fields.append("loss_weight: 1")
    elif case.layer_type == "InfogainLoss":
        lines.append("layer { name: 'learnable' type: 'Bias' bottom: 'x0' top: 'x0' }")
    else:
        lines.append("force_backward: true")
    if case.settings_field:
        fields.append(f"{case.settings_field} {{ {case.settings} }}")
    lines.append(f"layer {{ {' '.join(fields)} }}")
    return "\n".join(lines)


def run_case(net, case):
    """Return the params as the fillers left them, then the tops, and then the gradients."""
    rng = np.random.RandomState(0)
    bottoms = [net.blobs[f"x{index}"] for index in range(len(case.bottoms))]
    tops = [net.blobs[f"y{index}"] for index in range(case.top_count)]
    params = list(net.params.get(LAYER_NAME, []))
    arrays = [blob.data.copy() for blob in params]
    for blob, bottom in zip(bottoms, case.bottoms):
        blob.data[...] = rng.standard_normal(bottom) if isinstance(bottom, tuple) else bottom
    for blob in params:
        blob.data[...] = rng.standard_normal(blob.data.shape)
    net.forward()
    arrays += [blob.data.copy() for blob in tops]
    if case.layer_type in TYPES_WITHOUT_GRADIENT:
        return arrays

    for blob in tops:
        blob.diff[...] = rng.standard_normal(blob.data.shape)
    net.backward()
    differentiable = [
        blob for blob, bottom in zip(bottoms, case.bottoms) if not isinstance(bottom, list)
    ]
    return arrays + [blob.diff.copy() for blob in differentiable + params]


def read_recording():
    """Return the list of arrays that `run_case` gave under Caffe, for each case."""
    with np.load(RECORDING_PATH) as file:
        shape_lists = [ast.literal_eval(text) for text in file["shapes"]]
        values = file["values"]
    results = []
    for shapes in shape_lists:
        sizes = [int(np.prod(shape)) for shape in shapes]
        *arrays, values = np.split(values, np.cumsum(sizes))
        results.append([array.reshape(shape) for array, shape in zip(arrays, shapes)])
    return results


def write_recording():
    import caffe

    shapes = []
    values = []
    for case in CASES:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(format_prototxt(case))
            file.flush()
            arrays = run_case(caffe.Net(file.name, caffe.TRAIN), case)
        shapes.append(str([array.shape for array in arrays]))
        values += [array.ravel() for array in arrays]
    np.savez_compressed(str(RECORDING_PATH), shapes=shapes, values=np.concatenate(values))


if __name__ == "__main__":
    write_recording()
