"""Measurements of speed, memory, accuracy and robustness. Run `python -m benchmarks` in a clone."""
