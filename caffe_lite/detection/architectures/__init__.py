"""Detector architectures, and the analysis of a net's graph.

`spec.analyze_graph` describes a net as a `DetectorSpec`. Other packages read that value, and do not
search the graph themselves. To add an architecture, subclass `base.Architecture` in a new module
and list it in `registry.ARCHITECTURES`.
"""
