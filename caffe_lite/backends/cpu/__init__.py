"""The CPU backend: Numba kernels and single-threaded BLAS calls, run on one thread pool."""
