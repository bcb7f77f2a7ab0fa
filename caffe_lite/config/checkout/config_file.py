"""The edits in a checkout's lib/fast_rcnn/config.py."""

import ast
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caffe_lite.config import get_default_values
from caffe_lite.config.checkout.constant_folding import ConstantEvaluator, Namespace
from caffe_lite.config.checkout.edits import CONFIG_FILE, Edit, Edits, make_edit
from caffe_lite.config.checkout.python_source import get_last_name, parse_python_source
from caffe_lite.config.settings import KEY_ALIASES, SECTION_NAMES, SIZE_NAMES

_STOCK_DIRECTORIES = {"DATA_DIR": "data", "MODELS_DIR": "models/pascal_voc"}
_IGNORED_KEYS = (
    "ROOT_DIR",  # A file that the user did not name must not choose where results are written.
    "USE_CHECKOUT",
    "EPS",
    "MATLAB",
    "USE_GPU_NMS",
    "TRAIN.USE_PREFETCH",
)


def read_config_file(root: Path) -> tuple[Namespace, Edits]:
    """Return the checkout's `cfg`, including its custom keys, and its edits of the known keys."""
    path = root / CONFIG_FILE
    stock_cfg = Namespace()
    stock_cfg.update(TRAIN=Namespace(), TEST=Namespace())
    if not os.path.isfile(path):
        return stock_cfg, {}
    source = parse_python_source(path)
    evaluator = ConstantEvaluator(source, {"__C": stock_cfg, "cfg": stock_cfg})
    evaluator.fold_statements(source.tree.body)
    cfg = evaluator.variables["cfg" if "cfg" in evaluator.variables.origins else "__C"]
    if not isinstance(cfg, Namespace):
        return stock_cfg, {path.name: Edit(str(path), error="cfg is not an EasyDict of constants")}

    edits = _compare_with_defaults(cfg, root)
    functions = {node.name for node in source.tree.body if isinstance(node, ast.FunctionDef)}
    for call in evaluator.calls:
        names = {get_last_name(node) for node in ast.walk(call)}
        if get_last_name(call.func) != "print" and names & {"cfg", "__C", *functions}:
            error = f"the call {source.get_text(call)} may change any setting"
            edits[path.name] = Edit(source.format_location(call), error=error)
    return cfg, edits


def _compare_with_defaults(cfg: Namespace, root: Path) -> Edits:
    directories = {key: str(root / directory) for key, directory in _STOCK_DIRECTORIES.items()}
    defaults = get_default_values() | directories
    sections_by_prefix = {"": cfg}
    section_errors = {}
    for name in SECTION_NAMES:
        if isinstance(cfg.get(name), Namespace):
            sections_by_prefix[f"{name}."] = cfg[name]
        elif name in cfg:
            error = f"{name} is not an EasyDict of constants"
            section_errors[f"{name}.*"] = Edit(cfg.origins[name], error=error)
    assignments = {}
    for prefix, section in sections_by_prefix.items():
        for name, origin in section.origins.items():
            key = KEY_ALIASES.get(f"{prefix}{name}", f"{prefix}{name}")
            if key in defaults and key not in _IGNORED_KEYS:
                assignments[key] = make_edit(key, section[name], origin)
    return section_errors | _select_changed(assignments, defaults)


def _select_changed(assignments: Edits, defaults: Mapping[str, Any]) -> Edits:
    edits = {key: edit for key, edit in assignments.items() if edit.value != defaults[key]}
    for name in SIZE_NAMES:  # Otherwise the test size would follow the edited training size.
        if f"TRAIN.{name}" in edits and f"TEST.{name}" in assignments:
            edits[f"TEST.{name}"] = assignments[f"TEST.{name}"]
    return edits
