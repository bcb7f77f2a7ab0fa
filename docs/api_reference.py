"""Generate the API reference from the docstrings, in build/api/. Any pdoc warning is an error."""

import warnings
from pathlib import Path

import pdoc

import caffe_lite

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "build" / "api"
PUBLIC_MODULES = [
    "datasets.opening",
    "datasets.proposals",
    "detection.recipe",
    "detection.snapshots",
    "detection.trainer",
    "detection.validation",
    "draw",
    "export",
    "proto.nets",
    "proto.solvers",
    "proto.weights",
    "pycaffe.gradient_check",
    "pycaffe.io",
    "ranks",
    "structures.detections",
]
EXTENSION_MODULES = [
    "backends.ops",
    "datasets.readers.base",
    "detection.architectures.base",
    "detection.architectures.spec",
    "detection.training.hooks.base",
    "imaging.sources.base",
    "runtime.layer",
    "runtime.registry",
]


def main() -> None:
    """Write one HTML page for the package, and one for each listed module."""
    # pdoc reads a module's dictionary, which does not hold the lazy attributes.
    for name in caffe_lite.__all__:
        setattr(caffe_lite, name, getattr(caffe_lite, name))
    warnings.filterwarnings("error", module="pdoc")
    pdoc.render.configure(docformat="google", show_source=False)
    modules = [f"caffe_lite.{name}" for name in sorted(PUBLIC_MODULES + EXTENSION_MODULES)]
    # The submodules of export are internal.
    pdoc.pdoc("caffe_lite", *modules, r"!caffe_lite\.export\.", output_directory=OUTPUT_DIRECTORY)


if __name__ == "__main__":
    main()
