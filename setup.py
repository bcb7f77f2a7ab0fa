"""Ships layers/ and models/ inside the package, so that neither becomes a top-level module."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["caffe_lite*"]),
        "caffe_lite._layers",
        *(f"caffe_lite._layers.{name}" for name in find_packages("layers")),
        "caffe_lite._models",
    ],
    package_dir={"caffe_lite._layers": "layers", "caffe_lite._models": "models"},
    include_package_data=False,
    package_data={
        "caffe_lite": ["py.typed"],
        "caffe_lite.proto": ["*.proto", "*.binpb"],
        "caffe_lite.backends.cuda": ["kernels/*"],
        "caffe_lite.visualization.report": ["templates/*"],
        "caffe_lite._models": ["**/*.prototxt", "**/*.pt", "**/*.yml"],
    },
)
