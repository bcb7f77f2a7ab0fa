"""Anchors that are edited in a checkout's source files."""

import pytest

import caffe_lite as caffe

from support.checkouts import (
    LAYER_TEMPLATE,
    configure_training,
    write_anchors,
    write_checkout,
    write_config,
    write_layers,
    write_module,
)
from support.detectors import copy_tiny_model
from support.paths import TINY_MODEL_DIRECTORY


@pytest.fixture
def model_directory(tmp_path):
    return write_checkout(tmp_path)


def test_configure_changes_nothing_for_stock_source_files(model_directory, tmp_path):
    write_anchors(tmp_path, "base_size=16, ratios=[0.5, 1, 2], scales=2**np.arange(3, 6)")
    write_layers(tmp_path, "options.get('scales', (8, 16, 32))")
    assert (
        configure_training(model_directory).get_assigned_values()
        == configure_training(TINY_MODEL_DIRECTORY).get_assigned_values()
    )


def test_configure_uses_defaults_of_generate_anchors(model_directory, tmp_path):
    write_anchors(tmp_path, "base_size=8, ratios=[1 / 0.5], scales=3 * 2**np.arange(0, 3)")
    cfg = configure_training(model_directory)
    assert (cfg.ANCHOR_BASE_SIZE, cfg.ANCHOR_RATIOS, cfg.ANCHOR_SCALES) == (8, (2,), (3, 6, 12))


@pytest.mark.parametrize(
    ("sizes", "arguments", "expected"),
    [
        ("options.get('scales', (8, 16, 32))", "scales=np.array(sizes)", (8, 16, 32)),
        ("options.get('scales', (1, 2, 4))", "scales=np.array(sizes)", (1, 2, 4)),
        ("cfg.TRAIN.CUSTOM_SCALES", "16, [1], sizes", (5, 6)),
        ("None", "", (7,)),
    ],
)
def test_configure_lets_layer_arguments_override_anchor_defaults(
    model_directory, tmp_path, sizes, arguments, expected
):
    write_config(tmp_path, "__C.TRAIN.CUSTOM_SCALES = [5, 6]")
    write_anchors(tmp_path, "base_size=16, ratios=[1], scales=[7]")
    write_layers(tmp_path, sizes, arguments)
    assert configure_training(model_directory).to_flat_dict()["ANCHOR_SCALES"] == list(expected)


def test_configure_accepts_layers_that_try_both_spellings_of_param_str(model_directory, tmp_path):
    statement = "options = yaml.load(self.param_str_)"
    text = LAYER_TEMPLATE.format(
        sizes="options.get('scales', (1, 2))", arguments="scales=sizes"
    ).replace(
        statement, f"try: {statement}\n        except: options = yaml.full_load(self.param_str)"
    )
    for name in ("anchor_target_layer", "proposal_layer"):
        write_module(tmp_path, f"rpn.{name}", text)
    assert configure_training(model_directory).ANCHOR_SCALES == (1, 2)


def test_configure_rejects_layers_with_different_anchors(model_directory, tmp_path):
    write_layers(tmp_path, "(8, 16, 32)")
    write_layers(tmp_path, "(1, 2, 4)", modules=["rpn.proposal_layer"])
    with pytest.raises(caffe.CaffeError, match=r"proposal_layer.py:5: ANCHOR_SCALES is \[1.0"):
        configure_training(model_directory)


def test_configure_rejects_param_str_that_the_checkout_would_ignore(tmp_path):
    write_anchors(tmp_path, "base_size=16, ratios=[2], scales=[7]")
    write_layers(tmp_path, "options.get('scales', (8, 16, 32))")
    with pytest.raises(caffe.CaffeError, match=r"is \[2.0\], but .* gives 'ratios': \[1.0\]"):
        configure_training(copy_tiny_model(tmp_path))


@pytest.mark.parametrize("statement", ["ratios = [1]", "return np.array([[-7, -9, 7, 9]])"])
def test_configure_rejects_edited_body_of_generate_anchors(model_directory, tmp_path, statement):
    write_anchors(tmp_path, statement=statement)
    with pytest.raises(caffe.CaffeError, match=r"generate_anchors.py:1: generate_anchors"):
        configure_training(model_directory)
