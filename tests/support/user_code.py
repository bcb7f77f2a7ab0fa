"""A fixture and sample sources for tests that import a user's modules."""

import sys
import textwrap

import pytest

from caffe_lite.runtime import module_search

DOUBLE_LAYER_SOURCE = """
    import caffe
    from fast_rcnn.config import cfg

    class Double(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

        def forward(self, bottom, top):
            self.observed = self.param_str, self.param_str_, self.phase, cfg.TEST.NMS
            top[0].data[...] = 2 * bottom[0].data

        def backward(self, top, propagate_down, bottom):
            bottom[0].diff[...] = 2 * top[0].diff
"""

_USER_PACKAGES = ("caffe", "fast_rcnn", "utils", "_init_paths", "tour_layers")
"""The packages that users' code imports from outside the test's directory."""


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Yield a function that writes a dedented file in an empty working directory.

    The modules that the test imports from there, and the module aliases, are removed afterward.
    """
    monkeypatch.chdir(tmp_path)
    for name in ("path", "meta_path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    initial_modules = set(sys.modules)

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return name

    yield write
    for name in set(sys.modules) - initial_modules:
        namespace = vars(sys.modules[name])  # `getattr` would trigger lazy modules' imports.
        location = str(namespace.get("__file__") or namespace.get("__path__"))
        if name.partition(".")[0] in _USER_PACKAGES or str(tmp_path) in location:
            del sys.modules[name]
    module_search._warn_about_shadowed_file.cache_clear()
