"""Building and running nets.

A prototxt becomes a `graph` of `layer` objects, whose classes come from the `registry`. The
`passes` plan its execution, and the `executor` runs it over `blob` objects, replaying what
`capture` has recorded. `net` ties these together behind pycaffe's interface.

The only layer type that this package knows by name is Python.
"""
