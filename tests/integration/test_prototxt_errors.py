"""The commands report a bad prototxt in one message, with the file, the line and the layer."""

import re

import numpy as np
import pytest

import caffe_lite as caffe

from support.paths import TINY_MODEL_DIRECTORY

TRAIN_NET_PATH = TINY_MODEL_DIRECTORY / "train.prototxt"
SOLVER_PATH = TINY_MODEL_DIRECTORY / "solver.prototxt"
TRAIN_NET = TRAIN_NET_PATH.read_text()
SOLVER = f'train_net: "{TRAIN_NET_PATH.as_posix()}"\nbase_lr: 0.1\nlr_policy: "fixed"\n'


@pytest.fixture
def inspect_text(run_command, tmp_path):
    def write_and_inspect(text, name="net.prototxt"):
        (tmp_path / name).write_text(text)
        return run_command("inspect", name)

    return write_and_inspect


def assert_error_is_located(stderr, replaced_text, layer_name, message):
    line = TRAIN_NET[: TRAIN_NET.index(replaced_text)].count("\n") + 1
    assert re.match(rf"error: net.prototxt:{line}: layer '{layer_name}': .*{message}", stderr)


@pytest.mark.parametrize(
    ("old", "new", "layer_name", "message"),
    [
        ('type: "ROIPooling"', 'type: "RoiPooling"', "roi_pool5", "Did you mean 'ROIPooling'"),
        ('type: "Softmax"', 'type: "Warp"', "rpn_cls_prob", "unknown layer type 'Warp'"),
        ('type: "ReLU"', 'type: "LSTM"', "relu1", "'LSTM'. docs/layers.md lists"),
        ("sigma: 3", "sigmaa: 3", "rpn_loss_bbox", "unknown field 'sigmaa'.*'sigma'"),
        ("pool: MAX", "pool: MAXX", "pool2", "no value named MAXX"),
        ('bottom: "conv4"\n  top: "conv5"', 'bottom: "conv_4"\n  top: "conv5"', "conv5", "'conv4'"),
        ('bottom: "pool3"', 'bottom: "fc6"', "conv4", "Layer 'fc6', which produces it, is later"),
        ('top: "conv5"', 'top: "conv3"', "conv5", "already produced by layer 'relu3'"),
        ('top: "pool3"', 'top: "conv3"', "pool3", "cannot work in place"),
        ('name: "conv5"', 'name: "conv4"', "conv4", "has this name too"),
        ("num_output: 48", "num_output: 48 group: 5", "conv3", "group 5 must divide"),
        ("48 kernel_size: 3", "48 kernel_size: 300", "conv3", "kernel spans 300 pixels"),
        ('type: "msra"', 'type: "mrsa"', "conv2", "unknown filler type 'mrsa'.*'msra'"),
        ("[2, 3, 4]", "[2, 3]", "rpn-data", "2 anchors, so 'rpn_cls_score' needs 2 x 2 = 4"),
        ("'scales'", "'scale'", "rpn-data", "unknown key 'scale'.*'scales'"),
        ("'feat_stride': 8", "'feat_stride': [8", "rpn-data", "not valid YAML"),
        ("rpn.proposal_layer", "custom.layers", "proposal", "unknown Python layer"),
        ("dim: 6 dim: -1", "dim: 7 dim: -1", "rpn_cls_prob_reshape", "cannot be arranged"),
    ],
)
def test_inspect_locates_layer_error_and_prints_table(inspect_text, old, new, layer_name, message):
    status, stdout, stderr = inspect_text(TRAIN_NET.replace(old, new, 1))
    assert status == 1
    assert re.search(rf"^{layer_name} .* fault$", stdout, re.MULTILINE)
    assert "\nloss_bbox " in stdout
    assert_error_is_located(stderr, old, layer_name, message)


@pytest.mark.parametrize(
    ("old", "new", "layer_name", "message"),
    [
        ("sigma: 3", "sigma = 3", "rpn_loss_bbox", "syntax error"),
        ("pooled_h: 4", "pooled_h: 4.5", "roi_pool5", "syntax error.*integer"),
        ('top: "pool3"', 'top: "pool3', "pool3", "syntax error"),
    ],
)
def test_inspect_locates_syntax_error_without_table(inspect_text, old, new, layer_name, message):
    status, stdout, stderr = inspect_text(TRAIN_NET.replace(old, new, 1))
    assert (status, stdout) == (1, "")
    assert_error_is_located(stderr, old, layer_name, message)


