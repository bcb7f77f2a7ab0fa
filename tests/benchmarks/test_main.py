"""The benchmarks' entry point."""

import pytest

from benchmarks.__main__ import COMMANDS, main

OPTIONAL_PACKAGES = {"torch", "torchvision", "onnx", "onnxruntime", "openvino"}


@pytest.mark.parametrize("name", [command.name for command in COMMANDS])
def test_command_imports_and_prints_help(name, capsys):
    try:
        with pytest.raises(SystemExit, match="0"):
            main([*name.split(), "--help"])
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        pytest.skip(f"requires {error.name}")
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name}")


def test_main_lists_commands_for_incomplete_name(capsys):
    assert main(["cpu"]) == 2
    assert "cpu detector" in capsys.readouterr().out
