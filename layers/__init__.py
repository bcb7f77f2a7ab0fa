"""The built-in layer types, one module per family. docs/layers.md lists each type's module.

The registry imports every module here as `caffe_lite.layers.*`, so a new layer type needs only a
class with a `register` decorator. Shapes in the docstrings are in Caffe's NCHW order, and use the
symbols of docs/conventions.md.
"""
