"""The exported image preprocessing, against the detector's."""

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.export.builder import GraphBuilder
from caffe_lite.export.preprocess import add_preprocessing
from caffe_lite.imaging.transforms import PreprocessOptions, preprocess_image

from support.exports import make_config
from support.nets import assert_close
from support.onnx_models import load_onnx_model

SHORT_SIDE = 20
# Halves to round, a size that stays although the scale is not 1, thin images, and block sizes.
EDGE_CASE_SIZES = [(40, 41), (40, 43), (43, 47), (20, 20), (11, 71), (1, 200), (300, 2), (83, 86)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"MATLAB_BOXES": True},
        {"ANTIALIAS": True},
        {"ANTIALIAS": True, "MATLAB_BOXES": True},
        {"PIXEL_MEANS": np.random.default_rng(0).uniform(90, 130, (7, 5, 3)).tolist()},
        {"PIXEL_STDS": [50, 60, 70]},
        {"TEST.SCALE_MULTIPLE_OF": 8},
        {"TEST.SCALE_MULTIPLE_OF": 16, "ANTIALIAS": True},
        {"TEST.SCALE_MULTIPLE_OF": 16, "MATLAB_BOXES": True},
    ],
    ids=" ".join,
)
def test_add_preprocessing_matches_preprocess_image(settings):
    cfg = make_config({"TEST.SCALES": [SHORT_SIDE], "TEST.MAX_SIZE": 70} | settings)
    builder = GraphBuilder()
    symbols = add_preprocessing(builder.add_input("image", np.uint8, ["height", "width", 3]), cfg)
    builder.add_output(symbols.data, "data", [None] * 4)
    builder.add_output(symbols.corner_scales, "corner_scales", [None])
    builder.add_output(symbols.box_factors, "box_factors", [None])
    run_model = load_onnx_model(builder.build_model("", {}))

    rng = np.random.default_rng(0)
    for size in [*EDGE_CASE_SIZES, *rng.integers(5, 150, (40, 2))]:
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        input_image, scaling = preprocess_image(
            image, PreprocessOptions.for_testing(cfg, SHORT_SIDE)
        )
        expected_data = np.empty((1, *scaling.input_size, 3), np.float32)
        get_cpu_ops().preprocess_image(input_image, expected_data)
        actual = run_model(image=image)
        assert_close(actual["data"], expected_data.transpose(0, 3, 1, 2))
        assert_close(actual["corner_scales"], scaling.corner_scales, 1e-12)
        assert_close(actual["box_factors"], scaling.box_factors, 1e-12)
