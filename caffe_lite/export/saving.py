"""Writing an ONNX file as the `export` command does: without losing a file, and with a log."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from onnx.helper import tensor_dtype_to_np_dtype

from caffe_lite.detection.detector import Detector
from caffe_lite.errors import CaffeError
from caffe_lite.export import to_onnx
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import make_output_directory
from caffe_lite.runtime.net import Net

log = logging.getLogger("caffe_lite")


def check_output_path(path: Path, input_paths: Iterable[PathLike]) -> None:
    """Raise a CaffeError if `path` is a directory or one of `input_paths`."""
    advice = "give --output the name of an .onnx file to write"
    if path.is_dir():
        raise CaffeError(f"{path} is a directory; {advice}")
    if any(path.resolve() == Path(input_path).resolve() for input_path in input_paths):
        raise CaffeError(f"{path} is one of the inputs; {advice}")


def save_onnx_model(
    source: Net | Detector,
    path: Path,
    *,
    blobs: Sequence[str],
    threshold: float,
    max_detections: int | None,
) -> None:
    """Call `to_onnx`, keep a different earlier file as a backup, and log the model's interface."""
    make_output_directory(path.parent)
    with preserve_files(path):
        model = to_onnx(source, path, blobs, threshold, max_detections)
    for value_info in model.graph.input:
        log.info("Input %s", _format_value_info(value_info))
    for value_info in model.graph.output:
        log.info("Output %s", _format_value_info(value_info))
    log.info("Wrote: %s", path)


def _format_value_info(value_info: Any) -> str:
    tensor_type = value_info.type.tensor_type
    sizes = (str(dim.dim_value or dim.dim_param) for dim in tensor_type.shape.dim)
    # ONNX's shape inference names an unknown size unk__N.
    shape = ", ".join("?" if size.startswith("unk__") else size for size in sizes)
    return f"{value_info.name}: {tensor_dtype_to_np_dtype(tensor_type.elem_type)} ({shape})"