def test_inspect_names_origin_of_each_bottom_in_shape_mismatch(inspect_text):
    _, _, stderr = inspect_text(TRAIN_NET.replace("'num_classes': 4", "'num_classes': 9"))
    location = r"at net.prototxt:\d+"
    assert re.search(rf"'bbox_pred' is \(128, 16\), from layer 'bbox_pred' {location}", stderr)
    assert re.search(rf"'bbox_targets' is \(128, 36\), from layer 'roi-data' {location}", stderr)


DAMAGED_FILES = {
    "truncated": (
        TRAIN_NET[: TRAIN_NET.index('top: "fc7"')],
        r":\d+: layer 'fc7': the file ends inside",
    ),
    "unclosed": (
        TRAIN_NET.replace('"conv3"\n}', '"conv3"\n', 1),
        r":\d+: layer 'relu3': .* '}' is missing",
    ),
    "empty": ("", ":1: the net has no layers"),
    "deeply_nested": ("layer {" * 999, ":1: more than 50 braces"),
    "binary": ("\0\1\2", ": this is a binary or UTF-16 file"),
}


@pytest.mark.parametrize("damage", DAMAGED_FILES)
def test_inspect_rejects_damaged_file(inspect_text, damage):
    text, message = DAMAGED_FILES[damage]
    status, _, stderr = inspect_text(text)
    assert status == 1
    assert re.match(f"error: net.prototxt{message}", stderr)


def test_inspect_rejects_missing_file(run_command):
    status, _, stderr = run_command("inspect", "net.prototxt")
    assert status == 1
    assert stderr.startswith("error: net.prototxt: cannot read this file: No such file")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("train.prototxt", "trian.prototxt", ":1: train_net .* was not found"),
        ("base_lr", "base_rate", ":2: unknown field 'base_rate'.*'base_lr'"),
        ('"fixed"', '"stepp"', ":3: unknown lr_policy 'stepp'.*'step'"),
        ('"fixed"', '"step" gamma: 0.1', ":3: lr_policy 'step' needs a stepsize"),
        ("0.1\n", '0.1 type: "adam"\n', ":2: unknown solver type 'adam'.*'Adam'"),
        ("0.1\n", "0.1 iter_size: 0\n", ":2: iter_size must be at least 1"),
    ],
)
def test_inspect_locates_solver_error(inspect_text, old, new, message):
    _, _, stderr = inspect_text(SOLVER.replace(old, new), "solver.prototxt")
    assert re.match(f"error: solver.prototxt{message}", stderr)


def test_train_rejects_net_as_solver(run_command):
    _, _, stderr = run_command("train", "--solver", TRAIN_NET_PATH)
    assert "is a net, where a solver" in stderr


@pytest.mark.parametrize(
    ("path", "message"),
    [(SOLVER_PATH, "is a solver, where a net"), (TRAIN_NET_PATH, "this is a training net")],
    ids=["solver", "training_net"],
)
def test_test_command_rejects_file_other_than_test_net(run_command, trained_weights, path, message):
    _, _, stderr = run_command("test", "--def", path, "--net", trained_weights)
    assert message in stderr


def test_inspect_accepts_bom_tabs_crlf_and_comments_in_any_encoding(run_command, tmp_path):
    text = "\ufeff# 注释 {\n" + TRAIN_NET.replace("  ", "\t").replace("\n", " \r\n")
    (tmp_path / "net.prototxt").write_bytes(text.encode() + b"# caf\xe9\n")
    _, actual, _ = run_command("inspect", "net.prototxt")
    _, expected, _ = run_command("inspect", TRAIN_NET_PATH)
    assert actual.splitlines()[1:] == expected.splitlines()[1:]  # Line 0 names the file.


@pytest.mark.parametrize("seed", range(4))
def test_inspect_succeeds_or_locates_error_for_mutated_prototxt(inspect_text, seed):
    rng = np.random.default_rng(seed)
    tokens = re.findall(r"\S+|\n", TRAIN_NET)
    number_indices = [index for index, token in enumerate(tokens) if token.lstrip("-").isdigit()]
    for _ in range(60):
        mutated = list(tokens)
        mutated[rng.choice(number_indices)] = rng.choice(["0", "1", "-1", "7", "4000000000"])
        if rng.random() < 0.5:
            mutated[rng.integers(len(tokens))] = rng.choice(["", *tokens])
        status, _, stderr = inspect_text(" ".join(mutated))
        if status:
            assert re.match(r"error: net.prototxt:\d+: ", stderr)


def test_forward_rejects_data_layer_without_dataset():
    with pytest.raises(caffe.CaffeError, match=r"layer 'input-data': .* has no dataset"):
        caffe.Net(TRAIN_NET_PATH, caffe.TRAIN).forward()
