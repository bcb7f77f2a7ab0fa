"""Caffe and py-faster-rcnn in Python. `import caffe_lite as caffe` gives pycaffe's interface."""

import logging
import pkgutil
from typing import TYPE_CHECKING, Any

from caffe_lite.config import Config, cfg, cfg_from_file, cfg_from_list
from caffe_lite.detection.architectures.net_extension import DetectorExtension
from caffe_lite.errors import CaffeError, NonFiniteLossError
from caffe_lite.proto.schema import TEST, TRAIN
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.defaults import (
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_precision,
    set_random_seed,
)
from caffe_lite.runtime.extensions import extensions
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.python_import import use_own_modules
from caffe_lite.runtime.python_layer import Layer

if TYPE_CHECKING:
    from caffe_lite.detection.detector import Detector
    from caffe_lite.detection.proposer import Proposer
    from caffe_lite.solver.solver import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        Solver,
        get_solver,
    )

__version__ = "0.8.0"

__all__ = [
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "CaffeError",
    "Config",
    "Detector",
    "Layer",
    "NesterovSolver",
    "Net",
    "NonFiniteLossError",
    "Proposer",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "cfg",
    "cfg_from_file",
    "cfg_from_list",
    "get_solver",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_precision",
    "set_random_seed",
    "use_own_modules",
]

extensions.append(DetectorExtension())

_LAZY_ATTRIBUTES = {
    "AdaDeltaSolver": "solver.solver:AdaDeltaSolver",
    "AdaGradSolver": "solver.solver:AdaGradSolver",
    "AdamSolver": "solver.solver:AdamSolver",
    "Classifier": "pycaffe.classifier:Classifier",
    "Detector": "detection.detector:Detector",
    "NesterovSolver": "solver.solver:NesterovSolver",
    "NetSpec": "pycaffe.net_spec:NetSpec",
    "Proposer": "detection.proposer:Proposer",
    "RMSPropSolver": "solver.solver:RMSPropSolver",
    "SGDSolver": "solver.solver:SGDSolver",
    "Solver": "solver.solver:Solver",
    "check_gradients": "pycaffe.gradient_check:check_gradients",
    "classifier": "pycaffe.classifier",
    "draw": "draw",
    "get_solver": "solver.solver:get_solver",
    "io": "pycaffe.io",
    "layer_type_list": "runtime.registry:list_layer_types",
    "layers": "layers",
    "net_spec": "pycaffe.net_spec",
    "params": "pycaffe.net_spec:params",
    "to_proto": "pycaffe.net_spec:to_proto",
}
"""Imported on first use, so that `inspect` and `--help` load no solver, OpenCV or SciPy."""

__all__ += ["Classifier", "NetSpec", "io", "layers", "params", "to_proto"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_ATTRIBUTES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_LAZY_ATTRIBUTES[name]}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_ATTRIBUTES})


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Log to standard error from glog's `level`: 0 for progress, 1 for warnings, 2 for errors.

    `stderr` exists for compatibility with pycaffe, and is ignored.
    """
    logging.basicConfig()
    logging.getLogger(__name__).setLevel(logging.INFO + 10 * level)


def log(message: str) -> None:
    """Write `message` to caffe_lite's log, at level INFO."""
    logging.getLogger(__name__).info("%s", message)
