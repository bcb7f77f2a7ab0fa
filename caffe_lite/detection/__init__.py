"""Training, running and evaluating detectors."""
