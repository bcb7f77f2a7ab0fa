"""The built-in layer modules, and pycaffe's `layers` object.

Setting `__path__` makes the top-level layers/ directory importable as this package. Any other
attribute, such as `layers.Convolution`, is one of NetSpec's layer functions.
"""

import pkgutil
from typing import Any

from caffe_lite.fileio.package_data import get_data_directory

__path__ = [str(get_data_directory("layers"))]


def __getattr__(name: str) -> Any:
    is_submodule = any(module.name == name for module in pkgutil.iter_modules(__path__))
    if is_submodule or name.startswith("_"):
        raise AttributeError(name)
    return getattr(pkgutil.resolve_name("caffe_lite.pycaffe.net_spec:layers"), name)
