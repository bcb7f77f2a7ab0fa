"""Detection of edited formulas in a checkout's layers."""

from collections import Counter

import pytest

import caffe_lite as caffe
from caffe_lite.config.checkout.formulas import STOCK_MODULES

from support.checkouts import (
    configure_testing,
    configure_training,
    make_snapshot,
    write_checkout,
    write_module,
)
from support.paths import TINY_MODEL_DIRECTORY


@pytest.fixture
def model_directory(tmp_path):
    return write_checkout(tmp_path)


def write_operations(root, module, original="", replacement=""):
    """Write a module with the stock function names and operations, but for one replacement."""
    stock = STOCK_MODULES[module]
    operations = "; ".join(Counter(stock.operation_counts).elements())
    lines = [f"def {name}(x): pass" for name in stock.functions[1:]]
    lines.append(f"def {stock.functions[0]}(x): {operations.replace(original, replacement, 1)}")
    write_module(root, module, "\n".join(lines))


@pytest.mark.parametrize(
    ("module", "original", "replacement", "message"),
    [
        ("rpn.generate_anchors", "x - 1", "x", "generate_anchors.py: .*lacks x - 1"),
        ("rpn.generate_anchors", "x * x", "x * x * 2", r"generate_anchors.py: .*adds x \* 2"),
        ("fast_rcnn.bbox_transform", "x + 1", "x", r"bbox_transform.py: .*lacks x \+ 1"),
        ("rpn.proposal_layer", "x * x", "x", r"proposal_layer.py: .*lacks x \* x"),
        ("rpn.anchor_target_layer", "x >= x", "x > x", "anchor_target_layer.py: .*lacks x >= x"),
    ],
)
def test_configure_rejects_edited_formula(
    model_directory, tmp_path, module, original, replacement, message
):
    write_operations(tmp_path, module, original, replacement)
    with pytest.raises(caffe.CaffeError, match=message):
        configure_training(model_directory)
    assert configure_testing(model_directory, make_snapshot({"checkout_keys": []})).TEST.HAS_RPN


@pytest.mark.parametrize(
    ("module", "original", "replacement"),
    [
        ("rpn.generate_anchors", "x * 0.5", "x / 2.0; print(x + 3); assert x > 0"),
        ("fast_rcnn.bbox_transform", "x / x", "old_div(x, x)"),
        ("rpn.proposal_target_layer", "x / x", "int(x // x); x += 1"),
    ],
)
def test_configure_accepts_port_to_python3(
    model_directory, tmp_path, module, original, replacement
):
    write_operations(tmp_path, module, original, replacement)
    assert (
        configure_training(model_directory).get_assigned_values()
        == configure_training(TINY_MODEL_DIRECTORY).get_assigned_values()
    )
