"""Replacements for py-faster-rcnn's modules, with its function and parameter names.

`runtime.python_import` makes them importable under their original module names.
"""
