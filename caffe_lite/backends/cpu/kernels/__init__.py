"""The CPU backend's Numba kernels, one module per family of operations.

Conventions that the kernels' docstrings rely on:

- A kernel whose first parameters are `start` and `stop` computes that range of its work items, so
  that `ThreadPool.run_parallel` can divide them among threads. Its docstring says what an item is.
- Arrays are float32 and C-contiguous unless stated otherwise, and feature maps are NHWC.
- An offset counts elements from the start of an array, and a stride is in elements too.
- Kernels allocate nothing and check no bounds. The caller provides outputs and scratch memory.
- Named tuples arrive as plain tuples, on which Numba dispatches faster.
"""
