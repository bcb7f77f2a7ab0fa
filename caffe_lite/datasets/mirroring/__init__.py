"""Inference from a dataset of whether horizontal mirroring preserves its labels."""
