"""Parsing of a checkout's source files."""

import random

import pytest

from caffe_lite.config.checkout.python_source import parse_python_source
from caffe_lite.detection.architectures.checkout_settings import read_checkout_edits

from support.checkouts import (
    ANCHORS_TEMPLATE,
    CONFIG_SOURCE,
    LAYER_TEMPLATE,
    write_config,
    write_module,
)


def test_parse_python_source_parses_again_only_after_an_edit(tmp_path):
    path = write_config(tmp_path)
    source = parse_python_source(path)
    assert parse_python_source(path) is source
    write_config(tmp_path, "__C.RNG_SEED = 4")
    assert len(parse_python_source(path).tree.body) == len(source.tree.body) + 1


@pytest.mark.parametrize("header", ["", "# coding: gbk\n", "# coding: utf-8\n"])
def test_read_checkout_edits_accepts_comment_in_another_encoding(tmp_path, header):
    source = f"{header}{CONFIG_SOURCE}__C.TEST.NMS = 0.1  # 阈值\n"
    write_config(tmp_path).write_bytes(source.encode("gbk"))
    assert read_checkout_edits([tmp_path])["TEST.NMS"].value == 0.1


def test_read_checkout_edits_returns_values_or_errors_for_mutated_source(tmp_path):
    generator = random.Random(0)
    fragments = [*"()[]{}:;,.=*/-'\"\\\n\t`0", "**", "print ", "cfg", "__C.TEST", "None", "1e999"]
    sources = {
        "fast_rcnn.config": CONFIG_SOURCE,
        "rpn.generate_anchors": ANCHORS_TEMPLATE.format(
            parameters="base_size=8, ratios=[1, 2]", statement="pass"
        ),
        "rpn.proposal_layer": LAYER_TEMPLATE.format(
            sizes="options.get('scales', (1, 2))", arguments="scales=sizes"
        ),
    }
    for _ in range(50):
        mutated_module = generator.choice(list(sources))
        for module, text in sources.items():
            index = generator.randrange(len(text))
            mutated_text = text[:index] + generator.choice(fragments) + text[index + 1 :]
            write_module(tmp_path, module, mutated_text if module == mutated_module else text)
        edits = read_checkout_edits([tmp_path], {"rpn.proposal_layer": {}})
        assert all((edit.value is None) != (edit.error is None) for edit in edits.values())
