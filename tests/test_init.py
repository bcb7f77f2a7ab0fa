"""The names that `import caffe_lite` provides."""

import caffe_lite as caffe
from caffe_lite.solver.solver import SGDSolver


def test_every_exported_name_resolves():
    assert [name for name in caffe.__all__ if not hasattr(caffe, name)] == []


def test_lazy_attribute_is_the_defining_modules_object():
    assert caffe.SGDSolver is SGDSolver


def test_dir_lists_lazy_attributes():
    assert set(caffe.__all__) <= set(dir(caffe))
