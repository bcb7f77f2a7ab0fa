"""Caffe's solvers: the learning rate schedule, the optimizer and gradient synchronization."""
